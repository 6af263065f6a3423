"""Tests of building, validating and hashing counterfactual pairs."""

import json
import shutil
from collections import Counter

import numpy as np
import pytest
import soundfile

from duplex_sim.errors import InputError
from scoring.audit.pair_builder import build_pairs
from scoring.audit.pairs import read_pairs
from scoring.common.progress import ignore_progress
from tests.support.audit_judges import write_pairs


def build_corpus_pairs(
    directory, rows, replies=None, max_pairs=200, header="audio,sentence,emotion,speaker"
):
    """Build pairs from a corpus of `rows`, and return the pairs and the messages for the user.

    Each row is the CSV text of a clip's sentence, emotion and speaker.
    """
    directory.mkdir(exist_ok=True)
    for index in range(len(rows)):
        soundfile.write(directory / f"{index}.wav", np.full(16, (1 + index) / 100), 16_000)
    lines = [f"{index}.wav,{row}" for index, row in enumerate(rows)]
    (directory / "clips.csv").write_text("\n".join([header, *lines]))
    messages = build_pairs(
        directory / "clips.csv", directory / "out/pairs.jsonl", replies, max_pairs
    )
    return [
        validated.pair
        for validated in read_pairs(directory / "out", ignore_progress).validated_pairs
    ], messages


def get_clip_indices(pairs):
    """Return the row indices of the two clips of each pair."""
    return sorted([int(variant.audio[0][3:-4]) for variant in pair.variants] for pair in pairs)


def test_a_pair_is_one_speaker_saying_one_sentence_in_two_emotions(tmp_path):
    rows = ["Hello.,Ａnger.,a", "hello,开心,A", "Hello.,sad,b", "Bye.,sad,a", "Hello.,smug,a"]
    pairs, messages = build_corpus_pairs(tmp_path, rows)
    assert get_clip_indices(pairs) == [[0, 1]]
    assert [variant.states for variant in pairs[0].variants] == [["angry"], ["happy"]]
    assert messages[1:] == ["Skipped the emotions that have no reply in --replies: smug."]


def test_a_table_without_speakers_is_paired_with_a_warning(tmp_path):
    pairs, messages = build_corpus_pairs(
        tmp_path, ["Hi,sad", "Hi,happy"], header="Audio,Sentence,Emotion"
    )
    assert len(pairs) == 1
    assert "no speaker" in messages[1]


def test_unused_clips_are_paired_before_any_is_used_again(tmp_path):
    rows = [f"s{n},{emotion},a" for n in range(5) for emotion in ("sad", "joy", "fear", "anger")]
    pairs, _ = build_corpus_pairs(tmp_path, rows, max_pairs=10)
    assert Counter(
        clip for clip_pair in get_clip_indices(pairs) for clip in clip_pair
    ) == dict.fromkeys(range(20), 1)


def test_custom_replies_allow_any_label_and_edited_pairs_are_not_overwritten(tmp_path):
    rows = ["Hi,smug,a", "Hi,angry,a"]
    with pytest.raises(InputError, match=r"no speaker says .* --replies: smug"):
        build_corpus_pairs(tmp_path, rows)
    (tmp_path / "replies.csv").write_text("Emotion;Reply\nSmug;Well done.\n\nanger;Sorry, truly.\n")
    [pair], _ = build_corpus_pairs(tmp_path, rows, tmp_path / "replies.csv")
    assert [variant.response for variant in pair.variants] == ["Sorry, truly.", "Well done."]
    (tmp_path / "out/pairs.jsonl").write_text("edited")
    with pytest.raises(InputError, match="contains other pairs"):
        build_corpus_pairs(tmp_path, rows, tmp_path / "replies.csv")


def test_all_invalid_rows_are_reported_in_one_error(tmp_path):
    (tmp_path / "a.wav").touch()
    table = tmp_path / "clips.csv"
    table.write_text("audio,sentence,emotion\nb.wav,Hi,sad\na.wav,Hi,\na.wav,Hi,sad\na.wav,Hi,joy")
    with pytest.raises(InputError, match=r"(?s)2: there is no file.*3: the emotion.*5: an earlier"):
        build_pairs(table, tmp_path / "pairs.jsonl", None, 200)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"states": ["Neutral", "HAPPY"]}, "the same states"),
        ({"states": ["angry", "angry"]}, "family must be positional"),
        ({"states": ["angry"]}, r"one item per user turn \(2 in this pair\)"),
        ({"response": "Reply 02"}, "the same response"),
        ({"audio": ["secret0-0-neutral.wav", "secret0-1-happy.wav"]}, "the same audio"),
        ({"audio": ["gone.wav", "gone.wav"]}, "gone.wav: there is no such file"),
    ],
)
def test_an_invalid_pair_is_rejected(tmp_path, change, cause):
    manifest = write_pairs(tmp_path, (["neutral", "happy"], ["neutral", "angry"])) / "pairs.jsonl"
    pair = json.loads(manifest.read_text())
    pair["variants"][1] |= change
    manifest.write_text(json.dumps(pair))
    with pytest.raises(InputError, match=cause):
        read_pairs(manifest, ignore_progress)


def test_the_dataset_hash_depends_on_content_and_not_on_archiving(tmp_path):
    directory = write_pairs(tmp_path / "pairs", (["happy"], ["angry"]), (["happy"], ["neutral"]))
    original_hash = read_pairs(directory, ignore_progress).hash
    shutil.make_archive(tmp_path / "packed", "zip", tmp_path, "pairs")
    assert read_pairs(tmp_path / "packed.zip", ignore_progress).hash == original_hash
    soundfile.write(directory / "secret0-0-happy.wav", np.full(16, 0.1), 16_000)
    assert read_pairs(directory, ignore_progress).hash != original_hash
