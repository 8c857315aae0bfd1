"""What one of the doctor's checks has found."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Finding:
    """One row of the doctor's report."""

    check: str
    status: Literal["ok", "warning", "failed", "skipped"]
    detail: str
    fix: str | None = None


@dataclass(frozen=True)
class Check:
    """A named check. Its methods make findings, and require a fix for each warning or failure."""

    name: str

    def ok(self, detail: str) -> Finding:
        return Finding(self.name, "ok", detail)

    def skipped(self, why: str) -> Finding:
        return Finding(self.name, "skipped", why)

    def warning(self, detail: str, fix: str) -> Finding:
        return Finding(self.name, "warning", detail, fix)

    def failed(self, detail: str, fix: str) -> Finding:
        return Finding(self.name, "failed", detail, fix)
