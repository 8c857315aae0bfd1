"""The foundation's Google Cloud resources. Each component's `name` is its fleet's."""

from collections.abc import Mapping
from typing import Any

import pulumi

from tpu_pools.resources.base import Component, Config, fleet_spec
from tpu_pools.resources.foundation import identities, sdks, workload
from tpu_pools.resources.foundation.plain import derive
from tpu_pools.spec import names
from tpu_pools.spec.capacity import Reservation
from tpu_pools.spec.cluster import Cluster, region_of
from tpu_pools.spec.deferred import is_deferred
from tpu_pools.spec.fleet import FleetSpec
from tpu_pools.spec.foundation import NewCluster
from tpu_pools.spec.pool_set import PoolSet


class NodeServiceAccount(Component):
    """An account that lets nodes log, report metrics and pull `image`, and nothing else.

    Pass `email` to `TpuFleet` as `default_service_account`; only new pools get it. The account is
    never deleted, since existing and abandoned pools may still run as it.
    """

    email: str
    """The address, known before the account exists. An Output only if the project is one."""

    def __init__(
        self,
        name: str,
        *,
        cluster: Cluster | Config,
        image: str | None = None,
        opts: pulumi.ResourceOptions | None = None,
    ) -> None:
        project = fleet_spec(name, cluster).cluster.project
        gcp = sdks.load(sdks.GOOGLE)
        self._register("NodeServiceAccount", name, opts)
        account = gcp.serviceaccount.Account(
            f"{name}-nodes",
            project=project,
            account_id=identities.account_id("nodes", name),
            display_name=f"Nodes of TPU fleet {name}",
            create_ignore_already_exists=True,
            opts=self._child(retain_on_delete=True),
        )
        gcp.projects.IAMMember(
            f"{name}-nodes",
            project=project,
            role=identities.NODE_ROLE,
            member=account.member,
            opts=self._child(retain_on_delete=True),
        )
        if repository := image and identities.repository_of(image):
            gcp.artifactregistry.RepositoryIamMember(
                f"{name}-nodes",
                **repository,
                role=identities.PULL_ROLE,
                member=account.member,
                # The same grant may have been made by hand, for jobs' images.
                opts=self._child(retain_on_delete=True),
            )
        self.email = identities.account_email("nodes", name, project)
        self.register_outputs({"email": self.email})


class WorkloadPolicies(Component):
    """A Compute workload policy for each topology of the multi-host tpu7x sets that name none."""

    def __init__(
        self,
        name: str,
        *,
        cluster: Cluster | Config,
        sets: Mapping[str, PoolSet | Config],
        reservations: Mapping[str, Reservation | Config] | None = None,
        opts: pulumi.ResourceOptions | None = None,
    ) -> None:
        fleet = fleet_spec(name, cluster, sets=sets, reservations=reservations)
        gcp = sdks.load(sdks.GOOGLE)
        self._register("WorkloadPolicies", name, opts)
        topologies = {
            each.shape.topology
            for each in fleet.sets.values()
            if each.shape.needs_workload_policy and each.workload_policy is None
        }
        for topology in sorted(topologies):
            gcp.compute.ResourcePolicy(
                f"{name}-{topology}",
                project=fleet.cluster.project,
                region=derive(region_of, fleet.cluster.location),
                name=names.default_workload_policy(name, topology),
                workload_policy={"type": "HIGH_THROUGHPUT", "accelerator_topology": topology},
                opts=self._child(),
            )
        self.register_outputs({})


