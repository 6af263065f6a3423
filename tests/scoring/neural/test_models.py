"""Tests of the model-based metrics with real models.

Where no trained model is available, a test uses the real architecture with random weights.
"""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from duplex_sim.audio import SAMPLE_RATE_HZ, read_audio
from scoring.neural import ModelError, NeuralMetric, NeuralScorer, NeuralSettings, check_models

pytestmark = pytest.mark.models

REFERENCE = "You sound exhausted, so try to get some rest tonight."
PARAPHRASE = "You seem very tired. Please go to bed early this evening."
UNRELATED = "Quarterly copper exports rose by four percent."


def create_settings(metric_spec):
    """Return settings that enable one metric. `metric_spec` is "METRIC" or "METRIC=MODEL"."""
    metric, _, model = metric_spec.partition("=")
    return NeuralSettings(metrics=metric, models={metric: model} if model else {})


@pytest.fixture
def scorer_factory(tmp_path):
    return lambda metric_spec: NeuralScorer(create_settings(metric_spec), tmp_path / "scores")


@pytest.fixture(scope="module")
def models_directory():
    return Path(os.environ["ARENA_TEST_MODELS"])


@pytest.fixture(scope="module")
def voices(external_data_directory):
    return [
        read_audio(external_data_directory / "emodb" / f"03a01{name}.wav")
        for name in ("Fa", "Nc", "Wa")
    ]


def create_pairs(*replies):
    return [(REFERENCE, reply) for reply in replies]


def test_bertscore_ranks_a_paraphrase_between_a_copy_and_unrelated_text(
    scorer_factory, models_directory
):
    scorer = scorer_factory(f"bertscore={models_directory / 'bert-base-uncased'}")
    replies = create_pairs(REFERENCE, PARAPHRASE, UNRELATED, " ", "\u200b", "rest " * 20_000)
    identical_score, paraphrase_score, unrelated_score, empty_score, invisible_score, long_score = (
        scorer.compute_bert_score(replies)
    )
    assert identical_score == pytest.approx(1, abs=1e-5)
    assert paraphrase_score > 0.4 > 0.15 > abs(unrelated_score)
    assert empty_score == 0
    assert max(invisible_score, long_score) < paraphrase_score
    # The library's baseline for layer 9 of this model is 0.352.
    [raw] = scorer.compute_bert_score(create_pairs(PARAPHRASE), rescaled=False)
    assert paraphrase_score == pytest.approx((raw - 0.352) / (1 - 0.352), abs=1e-3)


def test_bertscore_adds_a_prefix_space_for_roberta_and_truncates_to_512_tokens(
    scorer_factory, tmp_path
):
    from transformers import RobertaConfig, RobertaModel, RobertaTokenizer

    directory, tokens = tmp_path / "roberta-base", ["<s>", "<pad>", "</s>", "<unk>", "a", "Ġ", "Ġa"]
    vocabulary = {token: token_id for token_id, token in enumerate(tokens)}
    RobertaTokenizer(vocab=vocabulary, merges=[("Ġ", "a")]).save_pretrained(directory)
    sizes = {"hidden_size": 12, "intermediate_size": 12, "max_position_embeddings": 514}
    RobertaModel(RobertaConfig(vocab_size=20, **sizes)).save_pretrained(directory)
    scorer = scorer_factory(f"bertscore={directory}")
    # The two texts are identical after truncation.
    assert scorer.compute_bert_score([(600 * "a ", 900 * "a ")]) == [pytest.approx(1, abs=1e-4)]
    tokenizer = scorer._loaded_models[NeuralMetric.BERTSCORE]._scorer._tokenizer
    assert tokenizer.tokenize("a a") == ["Ġa", "Ġa"]


def test_similarity_is_a_cosine(scorer_factory, models_directory):
    replies = [*create_pairs(REFERENCE, PARAPHRASE, UNRELATED, ""), ("", PARAPHRASE)]
    identical_score, paraphrase_score, unrelated_score, empty_score, no_reference_score = (
        scorer_factory(f"similarity={models_directory / 'embeddings'}").compute_similarity(replies)
    )
    assert identical_score == pytest.approx(1, abs=1e-5)
    assert paraphrase_score > 0.5 > 0.2 > abs(unrelated_score)
    assert (empty_score, no_reference_score) == (0, None)


def test_meteor_counts_stems_and_synonyms(scorer_factory, models_directory, monkeypatch):
    import nltk.data

    monkeypatch.setattr(nltk.data, "path", [str(models_directory / "nltk")])
    # Three words match, in one chunk.
    expected = 1 - 0.5 * (1 / 3) ** 3
    replies = [("the car stopped", "The auto stops"), ("the car stopped", "")]
    assert scorer_factory("meteor").compute_meteor(replies) == [pytest.approx(expected), 0]


