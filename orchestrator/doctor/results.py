"""The result type of the checks of `arena doctor`."""

from typing import Literal, Self

from pydantic import BaseModel


class DoctorResult(BaseModel, frozen=True):
    """The result of one check. Field names are keys in the output of `arena doctor --json`."""

    status: Literal["ok", "warning", "failed", "skipped"]
    """The outcome of the check.

    "warning" means that the problem limits what can run. "failed" means that submissions would wait
    or run unsafely.
    """
    found: str
    """A description of what the check observed."""
    fix: str | None = None
    """The remediation for a warning or a failure."""

    @classmethod
    def create_ok(cls, detail: str) -> Self:
        return cls(status="ok", found=detail)

    @classmethod
    def create_warning(cls, detail: str, fix: str) -> Self:
        return cls(status="warning", found=detail, fix=fix)

    @classmethod
    def create_failed(cls, detail: str, fix: str) -> Self:
        return cls(status="failed", found=detail, fix=fix)

    @classmethod
    def create_skipped(cls, reason: str) -> Self:
        return cls(status="skipped", found=reason)
