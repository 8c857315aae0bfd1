"""Checks of what GKE does by itself: upgrades, repairs and maintenance."""

import time
from collections.abc import Collection, Iterator, Mapping

from tpu_pools.doctor.findings import Check, Finding
from tpu_pools.gke.api import Gke
from tpu_pools.model.snapshot import Pool
from tpu_pools.report.support import support_ends
from tpu_pools.spec.body import ClusterTraits
from tpu_pools.spec.durations import format_duration
from tpu_pools.spec.fleet import FleetSpec
from tpu_pools.spec.live import is_exposed_to_upgrades
from tpu_pools.spec.names import by_number
from tpu_pools.spec.settings import explicit_fields

UPGRADES, REPAIRS = Check("upgrades"), Check("repairs")

_LONGEST_REPAIR = 90 * 60
"""GKE waits ten minutes, may drain for an hour, and then makes the slice anew."""


def check_upgrades(spec: FleetSpec, pools: Mapping[str, Pool]) -> list[Finding]:
    findings = []
    for name, pool_set in spec.sets.items():
        ours = (p for p in pools.values() if p.set_in(spec.fleet) == name)
        exposed = sorted((p.name for p in ours if is_exposed_to_upgrades(p.body)), key=by_number)
        if explicit_fields(pool_set)["management"].get("autoUpgrade"):
            exposed.append("any new pool")
        if exposed:
            then = (
                "" if pool_set.auto_upgrade is False else f"Set sets.{name}.autoUpgrade to false. "
            )
            findings.append(
                UPGRADES.warning(
                    f"set {name}: GKE may upgrade, and so restart, {', '.join(exposed)}",
                    f"{then}`pulumi up` will exclude them in place.",
                )
            )
    return findings or [
        UPGRADES.ok("GKE upgrades no pool of this fleet while its version is supported")
    ]


async def check_support(gke: Gke, pools: Collection[Pool], traits: ClusterTraits) -> list[Finding]:
    dates = await gke.end_of_support(pools, extended=traits.extended_support)
    fix = "Name a later version in the sets' nodePool.version, and run `pulumi up`."
    findings = [
        UPGRADES.warning(detail, fix) if near else UPGRADES.ok(detail)
        for detail, near in support_ends(pools, dates, time.time())
    ]
    for minor in sorted({pool.minor_version for pool in pools} - dates.keys()):
        detail = f"the end of support for {minor} could not be read"
        findings.append(UPGRADES.warning(detail, "Look it up in GKE's release schedule."))
    return findings


def check_repairs(spec: FleetSpec) -> Iterator[Finding]:
    for name, pool_set in spec.sets.items():
        repaired = explicit_fields(pool_set)["management"].get("autoRepair", True)
        scarce = any(entry.type not in ("spot", "flex-start") for entry in pool_set.capacity)
        after = pool_set.replace_unready_after
        chosen = (
            "replace_unready_after" in pool_set.model_fields_set
        )  # The default allows for a repair.
        if repaired and scarce and chosen and after < _LONGEST_REPAIR:
            yield REPAIRS.warning(
                f"set {name} gives a slice up after {format_duration(after)} unready, and GKE"
                " starts to repair one only after about 10m",
                f"Remove sets.{name}.replaceUnreadyAfter, or raise it.",
            )
