"""Audio conversion, resampling and file I/O.

In memory, audio is mono float32 in [-1, 1] (`Audio`). On the wire it is 16-bit PCM (`Pcm`).
"""

import math
from collections.abc import Iterator
from io import BytesIO
from pathlib import Path
from typing import BinaryIO, TypeAlias

import numpy as np
import numpy.typing as npt
import soundfile
import soxr

from duplex_sim.atomic_write import write_atomically
from duplex_sim.errors import InputError

Audio: TypeAlias = npt.NDArray[np.float32]
Pcm: TypeAlias = npt.NDArray[np.int16]

SAMPLE_RATE_HZ = 16_000
"""The sample rate of the user's audio and of all analysis."""

EMPTY_PCM: Pcm = np.zeros(0, "<i2")
FULL_SCALE = 32_768
MAX_FILE_DURATION_S = 600
MAX_FILE_SAMPLE_RATE_HZ = 192_000

AUDIBLE_PEAK = 100
"""The 16-bit amplitude (about -50 dBFS) up to which audio counts as inaudible. Clearing such audio,
for example the padding after a reply, does not count as cutting speech off."""

MAX_BLOCKS_PER_S = 10
"""Silence is detected in blocks of at least 0.1 s, which is far longer than a resampling filter."""

FLAC_COMPRESSION_LEVEL = 0.4
"""The highest FLAC compression level that encodes as fast as the lowest level."""

MIN_CHANNEL_CORRELATION = 0.5
"""Channels that carry the same voice correlate well above this value, and channels that carry
different voices correlate near 0."""


def to_audio(pcm: Pcm) -> Audio:
    """Convert 16-bit PCM to float32 samples in [-1, 1]."""
    return np.multiply(pcm, 1 / FULL_SCALE, dtype=np.float32)


def to_pcm(audio: Audio) -> Pcm:
    """Convert float samples to 16-bit PCM, clipping values outside [-1, 1]."""
    scaled = audio * FULL_SCALE
    np.rint(scaled, out=scaled).clip(-FULL_SCALE, FULL_SCALE - 1, out=scaled)
    return scaled.astype("<i2")


def resample(audio: Audio, rate: int, new_rate: int) -> Audio:
    """Resample `audio` from `rate` to `new_rate` Hz without shifting it in time."""
    resampled: Audio = audio if rate == new_rate else soxr.resample(audio, rate, new_rate)
    return resampled


def resample_track(pcm: Pcm, rate: int, new_rate: int) -> Audio:
    """Resample like `resample`, but skip digital silence, which fills most of a session's track."""
    if rate == new_rate:
        return to_audio(pcm)
    resampled = np.zeros(compute_resampled_length(pcm, rate, new_rate), np.float32)
    for output_slice, segment in iter_resampled_segments(pcm, rate, new_rate):
        resampled[output_slice] = segment
    return resampled


def compute_resampled_length(pcm: Pcm, rate: int, new_rate: int) -> int:
    """Return the number of samples that `pcm` has after resampling from `rate` to `new_rate` Hz."""
    return (2 * len(pcm) * new_rate + rate) // (2 * rate)


def iter_resampled_segments(pcm: Pcm, rate: int, new_rate: int) -> Iterator[tuple[slice, Audio]]:
    """Yield each non-silent segment of `pcm` as its slice of the resampled track and its audio."""
    # Each block starts on a sample of both rates.
    blocks_per_s = math.gcd(rate, new_rate, MAX_BLOCKS_PER_S)
    block_samples, new_block_samples = rate // blocks_per_s, new_rate // blocks_per_s
    is_block_nonzero = np.bitwise_or.reduceat(pcm, np.arange(0, len(pcm), block_samples)) != 0
    for start_block, end_block in find_true_runs(is_block_nonzero, max_gap=2):
        # The filter's response extends into the block on each side of the segment.
        start_block, end_block = max(0, start_block - 1), end_block + 1
        segment = resample(
            to_audio(pcm[start_block * block_samples : end_block * block_samples]), rate, new_rate
        )
        start = start_block * new_block_samples
        segment = segment[: compute_resampled_length(pcm, rate, new_rate) - start]
        yield slice(start, start + len(segment)), segment


