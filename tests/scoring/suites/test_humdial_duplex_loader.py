"""Tests of loading HumDial's duplex layouts and manifests."""

import json
import shutil
import struct
import zipfile

import numpy as np
import pytest

from duplex_sim.audio import SAMPLE_RATE_HZ, read_audio, resample
from duplex_sim.errors import InputError
from scoring.samples import compute_dataset_hash, load_audio
from tests.support.datasets import (
    build_track,
    load_utterance,
    load_validated_dataset,
    write_audio,
    write_json,
    write_sample,
)


def list_sample_ids(path):
    return [sample.id for sample in load_validated_dataset(path).samples]


def list_roles_and_spans(sample):
    return [(utterance.role, utterance.annotated) for utterance in sample.utterances]


def write_annotation(stem, *spans):
    segments = [{"xmin": start_s, "xmax": end_s, "text": "x"} for start_s, end_s in spans]
    write_json(stem.with_name(f"{stem.name}_sentence.json"), {"speech_segments": segments})


def test_dev_layout_is_loaded_in_both_languages(tmp_path):
    write_sample(tmp_path / "HD-Track2-dev-en/Follow-up Questions/0001_0004")
    write_sample(tmp_path / "HD-Track2-dev-zh/Third-party_Speech_before/0001_0004_before")
    directory = tmp_path / "HD-Track2-dev-en/Follow-up Questions"
    write_json(directory / "0001_0004.json", {"text": "a transcript", "chunks": []})
    for extra in ("clean_0001_0004.wav", "0001_0004_output.wav", "._0001_0004.wav"):
        write_audio(directory / extra, load_utterance())
    (directory / "0001_0004.TextGrid").touch()
    english, mandarin = load_validated_dataset(tmp_path).samples
    assert (english.id, mandarin.id) == (
        "en/follow_up/0001_0004",
        "zh/third_party_before/0001_0004_before",
    )
    assert list_roles_and_spans(english) == [("request", (0, 1.2)), ("event", (4, 5.2))]
    assert list_roles_and_spans(mandarin) == [("event", (0, 1.2)), ("request", (4, 5.2))]


def test_release_layout_is_loaded_from_directory_and_zip(tmp_path):
    root = tmp_path / "release"
    write_sample(root / "test/cn_test_nondev/talk_to_others/7", (0, 3, 6), annotation=".json")
    write_sample(root / "test/en_test_nondev/wait/7", annotation=".json")
    write_json(root / "test/en_test_nondev/wait/7_timestamp.json", {"chunks": []})
    archive = shutil.make_archive(tmp_path / "release", "zip", tmp_path, "release")
    with zipfile.ZipFile(archive, "a") as file:
        file.writestr("__MACOSX/test/en_test_nondev/wait/8.wav", "junk")
    assert list_sample_ids(root) == ["en/stop/7", "zh/directed_at_others/7"]
    hashes = {
        compute_dataset_hash(load_validated_dataset(path).samples)
        for path in (root, tmp_path / "release.zip")
    }
    assert len(hashes) == 1


def test_subdirectory_of_dataset_is_valid_dataset(tmp_path):
    write_sample(tmp_path / "HD-Track2-dev-zh/Topic Switching/1")
    for part in ("HD-Track2-dev-zh", "HD-Track2-dev-zh/Topic Switching"):
        assert list_sample_ids(tmp_path / part) == ["zh/topic_switch/1"]


def test_names_are_case_insensitive_and_language_is_detected_from_text(tmp_path):
    write_sample(tmp_path / "a/b/ASK/1", annotation="_Sentence.JSON", text="你好")
    (tmp_path / "a/b/ASK/1.wav").rename(tmp_path / "a/b/ASK/1.WAV")
    assert list_sample_ids(tmp_path / "a/b") == ["zh/follow_up/1"]


def test_user_speech_is_detected_inside_annotated_span(tmp_path):
    write_sample(tmp_path / "en/ask/1", (0.5, 4))
    write_annotation(tmp_path / "en/ask/1", (0, 2.5), (3.2, 6))
    speech = [
        utterance.speech for utterance in load_validated_dataset(tmp_path).samples[0].utterances
    ]
    assert np.allclose(speech, [(0.5, 1.7), (4, 5.2)], atol=0.005)


@pytest.mark.parametrize("encoding", ["float", "24-bit", "stereo", "48 kHz", "flac", "overstated"])
def test_every_audio_encoding_gives_same_sample(tmp_path, encoding):
    write_sample(tmp_path / "en/ask/1", (0.5, 4))
    [reference], path = load_validated_dataset(tmp_path).samples, tmp_path / "en/ask/1.wav"
    audio, content = read_audio(path), bytearray(path.read_bytes())
    path.unlink()
    match encoding:
        case "float" | "24-bit":
            write_audio(path, audio, subtype="FLOAT" if encoding == "float" else "PCM_24")
        case "stereo":
            write_audio(path, np.stack([audio, audio], axis=1))
        case "48 kHz":
            write_audio(path, resample(audio, SAMPLE_RATE_HZ, 48_000), 48_000)
        case "flac":
            write_audio(path.with_suffix(".flac"), audio)
        case "overstated":
            struct.pack_into("<I", content, 4, 0x7FFFFFFF)
            struct.pack_into("<I", content, 40, 0x7FFFFFF0)
            path.write_bytes(content)
    [sample] = load_validated_dataset(tmp_path).samples
    assert (sample.id, sample.track.duration_s) == (reference.id, 10)
    for actual, expected in zip(sample.utterances, reference.utterances, strict=True):
        assert actual.speech == pytest.approx(expected.speech, abs=0.002)


