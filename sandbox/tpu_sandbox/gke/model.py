"""The emulator's core: requests in, replies out, with no I/O, threads or clock of its own."""

import random
from collections import deque
from collections.abc import Callable
from typing import Literal
from urllib.parse import parse_qsl, unquote

from tpu_sandbox.errors import SandboxError
from tpu_sandbox.gke.replies import DROPPED, Refusal, Reply, Request, rate_limited, unavailable
from tpu_sandbox.gke.settings import ClusterSettings, Timings
from tpu_sandbox.gke.switches import Switches
from tpu_sandbox.types import Json

Role = Literal["admin", "viewer"]


class GkeModel(Switches):
    """One GKE cluster, and the Compute resources around it.

    Nothing happens between calls: each call first catches up with `clock`. The same seed, clock
    readings and calls give the same replies. `epoch` is the Unix time at which `clock` read zero.
    """

    def __init__(
        self,
        clock: Callable[[], float],
        timings: Timings | None = None,
        seed: int = 0,
        cluster: ClusterSettings | None = None,
        epoch: float = 1_800_000_000.0,
    ) -> None:
        self._seed = seed
        super().__init__(clock, timings or Timings(), cluster or ClusterSettings(), epoch)

    def _reset(self) -> None:
        super()._reset()
        self.writes_per_minute = 600
        self._random = random.Random(self._seed)
        self._throttled = 0.0
        self._lost = 0.0
        self._recent_writes: deque[float] = deque()
        self._log: list[Request] = []

    def handle(
        self, method: str, path: str, body: Json | None = None, role: Role | None = "admin"
    ) -> Reply:
        """Answer a request; `path` may have a query. Status 0 stands for a dropped connection."""
        self._timeline.advance()
        request = describe_request(self._timeline.now, method, path, body)
        query = dict(parse_qsl(path.partition("?")[2])) if "?" in path else {}
        try:
            self._let_in(request, role)
            reply = Reply(200, self._route(method, request.path, query, body))
        except Refusal as refusal:
            reply = refusal.reply
        else:
            if method != "GET" and self._chance(self._lost):
                reply = unavailable().reply if self._chance(0.5) else DROPPED
        self._log.append(request._replace(status=reply.status))
        return reply

    def throttle(self, fraction: float) -> None:
        """Answer this fraction of requests with 429 or 503, without doing the work."""
        self._throttled = _fraction(fraction)

    def lose_replies(self, fraction: float) -> None:
        """Do this fraction of writes, and then answer 503 or drop the connection."""
        self._lost = _fraction(fraction)

    @property
    def requests(self) -> list[Request]:
        return list(self._log)

    def writes(self) -> list[Request]:
        """The logged requests that are not reads, refused ones included."""
        return [request for request in self.requests if request.method != "GET"]

    def clear_log(self) -> None:
        """Forget the requests so far, and the peak of operations."""
        self._log = []
        self.peak_operations = len(self._operations.running)

    def _let_in(self, request: Request, role: Role | None) -> None:
        write = request.method != "GET"
        if role is None:
            raise Refusal("UNAUTHENTICATED", "Request had invalid authentication credentials.")
        compute = request.path.startswith("/compute/")
        if write and role != "admin":
            needed = "compute.resourcePolicies.create" if compute else "container.clusters.update"
            message = f'Required "{needed}" permission(s) for "{self.cluster.path}".'
            raise Refusal("PERMISSION_DENIED", message)
        if self._chance(self._throttled):
            raise rate_limited("Write" if write else "Read") if self._chance(0.5) else unavailable()
        if write and not compute:
            while self._recent_writes and self._recent_writes[0] <= request.time - 60:
                self._recent_writes.popleft()
            if len(self._recent_writes) >= self.writes_per_minute:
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


def _fraction(value: float) -> float:
    if not 0 <= value <= 1:
        raise SandboxError(f"The fraction is {value!r}; give a number from 0 to 1.")
    return value
