"""Checks of Kueue: that it is there, and that its settings let our sets' jobs run."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import msgspec
import yaml

from tpu_pools.doctor.findings import Check, Finding
from tpu_pools.errors import PermissionDenied
from tpu_pools.kube.api import KubeApi
from tpu_pools.kube.pods import chip_count
from tpu_pools.kube.provisioning import KUEUE_API, REQUEST_API
from tpu_pools.model.provisioning import HOLDER_DETAIL
from tpu_pools.planner.pending.fit import hosts
from tpu_pools.resources.foundation.kueue import PROVISIONING
from tpu_pools.spec.durations import format_duration, parse_go_duration
from tpu_pools.spec.fleet import FleetSpec
from tpu_pools.spec.foundation import FoundationSpec
from tpu_pools.spec.names import (
    ACCELERATOR_LABEL,
    FLEET_LABEL,
    HOLDER_LABEL,
    TPU_RESOURCE,
    provisioning_class,
)

KUEUE = Check("kueue")

_Spec = Mapping[str, Any]
_KINDS = ("resourceflavors", "clusterqueues", "admissionchecks", "provisioningrequestconfigs")
_CONFIG = "/api/v1/namespaces/kueue-system/configmaps/kueue-manager-config"
_SELECTS_HOLDER = {"key": HOLDER_LABEL, "valueFromProvisioningClassDetail": HOLDER_DETAIL}
_CREATE_TIME = 20 * 60.0
"""Seconds to create a slice, as xpk reports it."""


async def check_kueue(
    api: KubeApi, fleet: FleetSpec, foundation: FoundationSpec
) -> Sequence[Finding]:
    found = []
    if fleet.provisioning_requests and not await api.get(f"/apis/{REQUEST_API}"):
        detail = f"provisioningRequests is on, and the cluster does not serve {REQUEST_API}"
        found.append(KUEUE.warning(detail, "Install its definition, and then restart Kueue."))
    if not await api.get(f"/apis/{KUEUE_API}"):
        fix = "Install or upgrade Kueue, or turn foundation.kueue off."
        absent = KUEUE.failed(f"the cluster does not serve {KUEUE_API}", fix)
        return [*found, absent] if foundation.kueue else found
    try:
        queues = _Queues(fleet, *[await _specs(api, kind) for kind in _KINDS])
    except PermissionDenied as error:
        return [*found, KUEUE.skipped(f"its flavors, queues and admission checks: {error}")]
    found += queues.findings()
    with suppress(PermissionDenied):
        config = await api.get(_CONFIG) or {}
        found += _wait_for_pods_ready(
            fleet, config.get("data", {}).get("controller_manager_config.yaml", "")
        )
    return found or [KUEUE.ok(f"the cluster serves {KUEUE_API}")]


async def _specs(api: KubeApi, kind: str) -> dict[str, _Spec]:
    listed = await api.get(f"/apis/{KUEUE_API}/{kind}") or {}
    return {it["metadata"]["name"]: it.get("spec", {}) for it in listed.get("items", ())}


@dataclass
class _Queues:
    """The specs of Kueue's objects, by name."""

    fleet: FleetSpec
    flavors: Mapping[str, _Spec]
    queues: Mapping[str, _Spec]
    checks: Mapping[str, _Spec]
    configs: Mapping[str, _Spec]

    def findings(self) -> Iterator[Finding]:
        for name, queue in self.queues.items():
            listed = (it for each in queue.get("resourceGroups", ()) for it in each["flavors"])
            ours = {
                it["name"]: it.get("resources", ()) for it in listed if self._sets_of(it["name"])
            }
            quotas = {
                flavor: chip_count(str(resource["nominalQuota"]))
                for flavor, resources in ours.items()
                for resource in resources
                if resource["name"] == TPU_RESOURCE
            }
            if not queue.get("cohortName"):  # Otherwise it may borrow.
                yield from self._small_quotas(name, quotas)
            rules = queue.get("admissionChecksStrategy", {}).get("admissionChecks", ())
            for flavor in ours:
                checks = (it["name"] for it in rules if flavor in (it.get("onFlavors") or [flavor]))
                yield from self._admission(
                    name, flavor, list(filter(self._is_provisioning_check, checks))
                )

    def _sets_of(self, flavor: str) -> list[str]:
        labels = self.flavors.get(flavor, {}).get("nodeLabels", {})
        if not labels.keys() & {FLEET_LABEL, ACCELERATOR_LABEL}:
            return []
        return [
            name
            for name in self.fleet.sets
            if any(labels.items() <= it.labels.items() for it in hosts(self.fleet, name).values())
        ]

    def _is_provisioning_check(self, check: str) -> bool:
        return self.checks.get(check, {}).get("controllerName") == PROVISIONING

    def _config_of(self, check: str) -> _Spec:
        return self.configs.get(self.checks[check].get("parameters", {}).get("name"), {})

    def _small_quotas(self, queue: str, quotas: Mapping[str, int]) -> Iterator[Finding]:
        for name, spec in self.fleet.sets.items():
            own = [quota for flavor, quota in quotas.items() if name in self._sets_of(flavor)]
            if own and max(own) < spec.shape.chips and spec.scaling.largest[1]:
                yield KUEUE.warning(
                    f"ClusterQueue {queue} has a quota of {max(own)} chips for set {name}, and one"
                    f" slice has {spec.shape.chips}, so no job of it is ever admitted",
                    "Raise the quota. foundation.kueue.clusterQueue declares one that sets share.",
                )

    def _admission(self, queue: str, flavor: str, checks: Sequence[str]) -> Iterator[Finding]:
        spec = self.flavors[flavor]
        configs = {it: self._config_of(it) for it in checks}
        classes = {check: it.get("provisioningClassName") for check, it in configs.items()}
        ours = provisioning_class(self.fleet.fleet)
        if spec.get("topologyName") and ours not in classes.values():
            yield KUEUE.warning(
                f"flavor {flavor} is topology-aware, so ClusterQueue {queue} admits a job only onto"
                " nodes that exist, and no set grows for it",
                "Set provisioningRequests, and give the queue the fleet's admission check.",
            )
        for check, config in configs.items():
            lead = f"jobs of flavor {flavor} in ClusterQueue {queue}"
            updates = config.get("podSetUpdates", {}).get("nodeSelector", ())
            if classes[check] != ours:
                yield KUEUE.warning(
                    f"{lead} wait for the ProvisioningRequest of admission check {check}, which is"
                    " not of the fleet's class, so no set grows for them",
                    "Use the fleet's own check, or limit this one to other flavors with onFlavors.",
                )
            elif not self.fleet.provisioning_requests:
                detail = f"{lead} wait for ProvisioningRequests that the fleet does not serve"
                yield KUEUE.warning(detail, "Set provisioningRequests: true.")
            elif _SELECTS_HOLDER not in updates:
                yield KUEUE.warning(
                    f"{lead} are not steered to their own slices",
                    f"In the config of check {check}, select {HOLDER_LABEL} by the detail Holder.",
                )
            elif all(it.get("key") != HOLDER_LABEL for it in spec.get("tolerations", ())):
                yield KUEUE.warning(
                    f"{lead} are refused, unless they tolerate the fence themselves",
                    f"Give the flavor the toleration {{key: {HOLDER_LABEL}, operator: Exists}}.",
                )


