"""Which policy pack judges a stack, and with what configuration."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tpu_policies import PACK
from tpu_policies.config import check_policy_file, is_pack
from tpu_policies.families import select
from tpu_pools.errors import SpecError


@dataclass(frozen=True)
class Policies:
    config: Path | None
    pack: Path | None
    """None for the pack that ships with this package."""

    def check(self) -> None:
        if self.pack and not is_pack(self.pack):
            fix = "name the folder of a policy pack"
            raise SpecError.at("policy_pack", f"{self.pack} has no PulumiPolicy.yaml; {fix}")
        if self.config and not self.config.is_file():
            raise SpecError.at("policy_config", f"there is no file {self.config}; check the path")
        # Only a pack of the user's own knows its rules.
        if self.config and not self.pack:
            check_policy_file(self.config)

    def arguments(self) -> dict[str, Any]:
        """For the SDK's `preview` and `up`."""
        return {
            "policy_packs": [str(self.pack or PACK)] if self.pack or self.config else [],
            "policy_pack_configs": [str(self.config)] if self.config else [],
        }

    def need_a_preview(self) -> bool:
        """Whether there may be a stack policy. In an update it speaks only after the change."""
        if self.pack or not self.config:
            return bool(self.pack)
        configured = json.loads(self.config.read_bytes().strip() or "null") or {}
        return any(rule.scope == "stack" and rule.name in configured for rule in select().values())
