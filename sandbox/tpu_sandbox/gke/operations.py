"""Long-running operations, and the timeline on which they end."""

import heapq
import itertools
from collections.abc import Callable
from datetime import UTC, datetime

from tpu_sandbox.gke.failures import Failure
from tpu_sandbox.gke.settings import ClusterSettings
from tpu_sandbox.types import Json


class Timeline:
    """Runs each action at its own moment, however late the clock is read."""

    def __init__(self, clock: Callable[[], float]) -> None:
        self._clock = clock
        self._events: list[tuple[float, int, Callable[[], None]]] = []
        self._order = itertools.count()
        self.now = clock()
        self.paused = False

    def after(self, seconds: float, action: Callable[[], None]) -> None:
        heapq.heappush(self._events, (self.now + seconds, next(self._order), action))

    def next_due(self) -> float | None:
        return self._events[0][0] if self._events and not self.paused else None

    def advance(self) -> None:
        now = self._clock()
        while (due := self.next_due()) is not None and due <= now:
            self.now = max(self.now, due)
            heapq.heappop(self._events)[2]()
        self.now = now


class Operations:
    """Every operation so far. Like a pool's, an operation's JSON is replaced, never changed."""

    def __init__(self, timeline: Timeline, epoch: float) -> None:
        self._timeline = timeline
        self._epoch = epoch
        self.all: dict[str, Json] = {}
        self.running: set[str] = set()

    def start(
        self, kind: str, cluster: ClusterSettings, pool: str | None, node: str | None = None
    ) -> Json:
        moment = int((self._epoch + self._timeline.now) * 1000)
        name = f"operation-{moment}-{len(self.all):08x}-0000-4000-8000-000000000000"
        target = f"clusters/{cluster.name}" + (f"/nodePools/{pool}" if pool else "")
        target += f"/node/{node}" if node else ""
        self.running.add(name)
        self.all[name] = {
            "name": name,
            "operationType": kind,
            "status": "RUNNING",
            "zone": cluster.location,
            "selfLink": cluster.link(f"operations/{name}"),
            "targetLink": cluster.link(target),
            "startTime": self.timestamp(),
        }
        return self.all[name]

    def finish(self, name: str, failure: Failure | None = None) -> None:
        if name not in self.running:
            return
        self.running.remove(name)
        outcome: Json = {"status": "DONE", "endTime": self.timestamp()}
        if failure:
            outcome |= {
                "error": failure.error(),
                "statusMessage": failure.message,
                "detail": failure.message,
                "clusterConditions": failure.conditions(),
            }
        self.all[name] = self.all[name] | outcome

    def timestamp(self, later: float = 0) -> str:
        moment = datetime.fromtimestamp(self._epoch + self._timeline.now + later, UTC)
        return moment.isoformat(timespec="microseconds").replace("+00:00", "Z")
