"""The two resources that stand for a fleet, whatever its size. Neither asks to be replaced."""

from typing import Any

import pulumi
from pulumi import dynamic

from tpu_pools.resources import google_config
from tpu_pools.resources.outputs import secret_paths
from tpu_pools.resources.props import SECRETS, SIGN_IN, STACK
from tpu_pools.resources.providers import BatchProvider, OwnerProvider
from tpu_pools.resources.pulumi_cli import running_stack
from tpu_pools.spec.deferred import has_unknowns
from tpu_pools.spec.fleet import FleetSpec
from tpu_pools.spec.names import PULUMI_MODULE


class Owner(dynamic.Resource, module=PULUMI_MODULE, name="Owner"):
    token: pulumi.Output[str]

    def __init__(self, name: str, spec: FleetSpec, opts: pulumi.ResourceOptions) -> None:
        props = {key: value for key, value in spec.to_wire().items() if key in OwnerProvider.inputs}
        super().__init__(OwnerProvider(), name, props | _stack_props() | {"token": None}, opts)


class Batch(dynamic.Resource, module=PULUMI_MODULE, name="Batch"):
    sets: pulumi.Output[dict[str, Any]]

    def __init__(self, prefix: str, spec: FleetSpec, opts: pulumi.ResourceOptions) -> None:
        """Declare `<prefix>-owner`, and then `<prefix>-batch`, which depends on its token."""
        owner = Owner(f"{prefix}-owner", spec, opts)
        props: dict[str, Any] = {"fleet": spec.to_wire(), "token": owner.token, "sets": None}
        if has_unknowns(props["fleet"]):
            props[SECRETS] = secret_paths(props["fleet"])
        super().__init__(BatchProvider(), f"{prefix}-batch", props | _stack_props(), opts)


def _stack_props() -> dict[str, str]:
    """The stack's name, stored because a `destroy` needs its `gcp:` keys but runs no program."""
    stack = google_config.stack_with_keys()
    return {STACK: running_stack()} | ({SIGN_IN: stack} if stack else {})
