"""A fingerprint of a dataset's layout and annotations, computed without decoding any audio."""

import hashlib

from duplex_sim.errors import ArenaError, InputError
from orchestrator.server.model.specs import RoundSpec
from orchestrator.server.store.datasets import BucketDataset, is_dataset_in_bucket
from scoring.dataset import Dataset, Findings
from scoring.samples import compute_dataset_hash
from scoring.settings import PlaybackSettings
from scoring.suites import choose_suite


def compute_dataset_fingerprint(spec: RoundSpec) -> str:
    """Return a hash that changes when the dataset of `spec` is edited.

    Raise InputError if the layout or the annotations are invalid.
    """
    try:
        if is_dataset_in_bucket(spec):
            # Validation would require a download, so it is left to the dataset check job.
            bucket_dataset = BucketDataset.from_address(spec.dataset)
            return bucket_dataset.compute_version(bucket_dataset.list_objects())
        dataset, findings = Dataset(spec.dataset_path), Findings()
        suite = choose_suite(dataset, spec.suite)
        samples = suite.find_samples(dataset, findings, suite.options(spec.options))
        findings.raise_problems(dataset.path)
    except (ArenaError, OSError) as error:
        raise InputError(f"Round {spec.id}: {error}") from error
    sessions = (
        session for sample in samples for session in sample.list_sessions(PlaybackSettings())
    )
    change_stamps = [
        dataset.get_change_stamp(track.audio) for session in sessions for track in session.tracks
    ]
    return hashlib.sha256(f"{compute_dataset_hash(samples)}{change_stamps}".encode()).hexdigest()
