#!/usr/bin/env bash
# Sets up the real models for the tests marked `models`. It resumes after an interruption.
# It needs the `models` extra in .venv, and Debian's apt for WordNet.
#
#   .ci/models.sh DIR && ARENA_TEST_MODELS=DIR pytest -m models
#
#   DIR/whisper            openai/whisper-base in CTranslate2's format
#   DIR/judge              a small instruct model for `transformers serve`
#   DIR/bert-base-uncased  BERTScore's default model
#   DIR/embeddings         a small sentence-transformers model
#   DIR/nltk               WordNet 3.0, laid out for NLTK_DATA
set -euo pipefail

dir=$(realpath -m "${1:?usage: .ci/models.sh DIR}")
bin=$(dirname "$(realpath "$0")")/../.venv/bin

# ensure_model NAME SOURCE COMMAND [ARGUMENT...] runs `COMMAND SOURCE DIR/NAME ARGUMENT...`, unless
# that command has already succeeded for SOURCE.
ensure_model() {
    local model_directory=$dir/$1 source=$2 command=$3
    if [[ -d $model_directory && -f $model_directory.done && $(<"$model_directory.done") == "$source" ]]; then
        return
    fi
    echo "Setting up $model_directory"
    rm -rf "$model_directory.done" "$model_directory"
    "$command" "$source" "$model_directory" "${@:4}"
    echo "$source" >"$model_directory.done"
}

convert_whisper() {
    "$bin/ct2-transformers-converter" --model "$1" --output_dir "$2" \
        --copy_files tokenizer.json preprocessor_config.json
}

download_model() {
    "$bin/hf" download --quiet "$1" --local-dir "$2" \
        config.json model.safetensors tokenizer.json tokenizer_config.json "${@:3}"
}

unpack_wordnet() {
    mkdir -p "$2/corpora" "$2/packages"
    (cd "$2/packages" && apt-get download -qq "$1-base" "$1-sense-index")
    for package in "$2"/packages/*.deb; do
        dpkg-deb --extract "$package" "$2/packages"
    done
    mv "$2/packages/usr/share/wordnet" "$2/corpora"
    # NLTK requires the lexnames file, which Debian omits. METEOR does not use its content.
    seq --format '%02g unnamed 0' 0 44 >"$2/corpora/wordnet/lexnames"
    rm -r "$2/packages"
}

export HF_HUB_DISABLE_PROGRESS_BARS=1 HF_HUB_DISABLE_TELEMETRY=1
mkdir -p "$dir"
ensure_model whisper openai/whisper-base convert_whisper
ensure_model judge HuggingFaceTB/SmolLM2-360M-Instruct download_model generation_config.json
ensure_model bert-base-uncased google-bert/bert-base-uncased download_model
ensure_model embeddings sentence-transformers/all-MiniLM-L6-v2 download_model \
    modules.json sentence_bert_config.json 1_Pooling/config.json
ensure_model nltk wordnet unpack_wordnet
