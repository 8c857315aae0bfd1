"""Record what this release stores: `python -m tests.compatibility.record`.

Run it once for each new format. A recording stands for fleets that exist, so it never changes.
"""

import json
import os
import sys
import time
from dataclasses import replace
from importlib.metadata import version

from tests.compatibility.recording import COLLECTIONS, FORMER, HERE, HOLDER, newest_format, write
from tests.support import specs
from tests.support.fleet import Fleet
from tests.support.project import Project
from tpu_pools import Fixed
from tpu_pools.client.heartbeat import HeartbeatSender
from tpu_pools.kube.archive import SEGMENT, Archive
from tpu_pools.model.stored.ledger import DAY, HistoryEvent, Sums
from tpu_pools.provisioner.rounds import Provisioner
from tpu_sandbox import Sandbox

SETS = {
    "train": specs.fixed(3, ttlAfterFinished="1h", labels={"team": "research"}, preemption={}),
    "sweeps": specs.demand(0, 2, capacity=["spot", "on-demand"], returnToPreferred=True),
}
SETS["sweeps"]["scaling"]["schedule"] = [{"days": "sat-sun", "timezone": "Europe/Paris", "max": 3}]
TEAMS = {"research": {"namespaces": ["lab"], "guaranteed": {"v6e": 8}, "max": {"v6e": 16}}}
LIMITS = {"retryAfter": "1h"}


def live_a_little(sandbox, project):
    """Leave a lease in each resting state, a request, a pin, a freeze and a stockout's note."""
    sandbox.gke.set_stock(0, capacity="spot")
    project.declare(SETS, limits=LIMITS, teams=TEAMS).up()
    with Fleet(sandbox).client() as client:
        client.acquire("train", holder=HOLDER, team="research", duration="1h").detach()
        client.acquire("train", holder="finished").release()
        client.request("sweeps", holder="scheduler", scaling=Fixed(size=1), duration="1h")
        client.create_pools_to("sweeps", 1, owner="nightly")
    project.up()
    with Fleet(sandbox).client() as client:
        client.freeze("sweeps", reason="an audit", only="deletes")
    Fleet(sandbox).run(grow_old)


async def grow_old(run):
    """Leave a heartbeat, and enough of a past to fill a segment of history and a day of usage."""
    store = await run.provisioner.cloud.store()
    archive = Archive(store)
    old = await archive.ledger()
    events = [HistoryEvent(old.at - DAY, "leased", holder=FORMER)] * SEGMENT
    day = {int(old.at // DAY) - 1: [Sums("train", "on-demand", FORMER, 7200, 5.4)]}
    await archive.save(old, replace(old, events=[*events, *old.events], days={**day, **old.days}))
    full = await archive.ledger()
    await archive.save(full, full)
    await HeartbeatSender(Provisioner(run.provisioner.cloud, "autoscaler")).beat(store.clock.now())


def portable_state(project):
    state = json.loads(project.pulumi("stack", "export"))
    for resource in state["deployment"]["resources"]:
        for path_on_this_machine in ("sourcePosition", "stackTrace"):
            resource.pop(path_on_this_machine, None)
    return state


def portable_object(stored):
    kept = ("name", "labels", "annotations")
    stored["metadata"].get("annotations", {}).pop("tpu-pools/uid", None)
    return stored | {"metadata": {k: v for k, v in stored["metadata"].items() if k in kept}}


def main():
    folder = HERE / f"format-{newest_format()}"
    if folder.exists():
        sys.exit(f"{folder.name} is recorded already. A new format comes first.")
    with Sandbox() as sandbox:
        os.environ.update(sandbox.env)
        project = Project(sandbox, sandbox.directory / "project")
        live_a_little(sandbox, project)
        config = specs.config(sandbox.cluster, SETS, limits=LIMITS, teams=TEAMS)
        files = {
            "about": {"release": version("tpu-pools"), "time": time.time(), "config": config},
            "stack": portable_state(project),
            "pools": list(sandbox.gke.pools().values()),
        }
        for name, path in COLLECTIONS.items():
            files[name] = list(map(portable_object, sandbox.kube.list(path)))
        folder.mkdir()
        for name, content in files.items():
            write(folder, name, content, sandbox)


if __name__ == "__main__":
    main()
