"""What every request passes through: rights, rate limits, a bad network, and the log."""

import random
from collections import deque
from collections.abc import Callable
from typing import Literal
from urllib.parse import unquote

from tpu_sandbox.gke.replies import DROPPED, Refusal, Reply, Request, rate_limited, unavailable
from tpu_sandbox.gke.settings import Settings
from tpu_sandbox.types import Json

Role = Literal["admin", "viewer", "pools-only"]
""""pools-only" may do anything but reach an instance group."""


class Gate:
    def __init__(self, settings: Settings, seed: int) -> None:
        self._settings = settings
        self._random = random.Random(seed)
        self._recent_writes: deque[float] = deque()
        self.throttled = 0.0
        """The share of requests that are refused before the work."""
        self.lost = 0.0
        """The share of writes whose reply is lost after it."""
        self.log: list[Request] = []

    def serve(self, request: Request, role: Role | None, work: Callable[[], Json]) -> Reply:
        try:
            self._let_in(request, role)
            reply = Reply(200, work())
        except Refusal as refusal:
            reply = refusal.reply
        else:
            if request.is_write and self._chance(self.lost):
                reply = unavailable().reply if self._chance(0.5) else DROPPED
        self.log.append(request._replace(status=reply.status))
        return reply

    def _let_in(self, request: Request, role: Role | None) -> None:
        write = request.is_write
        if role is None:
            raise Refusal("UNAUTHENTICATED", "Request had invalid authentication credentials.")
        compute = request.path.startswith("/compute/")
        on_group = "/instanceGroupManagers" in request.path
        if (write and role == "viewer") or (on_group and role == "pools-only"):
            needed = "compute.resourcePolicies.create" if compute else "container.clusters.update"
            if on_group:
                needed = f"compute.instanceGroupManagers.{'update' if write else 'list'}"
            message = f'Required "{needed}" permission(s) for "{self._settings.cluster.path}".'
            raise Refusal("PERMISSION_DENIED", message)
        if self._chance(self.throttled):
            raise rate_limited("Write" if write else "Read") if self._chance(0.5) else unavailable()
        if write and not compute:
            while self._recent_writes and self._recent_writes[0] <= request.time - 60:
                self._recent_writes.popleft()
            if len(self._recent_writes) >= self._settings.writes_per_minute:
                raise rate_limited("Write")
            self._recent_writes.append(request.time)

    def _chance(self, fraction: float) -> bool:
        return fraction > 0 and self._random.random() < fraction


def describe_request(time: float, method: str, target: str, body: Json | None) -> Request:
    path = unquote(target.partition("?")[0])
    pool = path.partition("/nodePools/")[2].partition(":")[0] or None
    if pool is None and body and isinstance(created := body.get("nodePool"), dict):
        pool = created.get("name")
    return Request(time, method, path, 0, body, pool)