class _WaitForPodsReady(msgspec.Struct, rename="camel"):
    enable: bool | None = None
    """Only in the older version of the config, where `block_admission` defaults to it."""
    block_admission: bool | None = None
    timeout: str | None = None


def _wait_for_pods_ready(fleet: FleetSpec, config: str) -> Iterator[Finding]:
    try:
        wait = msgspec.convert(yaml.safe_load(config)["waitForPodsReady"], _WaitForPodsReady)
        timeout = parse_go_duration(wait.timeout or ("5m" if wait.enable else "30m"))
    except (yaml.YAMLError, LookupError, TypeError, ValueError, msgspec.ValidationError):
        return  # It has no such section, or Kueue could not start with it either.
    if wait.enable is False or not any(it.scaling.follows_demand for it in fleet.sets.values()):
        return
    if wait.enable if wait.block_admission is None else wait.block_admission:
        yield KUEUE.warning(
            "Kueue has blockAdmission, so each job waits until the one before it runs, and pools"
            " come up one at a time",
            "Set waitForPodsReady.blockAdmission to false in Kueue's configuration.",
        )
    if timeout < _CREATE_TIME and not fleet.provisioning_requests:
        yield KUEUE.warning(
            f"Kueue's waitForPodsReady evicts a job after {format_duration(timeout)}, and a create"
            f" can take {format_duration(_CREATE_TIME)}",
            "Set provisioningRequests, under which that clock starts later, or raise the timeout.",
        )
