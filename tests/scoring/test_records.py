"""Tests of reading records from JSON, JSONL and Parquet files, and of field lookup."""

import json
import random
import shutil
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import pyarrow
import pyarrow.parquet
import pytest

from duplex_sim.errors import InputError, PlatformError
from scoring.dataset import MAX_JSON_BYTES, Dataset, Findings, locate, parquet
from scoring.records import MAX_INVALID_LINES, Fields, read_first_record, read_records

ROWS = [{"id": 1, "text": "雨\u2028天"}, {"id": 2, "text": "b"}]
LINES = [json.dumps(row, ensure_ascii=False) for row in ROWS]


def read_file(directory, name, content=None):
    """Write `content`, if any, and return the file's records and problems."""
    if content is not None:
        (directory / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    findings = Findings()
    return [
        record for _, record in read_records(Dataset(directory), name, findings)
    ], findings.problems


def write_parquet(path, rows, **options):
    path.parent.mkdir(exist_ok=True, parents=True)
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), path, **options)


def create_clip(seed, size=100):
    return {"bytes": random.Random(seed).randbytes(size), "path": f"angry_{seed}.wav"}


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.jsonl", "\n".join(LINES)),
        ("a.JSONL", "\ufeff\r\n" + "\r\n\r\n".join(LINES) + "\r\n"),
        ("a.jsonl", "\r".join(LINES)),
        ("a.json", json.dumps(ROWS)),
        ("a.jsonl", json.dumps(ROWS, indent=1)),
        ("a.json", "\ufeff" + json.dumps(ROWS, indent=2)),
        ("a.json", "\n".join(LINES)),
        ("a.json", json.dumps(ROWS, indent=2).encode("utf-16")),
    ],
)
def test_records_are_equal_for_every_format_and_encoding(tmp_path, name, content):
    assert read_file(tmp_path, name, content) == (ROWS, [])


@pytest.mark.parametrize(
    ("name", "content", "expected_prefix"),
    [
        ("a.jsonl", f"{LINES[0]}\n\n{{", "a.jsonl, line 3: it is not valid JSON"),
        ("a.jsonl", LINES[0].encode("gbk", "ignore"), "a.jsonl: it is not UTF-8 text"),
        ("a.jsonl", "[" * 100_000, "a.jsonl: it is not valid JSON"),
        ("a.jsonl", " " * MAX_JSON_BYTES, "a.jsonl: line 1 is longer than 4 MiB"),
        ("a.json", "[1, 2, 3]", "a.json, record 1: it is not an object"),
        ("a.parquet", "version https://git-lfs", "a.parquet: it cannot be read"),
        ("a.parquet", None, "a.parquet: there is no such file"),
        (
            "a.json",
            json.dumps(ROWS[:1], ensure_ascii=False).encode("gbk", "ignore"),
            "a.json: it is not UTF-8",
        ),
        ("a.jsonl", "\n", "a.jsonl: it contains no records"),
        ("a.json", "[]", "a.json: it contains no records"),
    ],
    ids=range(10),
)
def test_unreadable_file_gives_one_problem_with_location(tmp_path, name, content, expected_prefix):
    [actual_problem] = read_file(tmp_path, name, content)[1]
    assert actual_problem.startswith(expected_prefix)


def test_reading_stops_after_too_many_invalid_lines(tmp_path):
    problems = read_file(tmp_path, "a.jsonl", "id,text\n" * 1000)[1]
    assert len(problems) == MAX_INVALID_LINES + 1
    assert "Write one JSON object per line" in problems[-1]


def test_lone_surrogate_becomes_question_mark(tmp_path):
    assert read_file(tmp_path, "a.jsonl", r'{"a": "\ud83d\ude00\ud83d"}') == ([{"a": "😀?"}], [])


def test_out_of_range_date_is_reported_as_file_problem(tmp_path):
    table = pyarrow.table({"day": pyarrow.array([2**30], pyarrow.date32())})
    pyarrow.parquet.write_table(table, tmp_path / "a.parquet")
    assert read_file(tmp_path, "a.parquet")[1][0].startswith("a.parquet: it cannot be read")


def test_corrupt_footer_is_reported_without_aborting_process(tmp_path):
    path = tmp_path / "a.parquet"
    write_parquet(path, [{"id": 0, "audio": create_clip(0)}], store_schema=False)
    original, problems = path.read_bytes(), []
    for offset in range(
        len(original) - 8 - int.from_bytes(original[-8:-4], "little"), len(original)
    ):
        path.write_bytes(original[:offset] + b"\0" + original[offset + 1 :])
        problems += read_file(tmp_path, "a.parquet")[1]
    assert problems
    assert all(problem.startswith("a.parquet") for problem in problems)


