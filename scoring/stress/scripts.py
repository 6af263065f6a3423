"""Application of a stress condition to the user audio of a session script."""

from dataclasses import dataclass

from duplex_sim.audio import Pcm, to_audio, to_pcm
from scoring.stress import Stress
from scoring.stress.conditions import apply_stress, create_stress_layers


@dataclass(frozen=True)
class StressDegrader:
    """The `AudioDegrader` of a stress condition. `seed_key` selects the random noise."""

    stress: Stress
    seed_key: str

    def degrade_pcm(self, pcm: Pcm) -> Pcm:
        return to_pcm(apply_stress(to_audio(pcm), self.stress, self.seed_key))

    def create_layers(self, pcm: Pcm, noise_samples: int) -> tuple[Pcm, Pcm | None]:
        voice, noise = create_stress_layers(
            to_audio(pcm), self.stress, self.seed_key, noise_samples
        )
        return to_pcm(voice), None if noise is None else to_pcm(noise)
