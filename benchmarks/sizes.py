"""How much work each benchmark does, and how slow the emulator is."""

from dataclasses import dataclass
from pathlib import Path

from tpu_sandbox import Timings


@dataclass(frozen=True)
class Sizes:
    timings: Timings
    batch: int
    waves: int
    at_once: int
    """GKE's cap on operations in flight."""
    fleet: int
    acquires: int
    holders: int
    requests: int
    faulty: int
    other_pods: int
    waited_for: int
    """The pools of the set that many wait for."""
    window: int
    """Seconds for which traffic is counted."""
    slow_create: float
    traces: Path | None = None
    """The folder with the public traces, which are not part of the project."""


FULL = Sizes(
    Timings(create=20, delete=10, request=0.1),
    batch=64,
    waves=512,
    at_once=100,
    fleet=2000,
    acquires=200,
    holders=50,
    requests=5,
    faulty=16,
    other_pods=20_000,
    waited_for=88,
    window=60,
    slow_create=240,
)
QUICK = Sizes(
    Timings(create=1, delete=0.5, request=0.01),
    batch=16,
    waves=12,
    at_once=6,
    fleet=100,
    acquires=20,
    holders=12,
    requests=2,
    faulty=6,
    other_pods=200,
    waited_for=4,
    window=2,
    slow_create=3,
)
