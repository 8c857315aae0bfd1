"""Options for one Pulumi run, passed in its environment and never stored."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Self

from tpu_pools.errors import SpecError
from tpu_pools.spec.values import show

FORCE_VARIABLE = "TPU_POOLS_FORCE"
TAKE_OVER_VARIABLE = "TPU_POOLS_TAKE_OVER"
WAIT_VARIABLE = "TPU_POOLS_WAIT"

_WAITS = {"": None, "true": True, "false": False}


@dataclass(frozen=True, kw_only=True)
class Overrides:
    force: frozenset[str] = frozenset()
    """Sets and pools whose jobs may be evicted."""
    take_over: str | None = None
    """The fleet to claim from another stack."""
    wait: bool | None = None

    @classmethod
    def from_env(cls, env: Mapping[str, str]) -> Self:
        wait = env.get(WAIT_VARIABLE, "")
        if wait.lower() not in _WAITS:
            raise SpecError.at(WAIT_VARIABLE, f"{show(wait)} cannot be used; write true or false")
        forced = (name.strip() for name in env.get(FORCE_VARIABLE, "").split(","))
        return cls(
            force=frozenset(filter(None, forced)),
            take_over=env.get(TAKE_OVER_VARIABLE) or None,
            wait=_WAITS[wait.lower()],
        )

    def to_env(self) -> dict[str, str]:
        """Every variable, even if empty, so that a script's commands inherit none from it."""
        return {
            FORCE_VARIABLE: ",".join(sorted(self.force)),
            TAKE_OVER_VARIABLE: self.take_over or "",
            WAIT_VARIABLE: "" if self.wait is None else str(self.wait).lower(),
        }
