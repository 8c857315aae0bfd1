"""The foundation's Kubernetes resources.

Each component's `name` is its fleet's, and its other arguments are as for `TpuFleet`. Without a
`provider` it makes its own for `cluster`, never from the ambient `KUBECONFIG`.
"""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any

import pulumi
from pydantic.alias_generators import to_snake

from tpu_pools.errors import TpuPoolsError
from tpu_pools.resources.base import Component, Config, fleet_spec
from tpu_pools.resources.foundation import admission, kueue, rbac, sdks, workload
from tpu_pools.resources.foundation.kubeconfig import kubeconfig
from tpu_pools.resources.foundation.plain import Manifest, manifest
from tpu_pools.spec.capacity import Reservation
from tpu_pools.spec.cluster import Cluster
from tpu_pools.spec.fleet import FleetSpec
from tpu_pools.spec.foundation import Autoscaler, Kueue, Roles
from tpu_pools.spec.names import asks_namespace, namespace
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
    """A provider for the fleet's cluster. Without a kubeconfig it would take the ambient one."""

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
        for body in manifests:
            kind, name = body["kind"], body["metadata"]["name"]
            # These start to act as soon as they exist, and Kueue holds on to what is in use.
            is_late = kind in ("Deployment", "ClusterQueue", "AdmissionCheck")
            is_late |= "topologyName" in body.get("spec", ())
            after = [*options.get("depends_on", ()), *(earlier if is_late else ())]
            opts = self._child(**options | {"provider": provider, "depends_on": after})
            *_, short = name.split(".", 1) if kind == "ResourceFlavor" else re.split("[:.]", name)
            fields = {to_snake(key): value for key, value in body.items()}
            earlier.append(_class_of(body)(f"{fleet.fleet}-{short}", opts=opts, **fields))
        self.register_outputs({})


def _class_of(body: Manifest) -> Any:
    k8s = sdks.load(sdks.KUBERNETES)
    if package := _PACKAGES.get(body["apiVersion"]):
        return getattr(getattr(k8s, package).v1, body["kind"])
    return k8s.apiextensions.CustomResource


class FleetNamespace(_Objects):
    """`tpu-pools-NAME` and `tpu-asks-NAME`, which may exist already and are never deleted."""

    def __init__(
        self, name: str, *, cluster: Cluster | Config, opts: pulumi.ResourceOptions | None = None
    ) -> None:
        fleet = fleet_spec(name, cluster)
        self._register("FleetNamespace", name, opts)
        # A provider of its own: any other object that was taken over would be deleted one day.
        provider = provider_for(fleet, self._child(), upsert=True)
        both = (manifest(name, "v1", "Namespace", it(name)) for it in (namespace, asks_namespace))
        self._declare(fleet, both, provider, retain_on_delete=True)


class FleetRoles(_Objects):
    """The provisioner's, the jobs' and the viewers' roles, and the admission policy for asks.

    Make it depend on `FleetNamespace`. `settings` are the keys of `foundation.roles`: whom to bind.
    `preemption` lets the provisioner evict pods, which `drainAfter` needs too, and
    `provisioning_requests` lets it serve those. The policy enforces the `teams`' members.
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
        fleet = fleet_spec(name, cluster, teams=teams)
        project, roles = fleet.cluster.project, Roles.parse(settings or {})
        manifests = admission.policy_objects(name, project, fleet.teams)
        manifests += rbac.role_objects(
            name, project, roles, rbac.Features(preemption, provisioning_requests)
        )
        self._register("FleetRoles", name, opts)
        self._declare(fleet, manifests, provider)


class KueueQuota(_Objects):
    """Kueue's flavors, admission check and ClusterQueue, with quota for what the sets can have.

    Kueue must be installed. `settings` are the keys of `foundation.kueue`.
    """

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
            name,
            cluster,
            sets=sets,
            reservations=reservations,
            provisioning_requests=provisioning_requests,
        )
        manifests = kueue.kueue_objects(fleet, Kueue.parse(settings or {}))
        self._register("KueueQuota", name, opts)
        self._declare(fleet, manifests, provider)


class FleetAutoscaler(_Objects):
    """`tpu-pools autoscale` as a Deployment, with its Google account and its Kubernetes role.

    Make it depend on `FleetNamespace`. `settings` are the keys of `foundation.autoscaler`. The sets
    decide its rights, and which service accounts it may give to nodes.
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
            name,
            cluster,
            sets=sets,
            reservations=reservations,
            default_service_account=default_service_account,
            provisioning_requests=provisioning_requests,
        )
        manifests = workload.autoscaler_objects(
            name, fleet.cluster, Autoscaler.parse(settings), rbac.Features.of(fleet)
        )
        self._register("FleetAutoscaler", name, opts)
        identity = AutoscalerIdentity(name, fleet, self._child())
        self._declare(fleet, manifests, provider, depends_on=[identity])
