"""Reading the `tpu-pools:` keys of the running stack's config."""

from pulumi.runtime import config

_PREFIX = "tpu-pools:"


def stack_config() -> dict[str, str | None]:
    """All the keys, so that a misspelt one can be reported. `pulumi.Config` cannot list them."""
    texts = config.get_config_env() | config.CONFIG.get()
    return {
        key.removeprefix(_PREFIX): text or None
        for key, text in texts.items()
        if key.startswith(_PREFIX)
    }