def test_meteor_without_wordnet_is_an_error_and_not_a_lower_score():
    script = (
        "import nltk.data; nltk.data.path.clear(); from scoring.neural import *;"
        "check_models(NeuralSettings(metrics='meteor'), NeuralMetric)"
    )
    process = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert "nltk.downloader wordnet" in process.stderr.splitlines()[-2]


def test_dnsmos_matches_speechmos_and_decreases_with_noise(scorer_factory, voices):
    clean = np.tile(voices[0], 5)[:150_000]
    noisy = clean + np.random.default_rng(0).normal(0, 0.1, len(clean)).astype(np.float32)
    clips = [clean, noisy, voices[0][:21_000], np.zeros(SAMPLE_RATE_HZ, np.float32), clean[:0]]
    clean_score, noisy_score, short_score, *silence_result = scorer_factory(
        "dnsmos"
    ).compute_dnsmos(clips)
    # The expected values are from `speechmos.dnsmos.run`, version 0.0.1.1.
    assert [clean_score, short_score] == pytest.approx([3.0555, 2.7766], abs=1e-3)
    assert noisy_score < clean_score - 0.5
    assert silence_result == [1, 1]


def save_untrained_classifier(directory, labels, has_classifier_head=True):
    """Save a tiny wav2vec 2.0 model with random weights to `directory`, and return it."""
    import torch
    import transformers

    torch.manual_seed(0)
    config = transformers.Wav2Vec2Config(
        hidden_size=16,
        num_hidden_layers=1,
        num_attention_heads=2,
        intermediate_size=16,
        conv_dim=[16] * 7,
        initializer_range=0.3,
        id2label=dict(enumerate(labels)),
    )
    model_class = (
        transformers.Wav2Vec2ForSequenceClassification
        if has_classifier_head
        else transformers.Wav2Vec2Model
    )
    model = model_class(config).eval()
    model.save_pretrained(directory)
    transformers.Wav2Vec2FeatureExtractor().save_pretrained(directory)
    return model


def test_a_clips_emotions_do_not_depend_on_its_batch(scorer_factory, voices, tmp_path):
    import torch

    model = save_untrained_classifier(tmp_path, ["ang", "hap", "neu"])
    clips = [*voices, voices[0][:SAMPLE_RATE_HZ], voices[1][:SAMPLE_RATE_HZ]]
    *results, silence_result = scorer_factory(f"emotion={tmp_path}").classify_emotions(
        [*clips, voices[0][:0]]
    )
    for clip, probabilities in zip(clips, results, strict=True):
        single_clip_output = model(
            torch.tensor((clip - clip.mean()) / clip.std())[None]
        ).logits.softmax(-1)
        expected = dict(
            zip(["anger", "happiness", "neutral"], single_clip_output[0].tolist(), strict=True)
        )
        assert probabilities == pytest.approx(expected, abs=1e-3)
    assert silence_result == {}


def test_an_onnx_dialect_model_gets_mfccs_and_its_outputs_are_labelled(
    scorer_factory, voices, tmp_path
):
    import onnx.parser

    # This model gives the seventh label a logit of 0.01 per input frame.
    graph = """<ir_version: 8, opset_import: ["" : 17]>
        dialects (float[1, T, 40] feats) => (float[1, 14] labels)
        <float[1, 14] seventh = {0, 0, 0, 0, 0, 0, 0.01, 0, 0, 0, 0, 0, 0, 0}> {
            shape = Shape<start = 1, end = 2>(feats)
            frames = Cast<to = 1>(shape)
            labels = Mul(seventh, frames)
        }"""
    onnx.save(onnx.parser.parse_model(graph), tmp_path / "model.onnx")
    [probabilities] = scorer_factory(f"dialect={tmp_path / 'model.onnx'}").classify_dialects(
        [voices[0][:SAMPLE_RATE_HZ]]
    )
    assert probabilities["sichuanese"] / probabilities["cantonese"] == pytest.approx(np.e)


def test_check_models_rejects_a_model_that_cannot_compute_the_metric(tmp_path, models_directory):
    save_untrained_classifier(tmp_path / "other", ["dog", "cat"])
    save_untrained_classifier(tmp_path / "headless", ["sad", "happy"], has_classifier_head=False)
    for metric_spec, cause in {
        f"emotion={tmp_path / 'other'}": "the model's labels are dog, cat",
        f"emotion={tmp_path / 'headless'}": "lacks weights",
        f"bertscore={models_directory / 'embeddings'}": "no layer and baseline",
        f"similarity={tmp_path / 'missing'}": "similarity cannot be computed with",
    }.items():
        with pytest.raises(ModelError, match=cause):
            check_models(create_settings(metric_spec), NeuralMetric)