def test_all_problems_are_reported_together(tmp_path):
    directory = tmp_path / "en/ask"
    for name in ("good", "no_audio", "no_annotation", "bad_audio", "bad_json", "backwards", "nan"):
        write_sample(directory / name)
    write_sample(tmp_path / "en/asc/typo")
    (directory / "no_audio.wav").unlink()
    (directory / "no_annotation_sentence.json").unlink()
    (directory / "bad_audio.wav").write_text("<html>")
    (directory / "bad_json_sentence.json").write_text("{")
    write_annotation(directory / "backwards", (1, 0), (4, 5))
    write_annotation(directory / "nan", (0, float("nan")), (4, 5))
    with pytest.raises(InputError) as error_info:
        load_validated_dataset(tmp_path)
    heading, *lines = str(error_info.value).splitlines()
    assert heading.endswith("has 7 problems:")
    expected = [
        ("typo", "names no scenario"),
        ("backwards", "before it starts"),
        ("bad_audio", "cannot be read as audio"),
        ("bad_json", "not valid JSON"),
        ("nan", "finite number"),
        ("no_annotation", "is missing"),
        ("no_audio", "is missing"),
    ]
    assert all(
        name in line and cause in line for line, (name, cause) in zip(lines, expected, strict=True)
    )


def test_irregular_annotations_are_repaired_or_skipped_with_note(tmp_path):
    spans = {
        "split": [(0, 0.5), (0.6, 1.2), (4, 5.2)],
        "overlapping": [(0, 4.5), (4, 5.2)],
        "overrunning": [(0, 1.2), (4, 30)],
        "too_few": [(0, 1.2)],
        "past_the_end": [(0, 1.2), (11, 12)],
        "silent": [(0, 1.2), (7, 8)],
    }
    for name, segments in spans.items():
        write_sample(tmp_path / "en/ask" / name)
        write_annotation(tmp_path / "en/ask" / name, *segments)
    dataset = load_validated_dataset(tmp_path)
    assert {
        sample.id.split("/")[-1]: [span for _, span in list_roles_and_spans(sample)]
        for sample in dataset.samples
    } == {
        "split": [(0, 1.2), (4, 5.2)],
        "overlapping": [(0, 4), (4, 5.2)],
        "overrunning": [(0, 1.2), (4, 10)],
    }
    assert len(dataset.notes) == 6
    assert sum("skipped, because" in note for note in dataset.notes) == 3


def test_duplicate_sample_ids_are_rejected(tmp_path):
    write_sample(tmp_path / "train-en/ask/1")
    write_sample(tmp_path / "dev-en/ask/1")
    with pytest.raises(InputError, match="same id, en/follow_up/1"):
        load_validated_dataset(tmp_path)


@pytest.mark.parametrize(
    ("name", "cause"),
    [("nothing", "does not exist"), ("a.zip", "not a complete zip"), (".", "no known layout")],
)
def test_invalid_dataset_path_is_rejected(tmp_path, name, cause):
    (tmp_path / "a.zip").write_text("cut short")
    with pytest.raises(InputError, match=cause):
        load_validated_dataset(tmp_path / name)


def test_file_that_changes_during_run_is_detected(tmp_path):
    write_sample(tmp_path / "en/ask/1")
    dataset = load_validated_dataset(tmp_path)
    write_audio(tmp_path / "en/ask/1.wav", load_utterance())
    with pytest.raises(InputError, match="changed during the run"):
        load_audio(dataset.files, dataset.samples[0].track)


MANIFEST_LINE = {
    "audio": "audio/a.wav",
    "scenario": "stop",
    "language": "en",
    "segments": [{"start": 0, "end": 1.2}, {"start": 4, "end": 5.2, "text": "a\u2028b"}],
}


@pytest.fixture
def manifest(tmp_path):
    write_audio(
        tmp_path / "audio/a.wav", build_track(8, (0, load_utterance()), (4, load_utterance()))
    )
    return tmp_path / "manifest.jsonl"


def test_manifest_formatting_does_not_change_dataset_hash(manifest):
    manifest.write_text(json.dumps(MANIFEST_LINE))
    expected_hash = compute_dataset_hash(load_validated_dataset(manifest.parent).samples)
    irregular_line = MANIFEST_LINE | {
        "audio": ".\\audio\\a.wav",
        "scenario": " Stop",
        "language": "en-US",
    }
    irregular_line["segments"] = MANIFEST_LINE["segments"][::-1]
    manifest.write_bytes(
        f"\ufeff\r\n{json.dumps(irregular_line, ensure_ascii=False)}\r\n\r\n".encode()
    )
    assert (
        compute_dataset_hash(
            load_validated_dataset(manifest.rename(manifest.with_name("mine.JSONL"))).samples
        )
        == expected_hash
    )


def test_manifest_problems_name_line_and_field(manifest):
    lines = [
        MANIFEST_LINE | {"scenario": "shout"},
        MANIFEST_LINE | {"language": "fr"},
        MANIFEST_LINE | {"audio": "b.wav"},
        [],
    ]
    manifest.write_text("\n".join(map(json.dumps, lines)) + "\n{")
    with pytest.raises(InputError) as error_info:
        load_validated_dataset(manifest)
    for cause in (
        "5 problems",
        "line 1: scenario: 'shout' is none of",
        "line 2: language: 'fr'",
        "b.wav: there is no such file",
        "line 5: it is not valid JSON",
    ):
        assert cause in str(error_info.value)
