"""A secrets provider for Pulumi that costs nothing.

A passphrase makes every command derive its key again, which takes up to a second of CPU. The demo,
the documented examples and the tests of secrets pay that; other stacks name `KMS`.
"""

import json
from contextlib import contextmanager

import pytest

from tests.support.google import serving

KMS = "hashivault://fleet"


@contextmanager
def vault():
    with serving(_transit, poll=0.5) as url, pytest.MonkeyPatch.context() as patch:
        patch.setenv("VAULT_SERVER_URL", url)
        patch.setenv("VAULT_SERVER_TOKEN", "test")
        yield


def _transit(path, _headers, body):
    """Vault's transit engine, which is one of the KMSs that Pulumi knows. It hides nothing."""
    asked = json.loads(body)
    if "/encrypt/" in path:
        return 200, {"data": {"ciphertext": asked["plaintext"]}}
    return 200, {"data": {"plaintext": asked["ciphertext"]}}
