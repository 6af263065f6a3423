"""Parsing of the `--stress` option, including the user's own noise files."""

import base64
import os
from collections.abc import Sequence
from functools import lru_cache
from io import BytesIO
from pathlib import Path

import soundfile
from pydantic import TypeAdapter

from duplex_sim.audio import SAMPLE_RATE_HZ, Audio, read_audio, to_pcm
from duplex_sim.errors import InputError
from scoring.dataset import is_audio, validate_value
from scoring.stress import Stress, StressKind

MAX_CONDITIONS = 100
"""The maximum number of conditions in `--stress`. For comparison, TELEVAL has 65."""
MAX_NOISE_DURATION_S = 60
"""The duration to which a noise file is truncated.

It is longer than most sessions, and takes about 1 MB in `run.json`.
"""

_STRESS_ADAPTER = TypeAdapter(Stress)


def parse_stress_conditions(texts: Sequence[str]) -> list[Stress]:
    """Parse `--stress` values such as `white=0,20,10` or `cafe.wav=5`.

    Return the distinct conditions, sorted by name and then from mildest to harshest.
    """
    conditions = set()
    for text in texts:
        name, _, levels = text.rpartition("=") if "=" in text else (text, "", "")
        try:
            recording = _encode_noise_file(name) if is_audio(name) else None
            conditions |= {
                validate_value(
                    _STRESS_ADAPTER,
                    {"kind": StressKind.NOISE, "level": level, "recording": recording}
                    if recording
                    else f"{name}={level}",
                )
                for level in levels.split(",")
            }
        except InputError as error:
            raise InputError(f"--stress {text}: {error}.") from None
    if len(conditions) > MAX_CONDITIONS:
        raise InputError(
            f"--stress takes at most {MAX_CONDITIONS} levels in total, but has {len(conditions)}."
        )
    return sorted(
        conditions, key=lambda stress: (stress.name, abs(stress.level - stress.scale.mildest))
    )


@lru_cache(maxsize=1)
def decode_noise(recording: str) -> Audio:
    """Decode the base64-encoded FLAC of `Stress.recording`."""
    return read_audio(BytesIO(base64.b64decode(recording)))


def _encode_noise_file(name: str) -> str:
    """Read the noise file `name` and return it as base64-encoded FLAC."""
    # The methods of Path raise for an unknown ~user or a name that is too long.
    if not os.path.isfile(path := os.path.expanduser(name)):  # noqa: PTH111, PTH113
        raise InputError("there is no such file")
    noise = read_audio(Path(path))[: MAX_NOISE_DURATION_S * SAMPLE_RATE_HZ]
    if not noise.any():
        raise InputError(f"the first {MAX_NOISE_DURATION_S} s of the file are silent")
    # The SNR sets the final volume, so the noise is normalized to use all 16 bits.
    flac = BytesIO()
    soundfile.write(flac, to_pcm(noise / abs(noise).max()), SAMPLE_RATE_HZ, format="FLAC")
    return base64.b64encode(flac.getvalue()).decode()
