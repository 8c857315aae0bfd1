"""Reading the `tpu-pools:` keys of the running stack's config."""

import json
from typing import Any

from pulumi.runtime import config

_PREFIX = "tpu-pools:"


def stack_config() -> dict[str, Any]:
    """All the keys, so that a misspelt one can be reported. `pulumi.Config` cannot list them."""
    texts = config.get_config_env() | config.CONFIG.get()
    return {
        key.removeprefix(_PREFIX): _value(text)
        for key, text in texts.items()
        if key.startswith(_PREFIX)
    }


def _value(text: str) -> Any:
    """The engine passes mappings and lists as JSON, and scalars as they were written."""
    if text.startswith(("{", "[")):
        try:
            return json.loads(text)
        except ValueError:
            return text
    return text or None
