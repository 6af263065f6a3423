"""Tests that any file content either raises `InputError` or can be stored in a run."""

import json
import os
import random
import shutil
import zipfile
from contextlib import suppress

import pytest

from duplex_sim.errors import InputError
from orchestrator.paths import DEMO_SET
from scoring.dataset import Dataset, Findings
from scoring.pipeline.session_plan import STORED_SAMPLE_ADAPTER
from scoring.samples import compute_dataset_hash
from scoring.suites import get_suite
from tests.support.grading_helpers import load_checked_dataset

INVALID_VALUES = [
    None,
    True,
    -1,
    float("nan"),
    10**400,
    "",
    "\ud800",
    "a\0{",
    [],
    [[1]],
    {"": None},
]


def iter_corruptions(value):
    """Yield every copy of `value` with one invalid element. In a list, only the first varies."""
    yield from INVALID_VALUES
    if isinstance(value, dict):
        for key in value:
            yield from (value | {key: corrupted} for corrupted in iter_corruptions(value[key]))
    elif isinstance(value, list) and value:
        yield from ([corrupted, *value[1:]] for corrupted in iter_corruptions(value[0]))


@pytest.mark.parametrize(
    ("name", "file"),
    [
        ("humdial-duplex", "manifest.jsonl"),
        ("humdial-emotion", "en/HD-Track1-T3.jsonl"),
        ("eibench", "en/task1.jsonl"),
        ("listen", "listen.jsonl"),
        ("televal", "ceval-zh/ceval-zh.jsonl"),
        ("televal", "llamaqa-zh/llamaqa-zh.jsonl"),
        ("televal", "empathy_response_lexical-zh/empathy_response_lexical-zh.jsonl"),
    ],
)
def test_invalid_value_is_rejected_or_can_be_stored(name, file, tmp_path):
    suite, path, outcomes = get_suite(name), tmp_path / file, set()
    record = json.loads(((suite.example or DEMO_SET) / file).read_bytes().splitlines()[0])
    path.parent.mkdir(exist_ok=True)
    for corrupted in iter_corruptions(record):
        path.write_text(json.dumps(corrupted))
        findings = Findings()
        for sample in suite.find_samples(Dataset(tmp_path), findings, suite.options({})):
            assert STORED_SAMPLE_ADAPTER.validate_json(sample.model_dump_json()) == sample
        outcomes.add(bool(findings.problems))
    assert outcomes == {True, False}


@pytest.mark.parametrize("method", [zipfile.ZIP_DEFLATED, zipfile.ZIP_LZMA])
def test_corrupt_zip_is_rejected_or_returns_original_content(method, tmp_path):
    path, content, rng = tmp_path / "a.zip", b"0123456789" * 9, random.Random(0)
    with zipfile.ZipFile(path, "w", method) as archive:
        archive.writestr("雨.txt", content)
    original = path.read_bytes()
    for offset in range(len(original)):
        path.write_bytes(original[:offset] + rng.randbytes(1) + original[offset + 1 :])
        with suppress(InputError):
            assert Dataset(path).read("雨.txt") == content


def test_zip_with_windows_separators_is_same_dataset(tmp_path):
    example = get_suite("listen").example
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as archive:
        archive.writestr("audio\\", b"")
        for name in Dataset(example).names:
            archive.writestr(name.replace("/", "\\"), (example / name).read_bytes())
    assert Dataset(tmp_path / "a.zip").names == Dataset(example).names
    assert compute_dataset_hash(
        load_checked_dataset(tmp_path / "a.zip").samples
    ) == compute_dataset_hash(load_checked_dataset(example).samples)


def test_non_utf8_file_name_is_rejected(tmp_path):
    (tmp_path / os.fsdecode("雨.wav".encode("gbk"))).touch()
    with pytest.raises(InputError, match="whose name is not UTF-8"):
        load_checked_dataset(tmp_path)


@pytest.mark.parametrize(
    ("name", "file"),
    [
        ("humdial-emotion", "zh/HD-Track1-T2.jsonl"),
        ("eibench", "zh/task2.jsonl"),
        ("echomind", "data_synthesis/MCQ/reasoning.json"),
        ("televal", "llamaqa-zh/llamaqa-zh.jsonl"),
    ],
)
def test_empty_record_file_is_reported_as_problem(name, file, tmp_path):
    dataset_path = shutil.copytree(get_suite(name).example, tmp_path / name)
    (dataset_path / file).write_text("[]")
    with pytest.raises(InputError, match=f"1 problem:\n  {file}: it contains no records"):
        load_checked_dataset(dataset_path)
