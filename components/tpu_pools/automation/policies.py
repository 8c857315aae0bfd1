"""Which policy pack judges a stack, and with what configuration."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tpu_pools.errors import SpecError


@dataclass(frozen=True)
class Policies:
    config: Path | None
    pack: Path | None
    """None for the pack that ships with this package."""

    def arguments(self) -> dict[str, Any]:
        """For `preview` and `up`. The files are checked first, so that a mistake changes nothing."""
        if self.pack and not is_pack(self.pack):
            fix = "name the folder of a policy pack"
            raise SpecError.at("policy_pack", f"{self.pack} has no PulumiPolicy.yaml; {fix}")
        if self.config is None:
            return {"policy_packs": [str(self.pack)]} if self.pack else {}
        if not self.config.is_file():
            raise SpecError.at("policy_config", f"there is no file {self.config}; check the path")

        from tpu_policies import PACK
        from tpu_policies.config import check_policy_file

        check_policy_file(self.config)
        return {"policy_packs": [str(self.pack or PACK)], "policy_pack_configs": [str(self.config)]}


def is_pack(folder: Path) -> bool:
    return (folder / "PulumiPolicy.yaml").is_file()
