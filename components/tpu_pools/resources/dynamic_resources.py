"""The two resources that stand for a fleet, whatever its size. Neither asks to be replaced."""

from typing import Any

import pulumi
from pulumi import dynamic

from tpu_pools.resources import google_config
from tpu_pools.resources.outputs import secret_paths
from tpu_pools.resources.own_state import running_stack
from tpu_pools.resources.props import SECRETS, SIGN_IN, STACK
from tpu_pools.resources.providers import BatchProvider, OwnerProvider
from tpu_pools.spec.deferred import has_unknowns
from tpu_pools.spec.fleet import FleetSpec
from tpu_pools.spec.names import PULUMI_MODULE


class Owner(dynamic.Resource, module=PULUMI_MODULE, name="Owner"):
    token: pulumi.Output[str]

    def __init__(self, name: str, spec: FleetSpec, opts: pulumi.ResourceOptions) -> None:
        props = {key: value for key, value in spec.to_wire().items() if key in OwnerProvider.inputs}
        super().__init__(OwnerProvider(), name, props | _context() | {"token": None}, opts)


class Batch(dynamic.Resource, module=PULUMI_MODULE, name="Batch"):
    sets: pulumi.Output[dict[str, Any]]

    def __init__(
        self, name: str, spec: FleetSpec, owner: Owner, opts: pulumi.ResourceOptions
    ) -> None:
        props: dict[str, Any] = {"fleet": spec.to_wire(), "token": owner.token, "sets": None}
        if has_unknowns(props["fleet"]):
            props[SECRETS] = secret_paths(props["fleet"])
        super().__init__(BatchProvider(), name, props | _context(), opts)


def _context() -> dict[str, str]:
    """No `destroy` runs the program, so the state says where its `gcp:` keys are."""
    stack = google_config.stack_to_ask()
    return {STACK: running_stack()} | ({SIGN_IN: stack} if stack else {})
