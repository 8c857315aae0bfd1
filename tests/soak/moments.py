"""The moments at which the engine is killed, each known by something that can be observed."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass

import psutil

from tests.soak.killing import descendants

PROGRAM, PROVIDER = "pulumi-language-python-exec", "pulumi.dynamic"


def runs(process, word):
    with suppress(psutil.NoSuchProcess):
        return any(word in each for each in process.cmdline())
    return False


class Sight:
    """What one command has been seen to do so far."""

    def __init__(self, sandbox):
        self.sandbox, self.process, self.arrived = sandbox, None, []
        sandbox.gke.clear_log()
        sandbox.kube.clear_log()
        sandbox.gke.before_request = self._note

    def _note(self, request):
        self.arrived.append((request.method, self.statuses()))

    def started(self, word):
        return any(runs(process, word) for process in descendants(self.process))

    def sending(self, method):
        """True from the call's arrival, which is before GKE acts or answers."""
        return any(sent == method for sent, _ in self.arrived)

    def reading_while(self, status):
        return any(sent == "GET" and status in seen for sent, seen in self.arrived)

    def new_pools_run(self):
        """One pool is somebody else's, and runs from the start."""
        statuses = self.statuses()
        return statuses.count("RUNNING") == len(statuses) > 1

    def statuses(self):
        return [pool["status"] for pool in self.sandbox.gke.pools().values()]

    def wrote(self, verb, resource, name=""):
        return any(
            (write.verb, write.resource) == (verb, resource) and (write.name or "").startswith(name)
            for write in self.sandbox.kube.writes()
            if write.status < 300
        )


@dataclass(frozen=True)
class Moment:
    step: str
    """`create` is the first `up`, `change` one that both creates and deletes."""
    when: str
    has_come: Callable[[Sight], bool]
    alone: bool = False
    """Whether the engine alone is killed, and its provider left running."""


MOMENTS = [
    Moment("create", "the program starts", lambda s: s.started(PROGRAM)),
    Moment("change", "the plan is read", lambda s: s.sending("GET")),
    Moment("destroy", "the provider starts", lambda s: s.started(PROVIDER)),
    Moment("create", "the provider starts", lambda s: s.started(PROVIDER), alone=True),
    Moment("change", "the record is written", lambda s: s.wrote("update", "configmaps", "record")),
    Moment("destroy", "the record is closed", lambda s: s.wrote("update", "configmaps", "record")),
    Moment("create", "the record is written", lambda s: s.wrote("create", "configmaps", "record")),
    Moment("change", "nodes are tainted", lambda s: s.wrote("patch", "nodes")),
    Moment("destroy", "nodes are tainted", lambda s: s.wrote("patch", "nodes"), alone=True),
    Moment("create", "a lease has no pool yet", lambda s: s.wrote("create", "leases", "pool-")),
    Moment("change", "a create is being sent", lambda s: s.sending("POST"), alone=True),
    Moment("destroy", "a delete is being sent", lambda s: s.sending("DELETE")),
    Moment("create", "a create is being sent", lambda s: s.sending("POST")),
    Moment("change", "a delete is being sent", lambda s: s.sending("DELETE")),
    Moment("destroy", "deletes are awaited", lambda s: s.reading_while("STOPPING"), alone=True),
    Moment("create", "creates are awaited", lambda s: s.reading_while("PROVISIONING"), alone=True),
    Moment("change", "deletes are awaited", lambda s: s.reading_while("STOPPING")),
    Moment("destroy", "the record is deleted", lambda s: s.wrote("delete", "configmaps", "record")),
    Moment("create", "the last pool runs", lambda s: s.new_pools_run()),
    Moment("destroy", "leases are deleted", lambda s: s.wrote("delete", "leases", "pool-")),
]
