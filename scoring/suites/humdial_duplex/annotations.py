"""Conversion of annotated segments into a sample, for both HumDial's layouts and manifests."""

from collections.abc import Sequence

from scoring.dataset import Findings
from scoring.duplex.samples import DuplexSample
from scoring.duplex.validation import UnusableSampleError
from scoring.suites.humdial_duplex.scenarios import (
    EXPECTED_BY_SCENARIO,
    USUAL_SEGMENT_COUNTS,
    Segment,
    assign_roles,
)


def annotate_sample(
    sample: DuplexSample, scenario: str, segments: Sequence[Segment], findings: Findings
) -> DuplexSample | None:
    """Return `sample` with its scenario, expected behavior and utterances filled in.

    If `segments` has too few items for `scenario`, add a warning to `findings` and return None.
    """
    try:
        utterances = assign_roles(scenario, segments)
    except UnusableSampleError as error:
        findings.note_skipped(sample.track.audio, error)
        return None
    if len(segments) != USUAL_SEGMENT_COUNTS[scenario]:
        roles = ", ".join(utterance.role for utterance in utterances)
        findings.notes.append(
            f"{sample.track.audio}: it has {len(segments)} segments where {scenario} usually has "
            f"{USUAL_SEGMENT_COUNTS[scenario]}, and is read as {roles}"
        )
    return sample.model_copy(
        update={
            "scenario": scenario,
            "expected": EXPECTED_BY_SCENARIO[scenario],
            "utterances": utterances,
        }
    )
