"""The foundation's Kubernetes resources. A component's name is its fleet's."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any

import pulumi
from pydantic.alias_generators import to_snake

from tpu_pools.errors import TpuPoolsError
from tpu_pools.resources.foundation import admission, kueue, rbac, sdks, workload
from tpu_pools.resources.foundation.base import Component, Config, fleet_spec
from tpu_pools.resources.foundation.kubeconfig import kubeconfig
from tpu_pools.resources.foundation.plain import Manifest, namespace_objects
from tpu_pools.spec.capacity import Reservation
from tpu_pools.spec.cluster import Cluster
from tpu_pools.spec.fleet import FleetSpec
from tpu_pools.spec.foundation import Autoscaler, Kueue, Roles
from tpu_pools.spec.pool_set import PoolSet
from tpu_pools.spec.sharing import Team

if TYPE_CHECKING:
    from pulumi_kubernetes import Provider

_PACKAGES = {
    "v1": "core",
    "apps/v1": "apps",
    "policy/v1": "policy",
    f"{rbac.RBAC}/v1": "rbac",
    f"{admission.GROUP}/v1": "admissionregistration",
}


def provider_for(
    fleet: FleetSpec, opts: pulumi.ResourceOptions, *, upsert: bool = False
) -> Provider:
    """It is always given a kubeconfig, since without one it would take the ambient one."""

    async def connect(cluster: Mapping[str, Any]) -> str:
        try:
            return await kubeconfig(fleet.fleet, Cluster.parse(cluster))
        except TpuPoolsError as error:
            raise pulumi.RunError(f"the foundation of fleet {fleet.fleet}: {error}") from None

    reached: pulumi.Output[str] = pulumi.Output.from_input(fleet.cluster.to_wire()).apply(connect)
    return sdks.load(sdks.KUBERNETES).Provider(
        f"{fleet.fleet}-kubernetes",
        kubeconfig=reached,
        context=fleet.cluster.context,
        # Or a new address or certificate would replace the provider, and every object with it.
        cluster_identifier=fleet.fleet,
        enable_server_side_apply=True,
        upsert_existing_objects=upsert,
        opts=opts,
    )


class _Objects(Component):
    def _register(self, type: str, name: str, opts: pulumi.ResourceOptions | None) -> None:
        sdks.require(sdks.KUBERNETES)
        super()._register(type, name, opts)

    def _declare(
        self,
        fleet: FleetSpec,
        manifests: Iterable[Manifest],
        provider: Provider | None,
        **options: Any,
    ) -> None:
        provider = provider or provider_for(fleet, self._child())
        earlier: list[pulumi.Resource] = []
        for manifest in manifests:
            # These start to act as soon as they exist, and Kueue holds on to what is in use.
            is_late = manifest["kind"] in ("Deployment", "ClusterQueue", "AdmissionCheck")
            is_late |= "topologyName" in manifest.get("spec", ())
            after = [*options.get("depends_on", ()), *(earlier if is_late else ())]
            opts = self._child(**options | {"provider": provider, "depends_on": after})
            name = manifest["metadata"]["name"]
            is_flavor = manifest["kind"] == "ResourceFlavor"
            name = name.split(".", 1)[-1] if is_flavor else re.split("[:.]", name)[-1]
            fields = {to_snake(key): value for key, value in manifest.items()}
            earlier.append(_class_of(manifest)(f"{fleet.fleet}-{name}", opts=opts, **fields))
        self.register_outputs({})


def _class_of(manifest: Manifest) -> Any:
    k8s = sdks.load(sdks.KUBERNETES)
    if package := _PACKAGES.get(manifest["apiVersion"]):
        return getattr(getattr(k8s, package).v1, manifest["kind"])
    return k8s.apiextensions.CustomResource


class FleetNamespace(_Objects):
    """The fleet's namespace and that of its asks. They may exist already, and are never deleted."""

    def __init__(
        self, name: str, *, cluster: Cluster | Config, opts: pulumi.ResourceOptions | None = None
    ) -> None:
        fleet = fleet_spec(fleet=name, cluster=cluster)
        self._register("FleetNamespace", name, opts)
        # A provider of its own: any other object that was taken over would be deleted one day.
        provider = provider_for(fleet, self._child(), upsert=True)
        self._declare(fleet, namespace_objects(name), provider, retain_on_delete=True)


class FleetRoles(_Objects):
    """The provisioner's, the jobs' and the viewers' roles, and the admission policy for asks.

    The namespaces must come first. With `preemption`, the provisioner may evict pods, as
    `drainAfter` needs too. With `provisioning_requests`, it may serve those.
    """

    def __init__(
        self,
        name: str,
        *,
        cluster: Cluster | Config,
        settings: Roles | Config | None = None,
        preemption: bool = False,
        provisioning_requests: bool = False,
        teams: Mapping[str, Team | Config] | None = None,
        provider: Provider | None = None,
        opts: pulumi.ResourceOptions | None = None,
    ) -> None:
        fleet = fleet_spec(fleet=name, cluster=cluster, teams=teams)
        project, roles = fleet.cluster.project, Roles.parse(settings or {})
        manifests = admission.policy_objects(name, project, fleet.teams)
        manifests += rbac.role_objects(
            name, project, roles, rbac.Features(preemption, provisioning_requests)
        )
        self._register("FleetRoles", name, opts)
        self._declare(fleet, manifests, provider)


class KueueQuota(_Objects):
    """Kueue's flavors, admission check and ClusterQueue for a fleet."""

    def __init__(
        self,
        name: str,
        *,
        cluster: Cluster | Config,
        sets: Mapping[str, PoolSet | Config],
        reservations: Mapping[str, Reservation | Config] | None = None,
        settings: Kueue | Config | None = None,
        provisioning_requests: bool = False,
        provider: Provider | None = None,
        opts: pulumi.ResourceOptions | None = None,
    ) -> None:
        fleet = fleet_spec(
            fleet=name,
            cluster=cluster,
            sets=sets,
            reservations=reservations,
            provisioningRequests=provisioning_requests,
        )
        manifests = kueue.kueue_objects(fleet, Kueue.parse(settings or {}))
        self._register("KueueQuota", name, opts)
        self._declare(fleet, manifests, provider)


class FleetAutoscaler(_Objects):
    """`tpu-pools autoscale` as a Deployment, with its identity. The namespace must come first.

    The sets say which service accounts it has to be able to give to nodes.
    """

    def __init__(
        self,
        name: str,
        *,
        cluster: Cluster | Config,
        sets: Mapping[str, PoolSet | Config],
        settings: Autoscaler | Config,
        reservations: Mapping[str, Reservation | Config] | None = None,
        default_service_account: pulumi.Input[str] | None = None,
        provisioning_requests: bool = False,
        provider: Provider | None = None,
        opts: pulumi.ResourceOptions | None = None,
    ) -> None:
        from tpu_pools.resources.foundation.google import AutoscalerIdentity

        fleet = fleet_spec(
            fleet=name,
            cluster=cluster,
            sets=sets,
            reservations=reservations,
            defaultServiceAccount=default_service_account,
            provisioningRequests=provisioning_requests,
        )
        manifests = workload.autoscaler_objects(
            name, fleet.cluster, Autoscaler.parse(settings), rbac.Features.of(fleet)
        )
        self._register("FleetAutoscaler", name, opts)
        identity = AutoscalerIdentity(name, fleet, self._child())
        self._declare(fleet, manifests, provider, depends_on=[identity])
