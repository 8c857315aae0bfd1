"""The components. Their type tokens and their children's names are part of every stack's state."""

from collections.abc import Mapping
from datetime import timedelta
from typing import Any

import pulumi

from tpu_pools.errors import SpecError
from tpu_pools.resources import policy_check, side_channel
from tpu_pools.resources.dynamic_resources import Batch, Owner
from tpu_pools.resources.foundation.base import Component, Config, fleet_spec
from tpu_pools.resources.foundation.identities import with_node_account
from tpu_pools.resources.outputs import resolved
from tpu_pools.resources.stack_config import stack_config
from tpu_pools.spec.body import node_selector
from tpu_pools.spec.capacity import Reservation
from tpu_pools.spec.cluster import Cluster
from tpu_pools.spec.fleet import FleetSpec, Limits
from tpu_pools.spec.foundation import FoundationSpec
from tpu_pools.spec.pool_set import PoolSet
from tpu_pools.spec.sharing import Team
from tpu_pools.spec.stack import parse_stack_config


class _Declaring(Component):
    def _admit(self, name: str, spec: FleetSpec, parts: FoundationSpec) -> None:
        """Hold back the children until the policies have passed the fleet."""
        if side_channel.wants_declarations() and pulumi.runtime.is_dry_run():
            config = spec.to_wire() | {"foundation": parts.to_wire()}
            self._wait_for(f"{name}-policies", _announce(config))
        else:
            self._wait_for(f"{name}-policies", policy_check.admit(spec))


async def _announce(config: Config) -> None:
    side_channel.declare(await resolved(config))


class TpuNodePoolSet(_Declaring):
    """Pools of one shape. On its own it is a fleet of one set, and both have its name."""

    target: pulumi.Output[int]
    running: pulumi.Output[int]
    pools: pulumi.Output[list[str]]
    retained: pulumi.Output[dict[str, str]]
    """Pools that are wanted back but in use, each with its holder."""
    chips: pulumi.Output[int]
    node_selector: pulumi.Output[dict[str, str]]
    """Comes from the spec, so it is known in every preview."""

    def __init__(
        self,
        name: str,
        *,
        cluster: Cluster | Config,
        spec: PoolSet | Config,
        reservations: Mapping[str, Reservation | Config] | None = None,
        wait: bool | None = None,
        timeout: str | float | timedelta | None = None,
        limits: Limits | Config | None = None,
        opts: pulumi.ResourceOptions | None = None,
    ) -> None:
        fleet = fleet_spec(
            fleet=name,
            cluster=cluster,
            sets={name: spec},
            reservations=reservations,
            wait=wait,
            timeout=timeout,
            limits=limits,
        )
        self._register("TpuNodePoolSet", name, opts)
        self._admit(name, fleet, FoundationSpec())
        self._report(fleet, name, _batch(name, fleet, self._child()))

    @classmethod
    def _in_fleet(
        cls, parent: pulumi.Resource, prefix: str, fleet: FleetSpec, name: str, batch: Batch
    ) -> "TpuNodePoolSet":
        child = cls.__new__(cls)
        child._register("TpuNodePoolSet", f"{prefix}-{name}", pulumi.ResourceOptions(parent=parent))
        child._report(fleet, name, batch)
        return child

    def _report(self, fleet: FleetSpec, name: str, batch: Batch) -> None:
        mine = batch.sets.apply(lambda sets: sets.get(name, {}))
        self.target = mine.apply(lambda it: int(it.get("target", 0)))
        self.running = mine.apply(lambda it: int(it.get("running", 0)))
        self.pools = mine.apply(lambda it: list(it.get("pools", ())))
        self.retained = mine.apply(lambda it: dict(it.get("retained", {})))
        self.chips = mine.apply(lambda it: int(it.get("chips", 0)))
        selector = node_selector(fleet.fleet, name, fleet.sets[name].shape)
        self.node_selector = pulumi.Output.from_input(selector)
        self.register_outputs(self.summary())

    def summary(self) -> dict[str, pulumi.Output[Any]]:
        """The set's entry in the stack output `sets`."""
        return {
            "target": self.target,
            "running": self.running,
            "pools": self.pools,
            "retained": self.retained,
            "chips": self.chips,
            "nodeSelector": self.node_selector,
        }


