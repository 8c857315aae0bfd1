"""As much of a Kubernetes API server as the product uses, in memory.

The tests in tests/kube and tests/leasing show the same behaviour on the real one.
"""

import asyncio
import bisect
import re
from functools import lru_cache

import msgspec

from tests.simulation.virtual_time import now
from tpu_pools.errors import Unavailable

_TERM = re.compile(r"([^,=\s]+)(?:=([^,]*)| in \((.*?)\))?")
_OURS = ("leases", "asks", "configmaps", "nodes", "pods")
_KUEUES = ("provisioningrequests", "podtemplates", "workloads")


class ApiServer:
    def __init__(self, timestamp):
        self._timestamp = timestamp
        self.objects = {kind: {} for kind in (*_OURS, *_KUEUES)}
        self.not_installed = set()
        self.checks_versions = True
        self.version, self.notices = 0, []
        self.events = {kind: [] for kind in self.objects}
        """Each is the version, the time, and the object before and after."""
        self.forgotten = 0
        """A watch from before this version has expired."""
        self._breaks = 0
        self._watchers = {kind: [] for kind in self.objects}

    def handle(self, method, path, params, body, is_job=False):
        """Returns the status and the JSON. A job has only its role."""
        if path.endswith("/selfsubjectreviews"):
            return 201, {"status": {"userInfo": {"username": "operator"}}}
        if path.endswith("/selfsubjectaccessreviews"):
            return 201, {"status": {"allowed": not is_job}}
        if is_job and not self.allows_a_job(method, path):
            return 403, {"message": "forbidden"}
        if path.endswith("/events"):
            self.notices.append(msgspec.json.decode(body))
            return 201, {}
        kind, name = self.locate(path)
        if kind in self.not_installed:
            return 404, {"message": "the server could not find the requested resource"}
        found = self.objects[kind].get(name)
        if method == "GET" and name is None:
            items = [it for _, it in sorted(self.objects[kind].items()) if _selected(it, params)]
            metadata = {"resourceVersion": str(self.version), "remainingItemCount": 0}
            if params.get("limit") == "1":
                items, metadata["remainingItemCount"] = items[:1], len(items[1:])
            return 200, {"metadata": metadata, "items": items}
        if method == "GET":
            return (200, found) if found else (404, {"message": "not found"})

        sent = msgspec.json.decode(body)
        if method == "POST":
            if sent["metadata"]["name"] in self.objects[kind]:
                return 409, {"message": "already exists"}
            return 201, self.put(kind, sent)
        if found is None:
            return (409 if method == "PUT" else 404), {"message": "not found"}
        expected = sent.get("preconditions") or sent["metadata"]
        keys = ["uid", "resourceVersion"]
        if not self.checks_versions and name.startswith("pool-"):
            keys.pop()
        if any(key in expected and expected[key] != found["metadata"][key] for key in keys):
            return 409, {"message": "the object has been modified"}
        if method == "DELETE":
            self.drop(kind, name)
            return 200, {}
        new = sent if method == "PUT" else _merged(found, sent)
        return 200, found if new == found else self.put(kind, new)

    def allows_a_job(self, method, path):
        kind, _ = self.locate(path)
        return (
            kind not in ("pods", *_KUEUES)
            if method == "GET"
            else kind == "asks" and method != "DELETE"
        )

    @staticmethod
    @lru_cache(4096)
    def locate(path):
        *_, before, last = (
            re.sub(r"/tpu-asks-[^/]+/leases", "/asks", path).removesuffix("/status").split("/")
        )
        return (last, None) if last in (*_OURS, *_KUEUES) else (before, last)

    def put(self, kind, item):
        self.version += 1
        name, version = item["metadata"]["name"], str(self.version)
        old = self.objects[kind].get(name)
        identity = {"uid": old["metadata"]["uid"] if old else version, "resourceVersion": version}
        if kind != "pods":
            made = old["metadata"]["creationTimestamp"] if old else self._timestamp()
            identity["creationTimestamp"] = made
        item = self.objects[kind][name] = item | {"metadata": item["metadata"] | identity}
        self._notify(kind, old, item)
        return item

    def drop(self, kind, name):
        if old := self.objects[kind].pop(name, None):
            self.version += 1
            self._notify(kind, old, None)

    async def watch(self, kind, params):
        """Each event with its time, until the watch's own timeout."""
        events, since = self.events[kind], int(params["resourceVersion"])
        if since < self.forgotten:
            yield now(), {"type": "ERROR", "object": {"code": 410, "message": "too old"}}
            return
        place = bisect.bisect(events, since, key=lambda event: event[0])
        ends = now() + int(params["timeoutSeconds"])
        breaks = self._breaks
        while now() < ends:
            if breaks != self._breaks:
                raise Unavailable("the connection broke")
            if place == len(events):
                await asyncio.wait([self.next_change(kind)], timeout=ends - now() + 1e-6)
                continue
            version, at, old, new = events[place]
            place += 1
            if new and _selected(new, params):
                yield at, {"type": "MODIFIED" if old else "ADDED", "object": new}
            elif old and _selected(old, params):
                last = old | {"metadata": old["metadata"] | {"resourceVersion": str(version)}}
                yield at, {"type": "DELETED", "object": last}
        mark = {"metadata": {"resourceVersion": str(self.version)}}
        if place == len(events):
            yield now(), {"type": "BOOKMARK", "object": mark}

    def next_change(self, kind):
        self._watchers[kind].append(change := asyncio.get_running_loop().create_future())
        return change

    def break_watches(self):
        self._breaks += 1
        for kind in self.objects:
            self._wake(kind)

    def _notify(self, kind, old, new):
        self.events[kind].append((self.version, now(), old, new))
        self._wake(kind)

    def _wake(self, kind):
        while self._watchers[kind]:
            if not (change := self._watchers[kind].pop()).done():
                change.set_result(None)


def _merged(old, patch):
    """A JSON merge patch."""
    if not isinstance(patch, dict):
        return patch
    merged = old | {key: _merged(old.get(key, {}), value) for key, value in patch.items()}
    return {key: value for key, value in merged.items() if value is not None}


def _selected(item, params):
    if field := params.get("fieldSelector"):
        if field.startswith("metadata.name="):
            return field == f"metadata.name={item['metadata']['name']}"
        node, wanted = item["spec"].get("nodeName"), field.partition("=")[2]
        return node == wanted if wanted else bool(node)
    labels = item["metadata"].get("labels", {})
    for key, values in _terms(params.get("labelSelector", "")):
        if key not in labels or (values and labels[key] not in values):
            return False
    return True


@lru_cache(4096)
def _terms(selector):
    terms = ((key, one or some) for key, one, some in _TERM.findall(selector))
    return [(key, values and values.split(",")) for key, values in terms]