@pytest.mark.parametrize("zipped", [False, True])
def test_embedded_clips_are_read_in_any_order_and_each_group_is_decoded_once(
    tmp_path, monkeypatch, zipped
):
    name = "data/train.parquet"
    rows = [{"id": index, "audio": create_clip(index)} for index in range(200)]
    write_parquet(tmp_path / "set" / name, rows, row_group_size=50)
    path = tmp_path / "set"
    if zipped:
        path = type(path)(shutil.make_archive(path, "zip", path))
    records = [record for _, record in read_records(Dataset(path), name, Findings())]
    decode_calls, iter_group_rows = [], parquet._iter_group_rows
    monkeypatch.setattr(
        parquet,
        "_iter_group_rows",
        lambda *arguments: decode_calls.append(arguments[1:]) or iter_group_rows(*arguments),
    )
    random.Random(0).shuffle(records)
    names = [locate(name, record["audio"]) for record in records]
    # A new `Dataset` stands for another process, which has only the clip names.
    dataset = Dataset(path)
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(dataset.read, names)) == [
            create_clip(record["id"])["bytes"] for record in records
        ]
    assert sorted(group for group, columns in decode_calls if "audio" in columns) == [0, 1, 2, 3]
    assert dataset.get_change_stamp(names[0]) == dataset.get_change_stamp(name) is not None
    with pytest.raises(InputError, match="no such clip"):
        dataset.read(f"{name}#audio.200")


def test_clips_may_be_null_external_or_nested_in_lists(tmp_path):
    rows = [
        {
            "audio": create_clip(0),
            "turns": [{"said": "a", "voice": create_clip(1)}, {"voice": create_clip(2)}],
        },
        {"audio": None, "turns": []},
        {"audio": {"bytes": None, "path": "beside.wav"}, "turns": None},
    ]
    write_parquet(tmp_path / "a.parquet", rows)
    (first, second, third), problems = read_file(tmp_path, "a.parquet")
    names = [first["audio"], *(turn["voice"] for turn in first["turns"])]
    assert list(map(Dataset(tmp_path).read, names)) == [
        create_clip(index)["bytes"] for index in range(3)
    ]
    assert (second["audio"], third["audio"], problems) == (None, "beside.wav", [])


def test_large_row_group_is_not_loaded_into_memory(tmp_path):
    rows = [{"id": index, "audio": create_clip(index, 20_000)} for index in range(2_000)]
    write_parquet(tmp_path / "a.parquet", rows, write_batch_size=16)
    dataset = Dataset(tmp_path)
    name = read_first_record(dataset, "a.parquet")["audio"]
    tracemalloc.start()
    try:
        assert dataset.read(name) == rows[0]["audio"]["bytes"]
        assert tracemalloc.get_traced_memory()[1] < 2_000 * 20_000 / 5
    finally:
        tracemalloc.stop()


def test_missing_unpack_directory_is_platform_error(tmp_path, monkeypatch):
    write_parquet(tmp_path / "a.parquet", [{"id": 0, "audio": create_clip(0)}])
    monkeypatch.setenv("ARENA_UNPACK_DIR", str(tmp_path / "gone"))
    with pytest.raises(PlatformError, match="ARENA_UNPACK_DIR"):
        Dataset(tmp_path).read("a.parquet#audio.0")


def test_field_is_found_by_alias_or_override():
    aliases = {"answer": ["gold"], "topic": []}
    record = {"Gold": "B", "info": {"Right One": "C"}}
    assert Fields(aliases, {}).get_required(record, "answer") == "B"
    assert Fields(aliases, {}).get(record, "topic") is None
    assert Fields(aliases, {"answer": "info.right_one"}).get_required(record, "answer") == "C"
    with pytest.raises(InputError, match="no field called subject"):
        Fields(aliases, {"topic": "subject"}).get(record, "topic")
    with pytest.raises(InputError, match="Choose from: answer, topic"):
        Fields(aliases, {"anser": "gold"})


@pytest.mark.parametrize(
    ("value", "text"), [(" x ", "x"), (4.0, "4"), (0, "0"), (None, ""), (float("nan"), "")]
)
def test_text_normalizes_values_written_by_table_libraries(value, text):
    assert Fields({"id": ["key"]}, {}).text({"id": None, "key": value}, "id") == text


def test_missing_field_is_reported_once_with_available_fields():
    fields, findings = Fields({"answer": ["gold"]}, {}), Findings()
    for line in range(1, 100):
        with findings.about(f"line {line}"):
            fields.get_required({"key": "B", "info": {"topic": "rain"}}, "answer")
    assert findings.problems == [
        "line 1: it has no field called answer or gold. Its fields are: key, info.topic. "
        "Name the right one with --set fields.answer=NAME"
    ]