class TpuFleet(_Declaring):
    """The sets that one stack manages on one cluster, created and deleted as one batch.

    The fleet is named after the resource unless `fleet` says otherwise. The other arguments are
    the stack config's keys.
    """

    sets: dict[str, TpuNodePoolSet]

    def __init__(
        self,
        name: str,
        *,
        cluster: Cluster | Config,
        sets: Mapping[str, PoolSet | Config],
        fleet: str | None = None,
        reservations: Mapping[str, Reservation | Config] | None = None,
        wait: bool | None = None,
        timeout: str | float | timedelta | None = None,
        limits: Limits | Config | None = None,
        prices: Config | None = None,
        teams: Mapping[str, Team | Config] | None = None,
        wait_for_capacity: bool | None = None,
        provisioning_requests: bool | None = None,
        default_service_account: pulumi.Input[str] | None = None,
        foundation: FoundationSpec | Config | None = None,
        opts: pulumi.ResourceOptions | None = None,
    ) -> None:
        spec = fleet_spec(
            fleet=fleet or name,
            cluster=cluster,
            sets=sets,
            reservations=reservations,
            wait=wait,
            timeout=timeout,
            limits=limits,
            prices=prices,
            teams=teams,
            waitForCapacity=wait_for_capacity,
            provisioningRequests=provisioning_requests,
            defaultServiceAccount=default_service_account,
        )
        self._declare(name, spec, FoundationSpec.parse(foundation or {}), opts)

    @classmethod
    def from_spec(
        cls,
        spec: FleetSpec,
        opts: pulumi.ResourceOptions | None = None,
        *,
        foundation: FoundationSpec | None = None,
    ) -> "TpuFleet":
        """The stack's one fleet, exported as `sets`.

        Its resource name is a constant. If it followed the fleet's name, a rename would be a
        create and a delete, not a refusal.
        """
        fleet = cls.__new__(cls)
        fleet._declare("fleet", spec, foundation or FoundationSpec(), opts)
        pulumi.export("sets", {name: each.summary() for name, each in fleet.sets.items()})
        return fleet

    @classmethod
    def from_config(cls, opts: pulumi.ResourceOptions | None = None) -> "TpuFleet":
        """The fleet that the stack's config declares, exported as `sets`."""
        try:
            spec, foundation = parse_stack_config(stack_config())
            return cls.from_spec(spec, opts, foundation=foundation)
        except SpecError as error:
            raise pulumi.RunError(f"in the config of stack {pulumi.get_stack()}, {error}") from None

    def _declare(
        self, name: str, spec: FleetSpec, parts: FoundationSpec, opts: pulumi.ResourceOptions | None
    ) -> None:
        self._register("TpuFleet", name, opts)
        spec, first = with_node_account(spec, parts), []
        self._admit(name, spec, parts)
        if parts.to_wire():
            # Imported late, since it would double the import time of a program that has none.
            from tpu_pools.resources.foundation.assembly import Foundation

            foundation = Foundation(spec, parts, self._child())
            spec, first = foundation.fleet, [foundation]
        batch = _batch(name, spec, self._child(depends_on=first))
        self.sets = {
            key: TpuNodePoolSet._in_fleet(self, name, spec, key, batch) for key in spec.sets
        }
        self.register_outputs({})


def _batch(name: str, spec: FleetSpec, opts: pulumi.ResourceOptions) -> Batch:
    return Batch(f"{name}-batch", spec, Owner(f"{name}-owner", spec, opts), opts)