class GkeCluster(Component):
    """A Standard cluster with Workload Identity, a DNS endpoint, multi-networking and GCS FUSE.

    Its system pool runs as `service_account`. `settings` are the keys of `foundation.cluster`. The
    cluster is protected, so destroy its stack with `--exclude-protected`.
    """

    cluster: Cluster
    """The `cluster` for `TpuFleet`. Its name is unknown until it exists, so no preview calls it."""

    def __init__(
        self,
        name: str,
        *,
        cluster: Cluster | Config,
        service_account: pulumi.Input[str],
        settings: NewCluster | Config | None = None,
        opts: pulumi.ResourceOptions | None = None,
    ) -> None:
        where = fleet_spec(name, cluster).cluster
        settings = NewCluster.parse(settings or {})
        gcp = sdks.load(sdks.GOOGLE)
        self._register("GkeCluster", name, opts)
        nodes: Any = {
            "machine_type": settings.system_machine_type,
            "service_account": service_account,
            "oauth_scopes": ["https://www.googleapis.com/auth/cloud-platform"],
            "shielded_instance_config": {"enable_secure_boot": True},
            "workload_metadata_config": {"mode": "GKE_METADATA"},
        }
        gke = gcp.container.Cluster(
            f"{name}-cluster",
            project=where.project,
            location=where.location,
            name=where.name,
            network=settings.network,
            subnetwork=settings.subnetwork,
            networking_mode="VPC_NATIVE",
            # Slices with more than one network interface need both of these.
            datapath_provider="ADVANCED_DATAPATH",
            enable_multi_networking=True,
            release_channel={"channel": settings.release_channel.upper()},
            workload_identity_config={"workload_pool": identities.workload_pool(where.project)},
            control_plane_endpoints_config={
                "dns_endpoint_config": {"allow_external_traffic": True}
            },
            addons_config={"gcs_fuse_csi_driver_config": {"enabled": True}},
            deletion_protection=True,
            # A cluster is born with a pool whose settings cannot change without a new cluster.
            initial_node_count=1,
            node_config=nodes,
            remove_default_node_pool=True,
            opts=self._child(protect=True, ignore_changes=["nodeConfig"]),
        )
        gcp.container.NodePool(
            f"{name}-system",
            project=where.project,
            location=where.location,
            cluster=gke.name,
            name="system",
            initial_node_count=1,
            autoscaling={"total_min_node_count": 2, "total_max_node_count": 12},
            node_config=nodes,
            opts=self._child(protect=True),
        )
        self.cluster = where.model_copy(update={"name": gke.id.apply(lambda _: where.name)})
        self.register_outputs({})


class AutoscalerIdentity(Component):
    """The autoscaler's Google account, which its pods take on through Workload Identity."""

    def __init__(
        self, name: str, fleet: FleetSpec, opts: pulumi.ResourceOptions | None = None
    ) -> None:
        gcp = sdks.load(sdks.GOOGLE)
        self._register("AutoscalerIdentity", name, opts)
        project, account_id = fleet.cluster.project, identities.account_id("scaler", name)
        account = gcp.serviceaccount.Account(
            f"{name}-autoscaler",
            project=project,
            account_id=account_id,
            display_name=f"Autoscaler of TPU fleet {name}",
            opts=self._child(),
        )
        role = gcp.projects.IAMCustomRole(
            f"{name}-autoscaler",
            project=project,
            role_id=account_id.replace("-", "_"),
            title=f"Autoscaler of TPU fleet {name}",
            permissions=identities.autoscaler_permissions(fleet),
            opts=self._child(),
        )
        gcp.projects.IAMMember(
            f"{name}-autoscaler",
            project=project,
            role=role.name,
            member=account.member,
            opts=self._child(),
        )
        gcp.serviceaccount.IAMMember(
            f"{name}-autoscaler-pods",
            service_account_id=account.name,
            role="roles/iam.workloadIdentityUser",
            member=identities.workload_identity(project, names.namespace(name), workload.NAME),
            opts=self._child(),
        )
        for key, email in _node_accounts(fleet).items():
            gcp.serviceaccount.IAMMember(
                f"{name}-autoscaler-as-{key}",
                service_account_id=derive(self._account_path, email, project),
                role="roles/iam.serviceAccountUser",
                member=account.member,
                opts=self._child(),
            )
        self.register_outputs({})

    def _account_path(self, email: str, project: str) -> Any:
        if email != "default":
            return f"projects/-/serviceAccounts/{email}"
        gcp, opts = sdks.load(sdks.GOOGLE), pulumi.InvokeOptions(parent=self)
        return gcp.compute.get_default_service_account_output(project=project, opts=opts).name


def _node_accounts(fleet: FleetSpec) -> dict[str, str]:
    """The nodes' accounts, each once, since removing one of two equal grants would revoke both."""
    accounts: dict[str, str] = {}
    for set in sorted(fleet.sets):
        email = identities.node_account(fleet, set)
        if not any(email is seen for seen in accounts.values()):
            accounts[f"set-{set}" if is_deferred(email) else email] = email
    return accounts
