"""Tests of datasets in S3 and of their size-limited local cache."""

import shutil
from concurrent.futures import ThreadPoolExecutor

import pyarrow.parquet
import pytest

from duplex_sim.errors import InputError, PlatformError
from orchestrator.paths import DEMO_SET
from orchestrator.server.model.specs import RoundSpec
from orchestrator.server.store.bucket import Bucket
from orchestrator.server.store.dataset_fingerprint import compute_dataset_fingerprint
from orchestrator.server.store.datasets import DatasetProvider, put_dataset
from scoring.samples import compute_dataset_hash
from tests.support.buckets import create_temporary_storage
from tests.support.datasets import load_validated_dataset, write_short_dataset

pytestmark = pytest.mark.s3


@pytest.fixture
def address():
    with create_temporary_storage() as address:
        yield address


@pytest.fixture
def datasets(tmp_path):
    (tmp_path / "data").mkdir()
    return DatasetProvider(tmp_path / "data", 10**9)


def create_round_spec(dataset):
    return RoundSpec(id="dev", dataset=dataset)


def upload_dataset(address, name, size):
    """Upload a dataset with one file of `size` bytes, and return a round spec that uses it."""
    Bucket.from_address(address).write(f"{name}/audio.wav", bytes(size))
    return create_round_spec(f"{address}/{name}")


@pytest.mark.parametrize("dataset_format", ["directory", "directory/", "unpacked zip", "zip"])
def test_dataset_in_s3_matches_the_local_dataset(address, datasets, tmp_path, dataset_format):
    directory = write_short_dataset(tmp_path / "set", 2)
    (directory / ".DS_Store").write_text("clutter")
    zip_path = tmp_path / shutil.make_archive(tmp_path / "set", "zip", directory)
    if dataset_format == "zip":
        Bucket.from_address(address).write("set.zip", zip_path)
    else:
        assert (
            put_dataset(zip_path if "zip" in dataset_format else directory, f"{address}/set") == 4
        )
    spec = create_round_spec(
        f"{address}/set" + {"zip": ".zip", "directory/": "/"}.get(dataset_format, "")
    )

    assert (
        datasets.read_file(spec, "en/pause/0001.wav")
        == (directory / "en/pause/0001.wav").read_bytes()
    )
    assert (datasets.data_directory / "cache").exists() == (dataset_format == "zip")
    with datasets.open_local_copy(spec) as path:
        assert compute_dataset_hash(load_validated_dataset(path).samples) == compute_dataset_hash(
            load_validated_dataset(directory).samples
        )
    with pytest.raises(InputError, match="no such file"):
        datasets.read_file(spec, "en/pause/none.wav")


def test_manifest_is_downloaded_with_the_audio_in_its_directory(address, datasets):
    put_dataset(DEMO_SET, f"{address}/demo")
    spec, audio = (
        create_round_spec(f"{address}/demo/manifest.jsonl"),
        (DEMO_SET / "stop-1.flac").read_bytes(),
    )
    with datasets.open_local_copy(spec) as path:
        assert (path.name, path.with_name("stop-1.flac").read_bytes()) == ("manifest.jsonl", audio)
    assert datasets.read_file(spec, "stop-1.flac") == audio


def test_audio_inside_a_parquet_file_can_be_read(address, datasets, tmp_path):
    clip = (DEMO_SET / "stop-1.flac").read_bytes()
    rows = [{"audio": {"bytes": clip, "path": "stop.flac"}}]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), tmp_path / "test.parquet")
    Bucket.from_address(address).write("set/test.parquet", tmp_path / "test.parquet")

    assert datasets.read_file(create_round_spec(f"{address}/set"), "test.parquet#audio.0") == clip


def test_edit_changes_the_fingerprint_and_bypasses_the_stale_cache_entry(address, datasets):
    spec = upload_dataset(address, "set", 1)
    version = compute_dataset_fingerprint(spec)
    with datasets.open_local_copy(spec) as original_path:
        assert compute_dataset_fingerprint(spec) == version
    Bucket.from_address(address).write("set/audio.wav", b"x")

    assert compute_dataset_fingerprint(spec) != version
    with (
        datasets.open_local_copy(spec) as edited_path,
        datasets.open_local_copy(spec, version) as cached_path,
    ):
        assert ((edited_path / "audio.wav").read_bytes(), cached_path) == (b"x", original_path)


def test_cache_evicts_the_least_recently_used_entry_unless_it_is_in_use(address, datasets):
    small_cache = DatasetProvider(datasets.data_directory, 250)
    spec_a, spec_b, spec_c = (upload_dataset(address, name, 100) for name in "abc")

    (unrelated_directory := small_cache.data_directory / "cache/notes").mkdir(parents=True)

    def list_cached_datasets():
        return {path.parent.name for path in small_cache.data_directory.glob("cache/**/audio.wav")}

    for spec in (spec_a, spec_b, spec_a, spec_c):
        with small_cache.open_local_copy(spec):
            pass
    assert list_cached_datasets() == {"a", "c"}
    assert unrelated_directory.is_dir()
    with (
        small_cache.open_local_copy(spec_a),
        small_cache.open_local_copy(spec_c),
        pytest.raises(PlatformError, match="--cache-gb"),
    ):
        small_cache.open_local_copy(spec_b).__enter__()
    with pytest.raises(InputError, match="--cache-gb"):
        small_cache.open_local_copy(upload_dataset(address, "large", 251)).__enter__()
    assert list_cached_datasets() == {"a", "c"}


def test_concurrent_jobs_download_a_dataset_once(address, datasets, monkeypatch):
    spec, downloads, download = upload_dataset(address, "set", 100), [], Bucket.download
    monkeypatch.setattr(Bucket, "download", lambda *args: downloads.append(download(*args)))

    def get_audio_size(_):
        with datasets.open_local_copy(spec) as path:
            return (path / "audio.wav").stat().st_size

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(get_audio_size, range(4))) == [100] * 4
    assert len(downloads) == 1


def test_applying_a_round_rejects_an_address_without_files(address, harness):
    error_body = harness.apply_round(dataset=f"{address}/none", status=422)
    assert "no files at" in error_body["detail"]


def test_put_dataset_rejects_a_prefix_that_contains_another_dataset(address, tmp_path):
    assert put_dataset(write_short_dataset(tmp_path / "first", 2), address) == 4
    assert put_dataset(tmp_path / "first", address) == 4
    with pytest.raises(InputError, match="Use an empty prefix"):
        put_dataset(write_short_dataset(tmp_path / "second", 1), address)
