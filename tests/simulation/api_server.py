"""As much of a Kubernetes API server as the product uses, in memory.

The tests in tests/kube and tests/leasing show the same behaviour on the real one.
"""

import asyncio
import itertools
import re

import msgspec

_IN = re.compile(r"(\S+) in \((.*)\)")


class ApiServer:
    def __init__(self, timestamp):
        self._timestamp = timestamp
        self.objects = {"leases": {}, "configmaps": {}, "nodes": {}, "pods": {}}
        self.checks_versions = True
        self._serial = itertools.count(1)
        self._watchers = {kind: [] for kind in self.objects}

    def handle(self, method, path, params, body):
        """Returns the status and the JSON."""
        if path.endswith("/selfsubjectreviews"):
            return 201, {"status": {"userInfo": {"username": "operator"}}}
        kind, name = self.locate(path)
        found = self.objects[kind].get(name)
        if method == "GET" and name is None:
            items = [it for _, it in sorted(self.objects[kind].items()) if _selected(it, params)]
            return 200, {"metadata": {"resourceVersion": "1"}, "items": items}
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
        return 200, self.put(kind, sent if method == "PUT" else found | {"spec": sent["spec"]})

    def locate(self, path):
        *_, before, last = path.split("/")
        return (last, None) if last in self.objects else (before, last)

    def put(self, kind, item):
        name, version = item["metadata"]["name"], str(next(self._serial))
        old = self.objects[kind].get(name)
        identity = {"uid": old["metadata"]["uid"] if old else version, "resourceVersion": version}
        if kind != "pods":
            made = old["metadata"]["creationTimestamp"] if old else self._timestamp()
            identity["creationTimestamp"] = made
        item = self.objects[kind][name] = item | {"metadata": item["metadata"] | identity}
        self._notify(kind)
        return item

    def drop(self, kind, name):
        if self.objects[kind].pop(name, None):
            self._notify(kind)

    def next_change(self, kind):
        self._watchers[kind].append(change := asyncio.get_running_loop().create_future())
        return change

    def _notify(self, kind):
        while self._watchers[kind]:
            if not (change := self._watchers[kind].pop()).done():
                change.set_result(None)


def _selected(item, params):
    if field := params.get("fieldSelector"):
        node, wanted = item["spec"].get("nodeName"), field.partition("=")[2]
        return node == wanted if wanted else bool(node)
    labels, selector = item["metadata"].get("labels", {}), params.get("labelSelector")
    if not selector:
        return True
    if among := _IN.fullmatch(selector):
        return labels.get(among[1]) in among[2].split(",")
    terms = (term.partition("=") for term in selector.split(","))
    return all(
        labels.get(key) == value if equals else key in labels for key, equals, value in terms
    )
