"""SIGKILL at 20 moments of `up` and `destroy`. Each recovery must end with the declared pools."""

import argparse
import json
import time

from tests.soak.killing import end, kill
from tests.soak.moments import MOMENTS, PROVIDER, Sight, runs
from tests.support import specs
from tests.support.fleet import Fleet
from tests.support.project import Project
from tests.support.waiting import eventually
from tpu_sandbox import Sandbox, Timings

FOREIGN = "somebody-elses"
TIMINGS = Timings(create=1, delete=0.6, request=0.05)
# A writer that is killed in its turn blocks the next for four request timeouts.
LIMITS = {"requestTimeout": 1.5}
SIZES = {"create": {"a": 3, "b": 1}, "change": {"a": 1, "c": 2}, "destroy": {}}


class Soak:
    def __init__(self, sandbox):
        self.sandbox, self.fleet = sandbox, Fleet(sandbox)
        self.project = Project(sandbox, sandbox.directory / "project")
        sandbox.gke.add_pool(specs.foreign_pool(FOREIGN))
        self.foreign = sandbox.gke.pools()[FOREIGN]
        self.last = "destroy"

    def survive(self, moment):
        self._prepare_for(moment.step)
        command = self._declare(moment.step)
        before = self.fleet.pools()
        started = self._kill_at(moment, command)
        try:
            self.project.pulumi("cancel", "--yes")
            self.project.pulumi("refresh", "--yes", "--clear-pending-creates")
            self.project.pulumi(*command)
            eventually(lambda: not any(p.is_running() and runs(p, PROVIDER) for p in started))
        finally:
            end(started)
        self._check(SIZES[moment.step], before)

    def _prepare_for(self, step):
        """The moments are in an order that needs none of this; a chosen few may."""
        if (step == "create") != (self.last == "destroy") or step == self.last:
            self.project.pulumi(*self._declare("destroy" if step == "create" else "create"))

    def _declare(self, step):
        self.last = step
        if step != "destroy":
            sets = {name: specs.fixed(size) for name, size in SIZES[step].items()}
            self.project.declare(sets, limits=LIMITS)
        return "destroy" if step == "destroy" else "up", "--yes", "--skip-preview"

    def _kill_at(self, moment, command):
        sight = Sight(self.sandbox)
        with self.project.start(*command, start_new_session=True) as process:
            sight.process = process
            while process.poll() is None and not moment.has_come(sight):
                time.sleep(0.005)
            assert process.poll() is None, f"it ended before the moment:\n{process.stdout.read()}"
            started = kill(process, alone=moment.alone)
        assert process.returncode < 0, "it ended before the signal came"
        return started

    def _check(self, sizes, before):
        gke, fleet = self.sandbox.gke, self.fleet
        declared = {specs.name(name, i) for name, size in sizes.items() for i in range(size)}
        assert fleet.pools() == fleet.pools("RUNNING") == declared | {FOREIGN}, fleet.pools()
        assert gke.pools()[FOREIGN] == self.foreign
        # Each pool that had to come or go did so once, and no other was touched.
        assert sorted(fleet.sent("POST")) == sorted(declared - before), fleet.sent("POST")
        gone = before - declared - {FOREIGN}
        assert sorted(fleet.sent("DELETE")) == sorted(gone), fleet.sent("DELETE")
        assert fleet.leases().keys() == declared, fleet.leases()
        assert not fleet.marks(), fleet.marks()

        state = json.loads(self.project.pulumi("stack", "export"))["deployment"]
        assert not state.get("pending_operations"), state["pending_operations"]
        resources = state.get("resources", [])
        if sizes:
            (stack,) = (each for each in resources if each["type"] == "pulumi:pulumi:Stack")
            sets = stack["outputs"]["sets"]
            assert {pool for each in sets.values() for pool in each["pools"]} == declared, sets
        else:
            assert not resources, resources
            kept = self.sandbox.kube.list(f"/api/v1/namespaces/tpu-pools-{specs.FLEET}/configmaps")
            assert all("tpu-pools/log" in it["metadata"]["labels"] for it in kept), kept


def main():
    numbers = range(1, len(MOMENTS) + 1)
    parser = argparse.ArgumentParser(prog="python -m tests.soak", description=__doc__)
    parser.add_argument("moments", nargs="*", type=int, metavar="N", help="default: all")
    chosen = parser.parse_args().moments or numbers
    if unknown := set(chosen) - set(numbers):
        parser.error(f"there is no moment {min(unknown)}; give 1 to {len(MOMENTS)}")
    with Sandbox(timings=TIMINGS) as sandbox:
        soak = Soak(sandbox)
        for number in chosen:
            moment, began = MOMENTS[number - 1], time.monotonic()
            victim = "the engine alone" if moment.alone else "every process"
            print(f"{number:2} {moment.step}: kill {victim} as {moment.when}", end="", flush=True)
            try:
                soak.survive(moment)
            except AssertionError:
                print(f": FAILED. To repeat it: python -m tests.soak {number}", flush=True)
                raise
            print(f": recovered ({time.monotonic() - began:.0f} s)", flush=True)
    print(f"All {len(chosen)} kills ended with exactly the declared pools.")


if __name__ == "__main__":
    main()
