"""Reading the `tpu-pools:` keys of the running stack's config."""

from pulumi.runtime import config

from tpu_pools.resources.stack_file import refuse_secrets
from tpu_pools.spec.names import CONFIG_PREFIX


def stack_config() -> dict[str, str | None]:
    """Every key, so that a misspelt one can be reported. `pulumi.Config` cannot list them."""
    texts = config.get_config_env() | config.CONFIG.get()
    ours = {
        key.removeprefix(CONFIG_PREFIX): text
        for key, text in texts.items()
        if key.startswith(CONFIG_PREFIX)
    }
    refuse_secrets(key for key in ours if config.is_config_secret(CONFIG_PREFIX + key))
    return {key: text or None for key, text in ours.items()}
