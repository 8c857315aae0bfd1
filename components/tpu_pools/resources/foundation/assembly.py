"""The parts that a stack has turned on, in the order in which they need each other."""

from typing import Any

import pulumi

from tpu_pools.errors import ClusterNotFound, SpecError
from tpu_pools.resources import google_config
from tpu_pools.resources.base import Component
from tpu_pools.resources.foundation import kueue, rbac, sdks
from tpu_pools.resources.outputs import resolved
from tpu_pools.spec.cluster import Cluster
from tpu_pools.spec.deferred import has_unknowns
from tpu_pools.spec.fleet import FleetSpec
from tpu_pools.spec.foundation import FoundationSpec


class Foundation(Component):
    fleet: FleetSpec
    """The spec with the foundation's cluster, if it has one."""

    def __init__(
        self, fleet: FleetSpec, parts: FoundationSpec, opts: pulumi.ResourceOptions | None = None
    ) -> None:
        needed = sdks.needed(parts)
        if parts.kueue:
            kueue.check(fleet, parts.kueue)
        sdks.require(*needed)
        self._register("Foundation", fleet.fleet, opts)
        self.fleet = fleet
        if parts.cluster and parts.kueue:
            self._wait_for(f"{fleet.fleet}-kueue", _refuse_kueue_without_cluster(fleet))
        first = self._in_google(parts) if sdks.GOOGLE in needed else []
        if sdks.KUBERNETES in needed:
            self._in_kubernetes(parts, first)
        self.register_outputs({})

    def _in_google(self, parts: FoundationSpec) -> list[pulumi.Resource]:
        """Declare the Google parts. Returns those that must exist before anything in Kubernetes."""
        from tpu_pools.resources.foundation import google

        name, cluster = self.fleet.fleet, self.fleet.cluster
        if parts.workload_policies:
            google.WorkloadPolicies(name, **self._sets(), opts=self._child())
        if not (parts.node_service_account or parts.cluster):
            return []
        # Only on the foundation's own cluster do the autoscaler's nodes run as this account.
        image = parts.autoscaler.image if parts.cluster and parts.autoscaler else None
        account = google.NodeServiceAccount(name, cluster=cluster, image=image, opts=self._child())
        if not parts.cluster:
            return [account]
        gke = google.GkeCluster(
            name,
            cluster=cluster,
            service_account=account.email,
            settings=parts.cluster,
            opts=self._child(depends_on=[account]),
        )
        self.fleet = self.fleet.model_copy(update={"cluster": gke.cluster})
        return [account, gke]

    def _in_kubernetes(self, parts: FoundationSpec, first: list[pulumi.Resource]) -> None:
        from tpu_pools.resources.foundation import kubernetes

        name, cluster = self.fleet.fleet, self.fleet.cluster
        opts = self._child(depends_on=first)
        if parts.namespace or parts.roles or parts.autoscaler:
            namespace = kubernetes.FleetNamespace(name, cluster=cluster, opts=opts)
            opts = self._child(depends_on=[*first, namespace])
        if not (parts.roles or parts.kueue or parts.autoscaler):
            return
        provider = kubernetes.provider_for(self.fleet, self._child(depends_on=first))
        shared: dict[str, Any] = {"provider": provider, "opts": opts}
        shared["provisioning_requests"] = self.fleet.provisioning_requests
        if parts.roles:
            kubernetes.FleetRoles(
                name,
                cluster=cluster,
                settings=parts.roles,
                preemption=rbac.Features.of(self.fleet).evicts,
                teams=self.fleet.teams,
                **shared,
            )
        if parts.kueue:
            kubernetes.KueueQuota(name, **self._sets(), settings=parts.kueue, **shared)
        if parts.autoscaler:
            kubernetes.FleetAutoscaler(
                name,
                **self._sets(),
                settings=parts.autoscaler,
                default_service_account=self.fleet.default_service_account,
                **shared,
            )

    def _sets(self) -> dict[str, Any]:
        fleet = self.fleet
        return {"cluster": fleet.cluster, "sets": fleet.sets, "reservations": fleet.reservations}


async def _refuse_kueue_without_cluster(fleet: FleetSpec) -> None:
    """A new cluster has no Kueue, so Kueue's objects would fail the update half-way."""
    from tpu_pools.gke.auth import stack_credentials
    from tpu_pools.provisioner.cloud import Cloud

    if has_unknowns(where := await resolved(fleet.cluster.to_wire())):
        return
    cluster = Cluster.parse(where)
    credentials = stack_credentials(google_config.of_program(), cluster)
    try:
        async with Cloud(fleet.fleet, cluster, credentials) as cloud:
            await cloud.gke.describe()
    except ClusterNotFound:
        order = "run `pulumi up` without this key, install Kueue, and then add the key again"
        why = f"the cluster {cluster.name} is yet to be made, and will have no Kueue"
        raise SpecError.at("foundation.kueue", f"{why}; {order}") from None
