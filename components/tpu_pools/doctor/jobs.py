"""Checks of what keeps jobs apart: the admission policy, the fence, and older releases' holds."""

from collections.abc import Awaitable

import msgspec

from tpu_pools.doctor.findings import Check, Finding
from tpu_pools.errors import PermissionDenied
from tpu_pools.kube.api import Json
from tpu_pools.kube.pods import node_terms
from tpu_pools.kube.store import FleetStore
from tpu_pools.model.pods import Pod, Toleration
from tpu_pools.model.stored.writer import Writer
from tpu_pools.planner.pending.fit import hosts
from tpu_pools.resources.foundation import admission
from tpu_pools.spec.fleet import FleetSpec
from tpu_pools.spec.foundation import FoundationSpec
from tpu_pools.spec.names import HOLDER_LABEL
from tpu_pools.spec.values import clipped

ASKS, FENCE, UPGRADE = Check("asks"), Check("fence"), Check("holds")
POLICY_KINDS = ("validatingadmissionpolicies", "validatingadmissionpolicybindings")


async def check_jobs(
    store: FleetStore, spec: FleetSpec, foundation: FoundationSpec
) -> list[Finding]:
    checks: dict[Check, Awaitable[Finding | None]] = {
        ASKS: _policy(store, spec, foundation),
        FENCE: _daemon_sets(store, spec),
        UPGRADE: _inherited_holds(store),
    }
    found = []
    for check, finding in checks.items():
        try:
            found.append(await finding)
        except PermissionDenied:
            found.append(None if check is UPGRADE else check.skipped("this caller may not look"))
    return list(filter(None, found))


async def _policy(store: FleetStore, spec: FleetSpec, foundation: FoundationSpec) -> Finding:
    name = admission.policy_name(store.fleet)
    policy, binding = [
        await store.api.get(f"/apis/{admission.GROUP}/v1/{kind}/{name}") for kind in POLICY_KINDS
    ]
    if policy and binding and "Deny" in binding["spec"].get("validationActions", ()):
        return ASKS.ok("the admission policy is in force: a job may change only its own asks")
    detail = "no admission policy is in force, so whoever may ask may change any job's ask"
    if foundation.roles and await store.api.get(f"{store.leases_path}/{Writer.KIND}"):
        return ASKS.warning(detail, "Have an administrator run `pulumi up`.")
    if not foundation.roles and any(team.members for team in spec.teams.values()):
        fix = "Turn on foundation.roles, which declares the policy."
        return ASKS.warning(f"{detail}, and the teams' `members` have no effect", fix)
    return ASKS.skipped(f"{detail}; foundation.roles declares one")


async def _daemon_sets(store: FleetStore, spec: FleetSpec) -> Finding | None:
    fenced = [
        host
        for name, each in spec.sets.items()
        if each.job is None
        for host in hosts(spec, name).values()
    ]
    pods = map(_pod_of, await store.api.items("/apis/apps/v1/daemonsets"))
    kept_off = [
        pod.name
        for pod in pods
        if not pod.tolerates(HOLDER_LABEL, "any holder", "NoSchedule")
        if not all(host.misfit(pod) for host in fenced)
    ]
    detail = f"could not start on a leased node: DaemonSet {clipped(', '.join(kept_off), 400)}"
    fix = f"Give each the toleration {{key: {HOLDER_LABEL}, operator: Exists}}."
    return FENCE.warning(detail, fix) if kept_off else None


def _pod_of(daemon_set: Json) -> Pod:
    metadata, spec = daemon_set["metadata"], daemon_set["spec"]["template"]["spec"]
    return Pod(
        f"{metadata['namespace']}/{metadata['name']}",
        terms=node_terms(spec.get("nodeSelector", {}), spec.get("affinity", {})),
        tolerations=msgspec.convert(spec.get("tolerations", ()), tuple[Toleration, ...]),
    )


async def _inherited_holds(store: FleetStore) -> Finding | None:
    holds = (lease.use.hold for lease in (await store.leases()).pools.values())
    holders = ", ".join(sorted({hold.holder for hold in holds if hold and hold.inherited}))
    detail = (
        f"jobs of an earlier release hold pools, and need its wider role: {clipped(holders, 400)}"
    )
    fix = "Keep their subjects in foundation.roles.provisioners until they have ended."
    return UPGRADE.warning(detail, fix) if holders else None