def find_true_runs(mask: npt.NDArray[np.bool_], max_gap: int) -> list[tuple[int, int]]:
    """Return the start index and the exclusive end index of each run of True values in `mask`.

    Runs that are separated by at most `max_gap` False values are merged.
    """
    true_indices = mask.nonzero()[0]
    if not len(true_indices):
        return []
    gap_indices = (true_indices[1:] - true_indices[:-1] > max_gap + 1).nonzero()[0]
    starts = [int(true_indices[0]), *true_indices[gap_indices + 1].tolist()]
    ends = [*(true_indices[gap_indices] + 1).tolist(), int(true_indices[-1]) + 1]
    return list(zip(starts, ends, strict=True))


def read_audio(
    source: Path | BinaryIO, rate: int = SAMPLE_RATE_HZ, require_single_speaker: bool = False
) -> Audio:
    """Decode any format that libsndfile supports to mono audio at `rate` Hz.

    With `require_single_speaker`, reject a file whose channels differ, because they may hold both
    sides of a conversation. The message of an `InputError` is a clause that the caller appends to
    the name of the file.
    """
    try:
        with soundfile.SoundFile(source) as file:
            if file.samplerate > MAX_FILE_SAMPLE_RATE_HZ:
                raise InputError(
                    f"its sample rate of {file.samplerate:,} Hz is above "
                    f"{MAX_FILE_SAMPLE_RATE_HZ:,} Hz"
                )
            max_samples = MAX_FILE_DURATION_S * file.samplerate
            # Only 16-bit files are read as int16, which avoids libsndfile's slow conversion to
            # float. A float WAV file that is read as int16 would give only zeros.
            dtype = "int16" if file.subtype == "PCM_16" else "float32"
            channels = file.read(min(file.frames, max_samples + 1), dtype=dtype, always_2d=True)
    except soundfile.LibsndfileError as error:
        raise InputError(f"it cannot be read as audio ({error.error_string.strip()})") from error
    if len(channels) > max_samples:
        raise InputError(f"it is longer than {MAX_FILE_DURATION_S} s")
    if dtype == "int16":
        channels = to_audio(channels)
    elif not np.isfinite(channels).all():
        raise InputError("it contains samples that are NaN or infinite")
    if require_single_speaker and channels.shape[1] > 1:
        inner_products = channels.T @ channels
        if (
            inner_products
            < MIN_CHANNEL_CORRELATION
            * np.sqrt(np.outer(inner_products.diagonal(), inner_products.diagonal()))
        ).any():
            raise InputError(
                "its channels hold different sound. Keep only the channel with the agent's output"
            )
    mono = channels[:, 0] if channels.shape[1] == 1 else channels.mean(axis=1)
    return resample(mono, file.samplerate, rate)


def encode_audio(pcm: Pcm, rate: int, file_format: str = "WAV") -> bytes:
    """Return `pcm` as the content of a 16-bit file. `file_format` is "WAV" or "FLAC"."""
    encoded, compression_level = (
        BytesIO(),
        FLAC_COMPRESSION_LEVEL if file_format == "FLAC" else None,
    )
    soundfile.write(encoded, pcm, rate, format=file_format, compression_level=compression_level)
    return encoded.getvalue()


def write_audio(path: Path, pcm: Pcm, rate: int) -> None:
    """Write `pcm` to `path` atomically, as WAV or FLAC according to the file extension."""
    encoded = encode_audio(pcm, rate, path.suffix[1:].upper())
    # If libsndfile wrote the file itself, it would report no error when the disk fills while it
    # closes the file.
    with write_atomically(path) as temporary_path:
        temporary_path.write_bytes(encoded)
