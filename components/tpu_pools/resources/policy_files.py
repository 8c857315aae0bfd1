"""Where a stack's policy is: the pack that has its rules, and the file that sets them."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Self

from tpu_policies import PACK

if TYPE_CHECKING:
    from tpu_policies.policy import Policy


@dataclass(frozen=True)
class PolicyFiles:
    pack: Path
    config: Path | None

    @classmethod
    def in_project(cls, root: Path, config: Path) -> Self | None:
        """The project's policy, or None if `config` is absent. A broken link counts as present."""
        if not os.path.lexists(config):
            return None
        from tpu_policies.config import is_pack

        return cls(root / "policies" if is_pack(root / "policies") else PACK, config)

    def load(self) -> "Policy":
        from tpu_policies.policy import Policy

        return Policy.load(self.pack, self.config)
