"""The doctor's checks of Kueue: that it is there, and that it lets our sets' jobs make pods."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from tpu_pools.cli.doctor.findings import Check, Finding
from tpu_pools.errors import PermissionDenied
from tpu_pools.kube.api import KubeApi
from tpu_pools.resources.foundation import kueue
from tpu_pools.spec.foundation import FoundationSpec
from tpu_pools.spec.names import FLEET_LABEL

KUEUE = Check("kueue")

_Specs = Mapping[str, Mapping[str, Any]]
"""The specs of one kind's objects, by name."""
_ROOT = f"/apis/{kueue.API_VERSION}"
_PROVISIONING = f"{kueue.GROUP}/provisioning-request"


async def check_kueue(api: KubeApi, fleet: str, parts: FoundationSpec) -> Sequence[Finding]:
    if not await api.get(_ROOT):
        fix = "Install or upgrade Kueue, or turn foundation.kueue off."
        absent = KUEUE.failed(f"the cluster does not serve {kueue.API_VERSION}", fix)
        return [absent] if parts.kueue else []
    try:
        kinds = ("resourceflavors", "clusterqueues", "admissionchecks")
        flavors, queues, checks = [await _specs(api, kind) for kind in kinds]
    except PermissionDenied as error:
        return [KUEUE.skipped(f"its flavors, queues and admission checks: {error}")]
    ours = {
        n: it for n, it in flavors.items() if it.get("nodeLabels", {}).get(FLEET_LABEL) == fleet
    }
    findings = [*_topologies(ours), *_provisioning_checks(ours, queues, checks)]
    return findings or [KUEUE.ok(f"the cluster serves {kueue.API_VERSION}")]


async def _specs(api: KubeApi, kind: str) -> _Specs:
    listed = await api.get(f"{_ROOT}/{kind}") or {}
    return {it["metadata"]["name"]: it.get("spec", {}) for it in listed.get("items", ())}


def _topologies(flavors: _Specs) -> Iterator[Finding]:
    for name, flavor in flavors.items():
        if flavor.get("topologyName"):
            yield KUEUE.warning(
                f"flavor {name} is topology-aware, so Kueue admits a job only onto nodes that"
                " exist, and no set grows for it",
                "Remove its topologyName, or keep the set at a size that fits the jobs.",
            )


def _provisioning_checks(flavors: _Specs, queues: _Specs, checks: _Specs) -> Iterator[Finding]:
    for name, queue in queues.items():
        groups = queue.get("resourceGroups", ())
        ours = {it["name"] for group in groups for it in group.get("flavors", ())} & flavors.keys()
        for rule in queue.get("admissionChecksStrategy", {}).get("admissionChecks", ()):
            provisions = checks.get(rule["name"], {}).get("controllerName") == _PROVISIONING
            if provisions and ours.intersection(rule.get("onFlavors") or ours):
                yield KUEUE.warning(
                    f"jobs in ClusterQueue {name} wait for the ProvisioningRequest of admission"
                    f" check {rule['name']}, so they make no pods, and no set grows for them",
                    "Remove the check from the queue, or limit it to other flavors with onFlavors.",
                )
