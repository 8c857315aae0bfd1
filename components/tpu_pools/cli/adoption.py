"""`init --from-cluster`: the stack file for a cluster's existing pools, and its summary."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from tpu_pools.adoption.proposal import Adoption
from tpu_pools.adoption.survey import survey
from tpu_pools.cli.fleet_options import with_cloud
from tpu_pools.cli.output import inert
from tpu_pools.resources.pulumi_yaml import to_yaml
from tpu_pools.spec.cluster import Cluster
from tpu_pools.spec.values import counted

_HEADER = """\
# yaml-language-server: $schema=./stack.schema.json
# The TPU pools that `tpu-pools init` found. Each set has its pools' present size, or the bounds of
# their autoscaling. `abandon` keeps the pools if their set is removed.
"""


def adopting_stack(fleet: str, cluster: Cluster) -> tuple[str, list[str]]:
    """The text of the stack's file, and the lines that sum it up."""
    adoption = with_cloud(fleet, cluster, lambda cloud: survey(cloud.gke, fleet))
    keys: dict[str, Any] = {"fleet": fleet, "cluster": cluster.to_wire()}
    if cluster.kubeconfig:
        keys["cluster"]["kubeconfig"] = str(Path(cluster.kubeconfig).expanduser().absolute())
    keys |= {"reservations": adoption.reservations, "sets": adoption.sets}
    notes = "".join(f"# {inert(line)}\n" for line in _omissions(adoption))
    config = {f"tpu-pools:{key}": value for key, value in keys.items() if value}
    return _HEADER + notes + to_yaml({"config": config}), list(_summary(adoption))


def _summary(adoption: Adoption) -> Iterator[str]:
    for name, keys in adoption.sets.items():
        where = f" in {keys['zone']}" if "zone" in keys else ""
        yield f"set {name} adopts {counted(len(keys.get('adopt', ())), 'pool')}{where}"
    yield from _omissions(adoption)
    if not adoption.sets:
        yield "The cluster has no TPU pool to adopt, so the stack has no sets yet."


def _omissions(adoption: Adoption) -> Iterator[str]:
    for pool, why in adoption.left_out.items():
        yield f"left out {pool}: {why}"
    for name, settings in adoption.undeclared.items():
        yield f"set {name} does not declare these, so its new pools will lack them:"
        for setting, pools in settings.items():
            on = "" if pools == adoption.sets[name].get("adopt") else f" (on {', '.join(pools)})"
            yield f"  {setting}{on}"
