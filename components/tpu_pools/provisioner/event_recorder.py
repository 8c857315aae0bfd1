"""Mirroring history, and the reasons why pods wait, as Kubernetes Events."""

import asyncio
import logging
from collections import deque
from collections.abc import Iterable
from contextlib import suppress

from tpu_pools.errors import CloudError
from tpu_pools.kube.events import KubeEvent, post
from tpu_pools.kube.formats import POOL_PREFIX
from tpu_pools.kube.store import FleetStore
from tpu_pools.model.plan import Plan
from tpu_pools.model.snapshot import Snapshot
from tpu_pools.model.stored.journal import WARNING_KINDS
from tpu_pools.model.stored.ledger import HistoryEvent
from tpu_pools.model.stored.record import Record
from tpu_pools.report.history import event_line
from tpu_pools.report.why import Explainer

log = logging.getLogger("tpu_pools")
_MOST_AT_ONCE, _LONGEST_TRY = 50, 2.0
_EVENT_LIFETIME = 3600


class EventRecorder:
    """Posts Events at best effort: in a burst the oldest are dropped, and none is tried twice."""

    def __init__(self, store: FleetStore) -> None:
        self._store = store
        self._waiting: deque[KubeEvent] = deque(maxlen=_MOST_AT_ONCE)
        self._posted: set[str] = set()

    def add(self, events: Iterable[HistoryEvent]) -> None:
        namespace = self._store.namespace
        for it in events:
            kind, name = ("Lease", POOL_PREFIX + it.pool) if it.pool else ("ConfigMap", Record.KIND)
            words, is_bad = event_line(it), it.kind in WARNING_KINDS
            self._waiting.append(
                KubeEvent(kind, namespace, name, "", it.kind, words, is_bad, repr(it.key))
            )

    def add_pods(self, snapshot: Snapshot, plan: Plan) -> None:
        """Queue an Event for each pending pod when its reasons change, and again every hour."""
        if not (plan.unplaced or any(it.pods for it in plan.sets.values())):
            self._posted.clear()
            return
        explainer, posted, hour = Explainer(snapshot, plan), set(), plan.now // _EVENT_LIFETIME
        for pod, found in explainer.pending_pods():
            key = f"{self._store.fleet}/{pod.uid}/{hour}/{[it.kind for it in found]}"
            if key not in self._posted and len(self._waiting) < _MOST_AT_ONCE:
                about = "Pod", pod.namespace, pod.name.partition("/")[2], pod.uid
                lines = (f"set {it.set}: {it.message}" if it.set else it.message for it in found)
                text = f"fleet {self._store.fleet}: {'; '.join(lines)}"
                self._waiting.append(
                    KubeEvent(*about, found[0].kind, text, pod.name in plan.unplaced, key)
                )
            elif key not in self._posted:
                continue
            posted.add(key)
        self._posted = posted

    async def post(self) -> None:
        events = list(self._waiting)
        self._waiting.clear()
        with suppress(TimeoutError):
            async with asyncio.timeout(_LONGEST_TRY):
                await asyncio.gather(*map(self._post, events))

    async def _post(self, event: KubeEvent) -> None:
        try:
            await post(self._store.api, event)
        except CloudError as error:
            log.debug("cannot post an event: %s", error)
