"""Trying a real stack on the sandbox: what it expects of Compute, and a copy of it to run."""

import json
import re
import shutil
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self

from tpu_pools.cli.declared import config_of
from tpu_pools.cli.scaffold import project_files
from tpu_pools.errors import SpecError
from tpu_pools.resources.pulumi_yaml import to_yaml
from tpu_pools.resources.stack_file import StackFile
from tpu_pools.spec.body import workload_policy_name
from tpu_pools.spec.catalogue import GENERATIONS
from tpu_pools.spec.fleet import FleetSpec
from tpu_pools.spec.foundation import FoundationSpec
from tpu_pools.spec.stack import parse_stack_config
from tpu_pools.spec.values import show

_NAME = r"[a-z](?:[a-z0-9-]{0,61}[a-z0-9])?"


@dataclass(frozen=True)
class Reserved:
    """A reservation for the emulator."""

    machine_type: str
    chips: int
    blocks: dict[str, set[str]] = field(default_factory=dict)
    """The sub-blocks of each block that a set names."""

    def hosts_by_block(self) -> dict[str, dict[str, int]]:
        """A stack does not say how large a block is, so none is smaller than the whole."""
        return {block: dict.fromkeys(parts, self.chips) for block, parts in self.blocks.items()}


@dataclass
class Compute:
    """The reservations and workload policies that the emulator is to have."""

    reservations: dict[tuple[str, str, str], Reserved] = field(default_factory=dict)
    """By project, zone and name."""
    workload_policies: dict[str, str] = field(default_factory=dict)
    """Topologies, by name."""

    @classmethod
    def expected_by(cls, fleet: FleetSpec) -> Self:
        """What a fleet names. A reservation's size is its budget, or else its sets' maximums."""
        compute = cls()
        for name, spec in fleet.sets.items():
            if policy := workload_policy_name(fleet, name):
                compute.workload_policies[policy] = spec.shape.topology
            for offer in fleet.offers(name):
                if not (ref := offer.reservation):
                    continue
                key = (ref.project, offer.zone, ref.name)
                known = compute.reservations.get(key, Reserved(spec.shape.machine_type, 0))
                if ref.block:
                    known.blocks.setdefault(ref.block, set()).add(ref.sub_block or ref.block)
                most = known.chips + spec.scaling.largest[1] * spec.shape.chips
                chips = most if offer.chips is None else offer.chips
                compute.reservations[key] = replace(known, chips=chips)
        return compute

    def add_reservations(self, flags: Iterable[str], project: str) -> None:
        """Apply `--reservation`. One that the stack has too is resized, and keeps its blocks."""
        for flag in flags:
            form = rf"(?:([a-z0-9.:-]+)/)?([a-z]+-[a-z0-9]+-[a-z0-9]+)/({_NAME})=(\w+):(\d{{1,7}})"
            parts = re.fullmatch(form, flag, re.ASCII)
            if not parts or parts[4] not in GENERATIONS:
                raise SpecError.at(
                    "--reservation",
                    f"{show(flag)} cannot be read; write [PROJECT/]ZONE/NAME=GENERATION:CHIPS, as"
                    f" in us-east5-a/big=v5p:1024, with one of {', '.join(GENERATIONS)}",
                )
            key = (parts[1] or project, parts[2], parts[3])
            blocks = known.blocks if (known := self.reservations.get(key)) else {}
            machine_type = GENERATIONS[parts[4]].machine_types[4]
            self.reservations[key] = Reserved(machine_type, int(parts[5]), blocks)

    def add_workload_policies(self, flags: Iterable[str]) -> None:
        for flag in flags:
            if not (parts := re.fullmatch(rf"({_NAME})=(\d+x\d+x\d+)", flag, re.ASCII)):
                fix = "write NAME=TOPOLOGY, as in small=2x2x2"
                raise SpecError.at("--workload-policy", f"{show(flag)} cannot be read; {fix}")
            self.workload_policies[parts[1]] = parts[2]


@dataclass(frozen=True)
class StackCopy:
    """A stack of the user's. It runs as a copy, so that nothing points the real one elsewhere."""

    stack: str
    file: StackFile
    config: dict[str, Any]
    fleet: FleetSpec
    foundation: FoundationSpec

    @classmethod
    def of(cls, stack: str, cwd: Path) -> Self:
        file = StackFile.find(stack, cwd)
        config = config_of(file, stack, None)
        return cls(stack.rpartition("/")[2], file, config, *parse_stack_config(config))

    def write_copy(self, directory: Path, cluster: dict[str, str]) -> None:
        """Write a project with the fleet and its policy, but no foundation, which needs Google."""
        config = self.config | {"cluster": cluster}
        config.pop("foundation", None)
        makes_account = self.foundation.node_service_account or self.foundation.cluster
        if makes_account and not self.fleet.default_service_account:
            config["defaultServiceAccount"] = f"nodes@{cluster['project']}.iam.gserviceaccount.com"
        keys = {f"tpu-pools:{key}": value for key, value in config.items() if value is not None}
        files = project_files("trial")
        (directory / "stacks").mkdir(parents=True, exist_ok=True)
        for name in ("Pulumi.yaml", "__main__.py"):
            (directory / name).write_text(files[name])
        # Through JSON, so that no YAML alias is written and each value can be edited alone.
        text = to_yaml({"config": json.loads(json.dumps(keys))})
        (directory / "stacks" / f"Pulumi.{self.stack}.yaml").write_text(text)
        if self.file.policy_file.is_file():
            shutil.copy(self.file.policy_file, directory / "stacks")
        if (pack := self.file.root / "policies").is_dir():
            shutil.copytree(pack, directory / "policies", dirs_exist_ok=True)
