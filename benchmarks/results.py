"""The stored figures: one entry for each benchmark, replaced whenever it is run."""

import json
from pathlib import Path
from typing import TypedDict

from benchmarks.meter import Figures

FILE = Path(__file__).with_name("results.json")


class Entry(TypedDict):
    date: str
    machine: str
    programs: str
    runs: dict[str, Figures]


Results = dict[str, Entry]
Measured = dict[str, dict[str, Figures]]
"""Figures by benchmark, and then by run."""


def load() -> Results:
    results: Results = json.loads(FILE.read_text())
    return results


def save(path: Path, results: Results) -> None:
    path.write_text(json.dumps(results, indent=2) + "\n")


def measured(results: Results) -> Measured:
    return {name: entry["runs"] for name, entry in results.items()}
