"""The Owners in the state of the stack that is running.

A provider is not told when a resource replaces another, or is an old one under a new name. The
state shows that the fleet was this stack's all along.
"""

from tpu_pools.resources.pulumi_cli import ask_pulumi
from tpu_pools.spec.names import OWNER_TYPE


def running_stack() -> str:
    """For the program to pass on, since a provider cannot ask."""
    import pulumi

    # A self-managed backend has no organizations, and calls the one that it lacks this.
    return f"{pulumi.get_organization()}/{pulumi.get_stack()}".removeprefix("organization/")


def has_owner(stack: str, value: str) -> bool:
    """Whether an Owner has this token, or this fleet name."""
    failure = f"`pulumi stack export` cannot say whether {stack} owns the fleet"
    state = ask_pulumi("stack", "export", stack=stack, failure=failure)
    resources = (state.get("deployment") or {}).get("resources") or ()
    owners = (it.get("outputs", {}) for it in resources if it["type"] == OWNER_TYPE)
    return any(value in (owner.get("token"), owner.get("fleet")) for owner in owners)
