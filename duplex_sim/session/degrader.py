"""The interface through which a script applies noise and distortion to its user audio."""

from typing import Protocol

from duplex_sim.audio import Pcm


class AudioDegrader(Protocol):
    """Applies one acoustic condition to user audio."""

    def degrade_pcm(self, pcm: Pcm) -> Pcm:
        """Return the degraded `pcm`, with the noise mixed in."""

    def create_layers(self, pcm: Pcm, noise_samples: int) -> tuple[Pcm, Pcm | None]:
        """Return the degraded `pcm` without noise, and `noise_samples` samples of noise or None."""
