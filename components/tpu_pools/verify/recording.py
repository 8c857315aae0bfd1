"""GKE's replies about the trial's pool, fit to be attached to a bug report."""

import json
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from tpu_pools.gke.wire import Reply, Request, Wire

_CLUSTER_FIELDS = ("currentMasterVersion", "releaseChannel", "status", "location", "error")
_REDACTIONS = {
    r"projects/[^/\"\s]+": "projects/PROJECT",
    r"[\w.+-]+@[\w.-]+": "ACCOUNT",
    r"ya29\.[\w.-]+": "TOKEN",
    r"(?<![\w.-])\d{11,13}(?![\w.-])": "PROJECT",
}


@dataclass
class Recorder:
    """A `Wire` that records each exchange. It never sees headers, and so never a token."""

    wire: Wire
    pool: str
    exchanges: list[dict[str, Any]] = field(default_factory=list)

    async def read(self, request: Request) -> Reply:
        reply = await self.wire.read(request)
        self._keep(request, reply.status, self._about_the_pool(request.path, reply.body))
        return reply

    async def write(self, request: Request, deadline: float) -> Reply:
        reply = await self.wire.write(request, deadline)
        self._keep(request, reply.status, reply.body)
        return reply

    async def aclose(self) -> None:
        await self.wire.aclose()

    def text(self, projects: Iterable[str]) -> str:
        """The exchanges as JSON, with projects, accounts and tokens redacted."""
        text = json.dumps(self.exchanges, indent=2)
        for project in sorted(projects, key=len, reverse=True):
            text = text.replace(project, "PROJECT")
        for pattern, stand_in in _REDACTIONS.items():
            text = re.sub(pattern, stand_in, text)
        return text + "\n"

    def _keep(self, sent: Request, status: int, body: object) -> None:
        """Record an exchange, unless it is a poll that shows nothing new."""
        request = {sent.method.lower(): sent.path, **({"sent": sent.body} if sent.body else {})}
        exchange = request | {"status": status, "reply": body}
        same = (it for it in reversed(self.exchanges) if request.items() <= it.items())
        if next(same, None) != exchange:
            self.exchanges.append(exchange)

    def _about_the_pool(self, path: str, body: Mapping[str, Any]) -> object:
        kind = path.rpartition("/")[2]
        if kind in ("nodePools", "operations") and "error" not in body:
            return {kind: [it for it in body.get(kind, ()) if self.pool in json.dumps(it)]}
        if re.search(r"/clusters/[^/]+$", path):
            return {key: body[key] for key in _CLUSTER_FIELDS if key in body}
        return body
