"""Polling for a condition that another thread, process or cluster makes true."""

import inspect
import time


def wait_until(condition, timeout_s=120, interval_s=0.05):
    """Call `condition` every `interval_s` seconds and return its first truthy result.

    Raise AssertionError if there is no such result within `timeout_s` seconds.
    """
    deadline = time.monotonic() + timeout_s
    while not (result := condition()):
        assert time.monotonic() < deadline, (
            f"Timed out after {timeout_s} s waiting for `{_describe_condition(condition)}`. "
            f"Its last result was {result!r}."
        )
        time.sleep(interval_s)
    return result


def _describe_condition(condition):
    """Return the source text of a lambda, or the name of any other callable."""
    if getattr(condition, "__name__", None) == "<lambda>":
        return " ".join(inspect.getsource(condition).split())
    return getattr(condition, "__qualname__", repr(condition))
