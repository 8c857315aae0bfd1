"""How much work each benchmark does, and how slow the emulator is."""

from dataclasses import dataclass
from pathlib import Path

from tpu_sandbox import Timings


@dataclass(frozen=True)
class Sizes:
    timings: Timings
    batch: int
    """Pools that GKE can create all at once."""
    waves: int
    """Pools that take several waves of `at_once` operations."""
    at_once: int
    faulty: int
    """Pools whose creation meets a fault."""
    acquires: int
    fleet: int
    """The idle autoscaler's nodes, and the plan's slices. There are ten times as many pods."""
    window: int
    """Seconds for which the idle autoscaler is measured."""
    jobs: int | None
    """How many jobs of each trace are replayed. None for all."""
    traces: Path | None = None
    """The folder with the public traces, which are not part of the project."""


FULL = Sizes(
    Timings(create=20, delete=10, request=0.1),
    batch=64,
    waves=512,
    at_once=100,
    faulty=16,
    acquires=200,
    fleet=2000,
    window=60,
    jobs=None,
)
QUICK = Sizes(
    Timings(create=1, delete=0.5, request=0.01),
    batch=16,
    waves=12,
    at_once=6,
    faulty=6,
    acquires=20,
    fleet=40,
    window=2,
    jobs=40,
)
