"""Access tokens that, like Google's, are good for both GKE and the cluster's API server."""

import secrets
from collections.abc import Iterable
from typing import NamedTuple

from tpu_sandbox.gke.gate import Role
from tpu_sandbox.types import Json

ADMINS = "sandbox:admins"
"""The group that is bound to cluster-admin."""


class Identity(NamedTuple):
    user: str
    groups: tuple[str, ...]
    role: Role


class Tokens:
    def __init__(self) -> None:
        self.default = _draw()
        self.reset()

    def reset(self) -> None:
        self._valid = {self.default: Identity("admin@example.com", (ADMINS,), "admin")}

    def issue(self, user: str, groups: Iterable[str], role: Role) -> str:
        token = _draw()
        self._valid[token] = Identity(user, tuple(groups), role)
        return token

    def expire(self, token: str) -> None:
        self._valid.pop(token, None)

    def role(self, token: str) -> Role | None:
        identity = self._valid.get(token)
        return identity.role if identity else None

    def review(self, request: Json) -> Json:
        """Answer the API server's TokenReview."""
        status: Json = {"authenticated": False}
        if identity := self._valid.get(request.get("spec", {}).get("token")):
            user = {"username": identity.user, "groups": identity.groups}
            status = {"authenticated": True, "user": user}
        return {"apiVersion": "authentication.k8s.io/v1", "kind": "TokenReview", "status": status}


def _draw() -> str:
    return f"sandbox-{secrets.token_hex(12)}"
