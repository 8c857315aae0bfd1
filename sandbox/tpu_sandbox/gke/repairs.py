"""Hosts that fail, and GKE's auto-repair of their slices."""

from tpu_sandbox.gke.pool import Pool
from tpu_sandbox.gke.runner import Runner
from tpu_sandbox.gke.state import State


class Repairs:
    def __init__(self, state: State, runner: Runner) -> None:
        self._state = state
        self._runner = runner

    def fail(self, pool: Pool, hosts: int) -> None:
        """Turn so many nodes NotReady. The wait for a repair counts from the first of them."""
        state = self._state
        if hosts and not pool.health.unready:
            since = pool.health.unready_since = state.operations.timestamp()

            def repair_if_still_down() -> None:
                down = pool.hosts and pool.health.unready and pool.health.unready_since == since
                if down and pool.spec["management"].get("autoRepair"):
                    self.repair(pool)

            state.timeline.after(
                state.timings.repair_after,
                lambda: self._runner.when_free(pool, repair_if_still_down),
            )
        pool.health.unready = hosts
        state.sync_nodes(pool)

    def repair(self, pool: Pool) -> None:
        """Re-create the whole slice, as GKE does for even one bad host."""
        hosts, timings = max(pool.size, pool.hosts), self._state.timings
        self._runner.recreate_nodes(
            "AUTO_REPAIR_NODES",
            pool,
            timings.create if timings.repair is None else timings.repair,
            hosts,
            node=pool.node_name(0),
        )
