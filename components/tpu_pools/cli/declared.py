"""The fleet that `--stack` stands for, whether its config declares it or its program does."""

from typing import Any

from tpu_pools.errors import SpecError, StackError
from tpu_pools.resources.stack_file import StackFile
from tpu_pools.spec.deferred import has_unknowns
from tpu_pools.spec.values import show


def config_of(file: StackFile, stack: str, fleet: str | None, *keys: str) -> dict[str, Any]:
    """The fleet's config, or only `keys` of it. Those may be `fleet` and `cluster`."""
    if file.config.keys() & {"fleet", "sets"}:
        found = [file.readable(*keys)]
    else:
        from tpu_pools.automation.checked_out import CheckedOutStack

        try:
            found = CheckedOutStack(stack, file.root).declared(only_addresses=bool(keys))
        except StackError as error:
            why = f"has no `tpu-pools:` keys for a fleet, and Pulumi can tell of none: {error}"
            raise SpecError.at(str(file.path), why) from None
    names = [str(it.get("fleet")) for it in found]
    if not found:
        fix = "write `tpu-pools:fleet: NAME` in its config, or use TpuFleet in its program"
        raise SpecError.at("--stack", f"{stack} declares no fleet; {fix}")
    if fleet is None and len(found) > 1:
        raise SpecError.at("--stack", f"{stack} has {', '.join(names)}; choose one with --fleet")
    if fleet is not None and fleet not in names:
        raise SpecError.at("--fleet", f"{stack} has no {show(fleet)}; it has {', '.join(names)}")
    config = found[names.index(fleet) if fleet else 0]
    config = {key: value for key, value in config.items() if not keys or key in keys}
    if has_unknowns(config):
        raise SpecError.at(
            "--stack", f"{stack} has Outputs that are unknown; run `pulumi up` first"
        )
    return config
