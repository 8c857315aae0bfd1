"""A stack's secrets: which provider encrypts them, and reading them back from its state."""

import json
from collections.abc import Mapping
from typing import Any

from tpu_pools.errors import SpecError
from tpu_pools.spec.values import show

_KMS = ("gcpkms://", "awskms://", "azurekeyvault://", "hashivault://")
# Pulumi's mark for a secret, in every state.
_SIGNATURE = "4dabf18193072939515e22adb298388d", "1b47061264138c4ac30d75fd1eb44270"


def check_provider(provider: object) -> None:
    if provider in (None, "default", "passphrase"):
        return
    if not (isinstance(provider, str) and provider.startswith(_KMS)):
        fix = f"give default, passphrase, or a URL that starts with {', '.join(_KMS)}"
        raise SpecError.at("secrets_provider", f"{show(provider)} is not one of Pulumi's; {fix}")


def provider_settings(deployment: Mapping[str, Any], wanted: str | None) -> dict[str, str]:
    """The keys of a stack's file that keep the provider in its state, or else set `wanted`.

    Without them, Pulumi would encrypt the state anew with the backend's default.
    """
    state = (deployment.get("secrets_providers") or {}).get("state") or {}
    if "encryptedkey" in state and wanted in (None, state["url"]):
        return {"secretsprovider": state["url"], "encryptedkey": state["encryptedkey"]}
    if "salt" in state and wanted in (None, "passphrase"):
        return {"encryptionsalt": state["salt"]}
    return {"secretsprovider": wanted} if wanted else {}


def revealed(value: Any) -> Any:
    """Properties from a state that was exported with its secrets shown, without their wrapping."""
    if isinstance(value, list):
        return [revealed(item) for item in value]
    if not isinstance(value, dict):
        return value
    if _SIGNATURE in value.items():
        return revealed(json.loads(value["plaintext"]))
    return {key: revealed(item) for key, item in value.items()}
