"""The figures on disk: one entry for each benchmark, replaced whenever it is run."""

import json
import os
import platform
import statistics
from collections.abc import Sequence
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import psutil

from benchmarks.meter import Figures

Measured = dict[str, dict[str, Figures]]
"""By benchmark, and then by run."""
Results = dict[str, dict[str, Any]]

_NEVER_AVERAGED = {"leaked", "unserved", "clashes", "rerun_failed", "destroy_failed"}


def load(path: Path) -> Results:
    results: Results = json.loads(path.read_text()) if path.exists() else {}
    return results


def save(path: Path, results: Results) -> None:
    path.write_text(json.dumps(results, indent=2) + "\n")


def entry(repeats: Sequence[dict[str, Figures]], programs: str) -> dict[str, Any]:
    memory = psutil.virtual_memory().total / 2**30
    return {
        "date": datetime.now(UTC).date().isoformat(),
        "machine": f"{os.cpu_count()} cores, {memory:.0f} GiB, Linux on {platform.machine()}",
        "programs": programs,
        "repeats": len(repeats),
        "runs": {run: _combined([each[run] for each in repeats]) for run in repeats[0]},
    }


def measured(results: Results) -> Measured:
    return {name: each["runs"] for name, each in results.items()}


def _combined(repeats: Sequence[Figures]) -> Figures:
    """Medians, but the worst of any count of failures: one leak in three runs is a leak."""

    def combine(key: str) -> float:
        values = [figures[key] for figures in repeats]
        return max(values) if key in _NEVER_AVERAGED else round(statistics.median(values), 4)

    return {key: combine(key) for key in repeats[0]}
