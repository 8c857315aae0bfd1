"""The components. Their type tokens and their children's names are part of every stack's state."""

from collections.abc import Mapping
from datetime import timedelta
from typing import Any

import pulumi

from tpu_pools.errors import SpecError
from tpu_pools.resources import policy_check, side_channel
from tpu_pools.resources.base import Component, Config, fleet_spec
from tpu_pools.resources.dynamic_resources import Batch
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


class _PolicyChecked(Component):
    def _admit(self, name: str, spec: FleetSpec, parts: FoundationSpec) -> None:
        """Hold back the children until the policies have passed the fleet."""
        if side_channel.wants_declarations() and pulumi.runtime.is_dry_run():
            config = spec.to_wire() | {"foundation": parts.to_wire()}
            self._wait_for(f"{name}-policies", _report_declaration(config))
        else:
            self._wait_for(f"{name}-policies", policy_check.admit(spec))


async def _report_declaration(config: Config) -> None:
    side_channel.declare(await resolved(config))


class TpuNodePoolSet(_PolicyChecked):
    """Pools of one shape. On its own it is a fleet of one set, and both are called `name`.

    `spec` is the set, and the other arguments are as for `TpuFleet`. The outputs are as of the last
    `up` or `refresh`.
    """

    target: pulumi.Output[int]
    """How many pools the set should have."""
    running: pulumi.Output[int]
    pools: pulumi.Output[list[str]]
    """The names of its GKE node pools."""
    retained: pulumi.Output[dict[str, str]]
    """Pools that are marked for deletion but in use, each with its holder."""
    chips: pulumi.Output[int]
    """The running pools' chips."""
    node_selector: pulumi.Output[dict[str, str]]
    """A pod's `nodeSelector` for this set. It comes from the spec, so every preview knows it."""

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
            name,
            cluster,
            sets={name: spec},
            reservations=reservations,
            wait=wait,
            timeout=timeout,
            limits=limits,
        )
        self._register("TpuNodePoolSet", name, opts)
        self._admit(name, fleet, FoundationSpec())
        self._set_outputs(fleet, name, Batch(name, fleet, self._child()))

    @classmethod
    def _in_fleet(
        cls, parent: pulumi.Resource, prefix: str, fleet: FleetSpec, name: str, batch: Batch
    ) -> "TpuNodePoolSet":
        child = cls.__new__(cls)
        child._register("TpuNodePoolSet", f"{prefix}-{name}", pulumi.ResourceOptions(parent=parent))
        child._set_outputs(fleet, name, batch)
        return child

    def _set_outputs(self, fleet: FleetSpec, name: str, batch: Batch) -> None:
        stored = batch.sets.apply(lambda sets: sets.get(name, {}))
        self.target = stored.apply(lambda it: int(it.get("target", 0)))
        self.running = stored.apply(lambda it: int(it.get("running", 0)))
        self.pools = stored.apply(lambda it: list(it.get("pools", ())))
        self.retained = stored.apply(lambda it: dict(it.get("retained", {})))
        self.chips = stored.apply(lambda it: int(it.get("chips", 0)))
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


class TpuFleet(_PolicyChecked):
    """The sets that one stack manages on one cluster, created and deleted as one batch.

    The fleet is called `fleet`, or else `name`. The other arguments are the stack config's keys in
    snake case; each takes its class, such as `PoolSet`, or the config's own mapping. `cluster` may
    also be "PROJECT/LOCATION/NAME", and its fields may be Outputs. Bad input raises `SpecError`.
    Nothing is created until the stack's policy has passed the fleet.
    """

    sets: dict[str, TpuNodePoolSet]
    """Each set's outputs, by its name."""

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
            fleet or name,
            cluster,
            sets=sets,
            reservations=reservations,
            wait=wait,
            timeout=timeout,
            limits=limits,
            prices=prices,
            teams=teams,
            wait_for_capacity=wait_for_capacity,
            provisioning_requests=provisioning_requests,
            default_service_account=default_service_account,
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
        """Declare the stack's one fleet, and export the stack output `sets`.

        The resource's name is a constant, so that renaming the fleet is refused, rather than
        creating one fleet and deleting another.
        """
        fleet = cls.__new__(cls)
        fleet._declare("fleet", spec, foundation or FoundationSpec(), opts)
        pulumi.export("sets", {name: each.summary() for name, each in fleet.sets.items()})
        return fleet

    @classmethod
    def from_config(cls, opts: pulumi.ResourceOptions | None = None) -> "TpuFleet":
        """Declare the fleet in the stack's config, and export the stack output `sets`."""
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
            # Imported late, since it loads the planner, which most programs never need.
            from tpu_pools.resources.foundation.assembly import Foundation

            foundation = Foundation(spec, parts, self._child())
            spec, first = foundation.fleet, [foundation]
        batch = Batch(name, spec, self._child(depends_on=first))
        self.sets = {
            key: TpuNodePoolSet._in_fleet(self, name, spec, key, batch) for key in spec.sets
        }
        self.register_outputs({})
