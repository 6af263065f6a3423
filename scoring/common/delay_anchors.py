"""The delay anchors setting, which `run.json` and `result.json` store."""

import math

from pydantic import BaseModel

from duplex_sim.errors import InputError


class DelayAnchors(BaseModel, frozen=True):
    """The total delays, in seconds, that get a delay score of 100 and of 60.

    The defaults are those of the fastest submission and of the baseline in HumDial 2026.
    """

    fastest_s: float = 0.624
    baseline_s: float = 2.531


def create_delay_anchors(delays_s: tuple[float, float] | None) -> DelayAnchors:
    """Validate `delays_s`, the fastest and the baseline delay. None gives the default anchors."""
    if delays_s is None:
        return DelayAnchors()
    fastest_s, baseline_s = delays_s
    if not 0 < fastest_s < baseline_s < math.inf:
        raise InputError(
            f"The delay anchors {fastest_s:g} and {baseline_s:g} are invalid. Give two increasing "
            "times above 0: the fastest, then the baseline's."
        )
    return DelayAnchors(fastest_s=fastest_s, baseline_s=baseline_s)
