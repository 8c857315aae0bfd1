"""The stack's `gcp:` keys that say whom to sign in as. They are read where needed, never stored."""

from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING

from tpu_pools.gke.sign_in import CONFIG_KEYS
from tpu_pools.resources.pulumi_cli import ask_pulumi, running_stack

if TYPE_CHECKING:
    from tpu_pools.resources.stack_file import StackFile


def sign_in_keys(get: Callable[[str], str | None]) -> dict[str, str]:
    return {key: value for key in CONFIG_KEYS if (value := get(key))}


def of_program() -> dict[str, str]:
    import pulumi

    return sign_in_keys(lambda key: pulumi.Config("gcp").get(key.removeprefix("gcp:")))


def stack_with_keys() -> str | None:
    """The running stack's name if it has such keys, so that another process can read them."""
    return running_stack() if of_program() else None


def of_file(file: "StackFile", stack: str) -> dict[str, str]:
    """The keys in a stack's file. Pulumi is run only if one of them is a secret."""
    plain = file.plain_sign_in()
    return from_pulumi(stack, file.root) if plain is None else plain


def from_pulumi(stack: str, project: Path = Path()) -> dict[str, str]:
    failure = f"`pulumi config` cannot read the gcp: keys of {stack}"
    config = ask_pulumi(
        "config", "--json", "--show-secrets", stack=stack, failure=failure, project=project
    )
    return sign_in_keys(lambda key: config.get(key, {}).get("value"))


from_engine: dict[str, str] = {}
"""The keys that the engine has given this provider process: none before Pulumi 3.139."""


@cache
def for_update(stack: str | None) -> dict[str, str]:
    """A provider's keys for a resource that the program has just declared."""
    return from_engine or (from_pulumi(stack) if stack else {})


@cache
def for_stored(stack: str | None, had_keys: bool) -> dict[str, str]:
    """A provider's current keys for a delete or refresh, where the engine's are the last `up`'s."""
    from tpu_pools.resources.stack_file import StackFile, project_above

    if stack and had_keys:
        return from_pulumi(stack)
    # `pulumi config` would want the passphrase, also of a stack that has none of these keys.
    project = project_above(Path())
    return of_file(StackFile.read(project, stack), stack) if stack and project else {}
