"""What the components have in common."""

from collections.abc import Awaitable, Mapping
from typing import Any

import pulumi
from pydantic.alias_generators import to_camel

from tpu_pools.resources.refusal import gate
from tpu_pools.spec.fleet import FleetSpec

Config = Mapping[str, Any]


class Component(pulumi.ComponentResource):
    """A component whose children inherit its `depends_on`."""

    def _register(self, type: str, name: str, opts: pulumi.ResourceOptions | None) -> None:
        pulumi.ComponentResource.__init__(self, f"tpu-pools:index:{type}", name, None, opts)
        self._depends_on = opts.depends_on if opts else None

    def _wait_for(self, name: str, check: Awaitable[None]) -> None:
        """Hold back the children that follow until the check has passed."""
        self._depends_on = self._child(depends_on=gate(name, check, self)).depends_on

    def _child(self, **options: Any) -> pulumi.ResourceOptions:
        """A child's options. Only its own `depends_on`, not its parent's, orders its delete."""
        inherited = pulumi.ResourceOptions(parent=self, depends_on=self._depends_on)
        return pulumi.ResourceOptions.merge(inherited, pulumi.ResourceOptions(**options))


def fleet_spec(fleet: str, cluster: object, **settings: object) -> FleetSpec:
    """The spec for a component's arguments, with the defaults for those that are None."""
    given = {"fleet": fleet, "cluster": cluster, **settings}
    return FleetSpec.parse({to_camel(k): value for k, value in given.items() if value is not None})
