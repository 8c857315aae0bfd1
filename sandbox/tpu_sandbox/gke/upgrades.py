"""Moving pools to another version: GKE's auto-upgrade, and one that a client asks for."""

from collections.abc import Callable
from functools import partial

from tpu_sandbox.gke import failures, versions
from tpu_sandbox.gke.pool import Pool
from tpu_sandbox.gke.runner import Runner
from tpu_sandbox.gke.state import State
from tpu_sandbox.types import Json


class Upgrades:
    def __init__(self, state: State, runner: Runner) -> None:
        self._state = state
        self._runner = runner

    def release(self, version: str) -> None:
        """Move the control plane, and then each pool that nothing keeps back."""
        self._state.cluster.version = version
        self._state.cluster.valid_versions += (version,)
        for pool in list(self._state.pools.values()):
            self._runner.when_free(pool, partial(self._follow_control_plane, pool))

    def upgrade(self, pool: Pool, version: str, also: Callable[[], None] = lambda: None) -> Json:
        """Start an upgrade. `also` applies the other changes of the same request."""
        timings = self._state.timings
        seconds = timings.create if timings.upgrade is None else timings.upgrade
        if not self._has_room_to_surge(pool):
            failure = failures.no_room_to_surge(pool.name)
            return self._runner.run("UPGRADE_NODES", pool, "RECONCILING", seconds, lambda: failure)

        def apply() -> None:
            pool.spec = pool.spec | {"version": version}
            also()

        return self._runner.recreate_nodes("UPGRADE_NODES", pool, seconds, pool.hosts, apply)

    def _follow_control_plane(self, pool: Pool) -> None:
        cluster = self._state.cluster
        exclusion = pool.spec.get("maintenancePolicy", {}).get("exclusionUntilEndOfSupport", {})
        excluded = cluster.release_channel and exclusion.get("enabled")
        behind = versions.order(pool.spec["version"]) < versions.order(cluster.version)
        if behind and pool.granted and pool.spec["management"].get("autoUpgrade") and not excluded:
            self.upgrade(pool, cluster.version)

    def _has_room_to_surge(self, pool: Pool) -> bool:
        """Whether the reservation has room for the new nodes while the old ones still exist."""
        extra = min(pool.spec["upgradeSettings"].get("maxSurge", 0), pool.hosts)
        reservation = self._state.capacity.reservation_of(pool)
        if not (extra and reservation):
            return True
        return reservation.has_room(pool, self._state.slices().values(), extra)
