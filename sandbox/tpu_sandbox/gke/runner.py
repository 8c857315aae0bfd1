"""Which operations may start, and how one takes a pool through a passing status."""

from collections import Counter
from collections.abc import Callable

from tpu_sandbox.gke import failures
from tpu_sandbox.gke.failures import Failure
from tpu_sandbox.gke.pool import Pool
from tpu_sandbox.gke.replies import Refusal
from tpu_sandbox.gke.state import State
from tpu_sandbox.types import Json


class Runner:
    def __init__(self, state: State) -> None:
        self._state = state
        self._cluster_operation: str | None = None
        self.peak = 0
        """The most operations that have run at once."""
        self.to_fail: Counter[str] = Counter()
        """How many of the next operations of each type are to fail."""
        self._hung: list[Callable[[], None]] = []

    def admit(self, pool: Pool | None, *, exclusive: bool = True) -> None:
        """Refuse an operation that cannot start now."""
        blocker = self._cluster_operation or (pool.operation if pool else None)
        if blocker and exclusive:
            message = f"Cluster is running incompatible operation {blocker}."
            raise Refusal("FAILED_PRECONDITION", message, "CLUSTER_ALREADY_HAS_OPERATION")
        if len(self._state.operations.running) >= (cap := self._state.settings.operation_cap):
            raise Refusal(
                "RESOURCE_EXHAUSTED",
                f'Too many operations: cluster "{self._state.cluster.name}" hits the concurrent '
                f"operations quota {cap}, please try again later.",
            )

    def start(self, kind: str, pool: Pool, node: str | None = None) -> Json:
        operation = self._state.operations.start(
            kind, self._state.cluster, pool.node_pool.name, node
        )
        self.peak = max(self.peak, len(self._state.operations.running))
        return operation

    def run(
        self,
        kind: str,
        pool: Pool,
        status: str,
        seconds: float | None,
        work: Callable[[], Failure | None],
        then: Callable[[Failure | None], None] = lambda _: None,
        node: str | None = None,
    ) -> Json:
        """Start an operation that has the pool to itself, and does its work as it ends.

        It is reported done, and `then` is told how, once the pool's nodes have followed.
        Without `seconds` it hangs until `end_hung`.
        """
        state, operation = self._state, self.start(kind, pool, node)
        pool.operation = operation["name"]
        pool.show(status)
        ordered = self.ordered_failure(kind)

        def conclude() -> None:
            if state.exists(pool):
                failure = ordered or work()
                state.sync_nodes(pool, lambda: report(failure))

        def report(failure: Failure | None) -> None:
            if state.exists(pool):
                state.operations.finish(operation["name"], failure)
                pool.operation = None
                pool.show()
                then(failure)
                self._work_off(pool)

        if seconds is None:
            self.hang(conclude)
        else:
            state.timeline.after(seconds, conclude)
        return operation

    def ordered_failure(self, kind: str) -> Failure | None:
        ordered = failures.INTERNAL if self.to_fail[kind] else None
        self.to_fail -= Counter([kind])
        return ordered

    def hang(self, conclude: Callable[[], None]) -> None:
        self._hung.append(conclude)

    def end_hung(self) -> None:
        while self._hung:
            self._hung.pop(0)()

    def recreate_nodes(
        self,
        kind: str,
        pool: Pool,
        seconds: float,
        hosts: int,
        work: Callable[[], None] = lambda: None,
        node: str | None = None,
    ) -> Json:
        """Run an operation that takes all the pool's nodes at once, and ends with new ones."""
        if not self.to_fail[kind]:
            pool.hosts = 0
            self._state.sync_nodes(pool)

        def boot() -> None:
            work()
            pool.renew_nodes()
            self._state.boot(pool, hosts)

        return self.run(kind, pool, "RECONCILING", seconds, boot, node=node)

    def when_free(self, pool: Pool, action: Callable[[], None]) -> None:
        """Run `action` once the pool has no operation: GKE's own work waits, unlike a client's."""
        pool.backlog.append(action)
        self._work_off(pool)

    def _work_off(self, pool: Pool) -> None:
        while pool.backlog and not pool.operation and self._state.exists(pool):
            pool.backlog.popleft()()

    def occupy_cluster(self, seconds: float | None) -> None:
        """Run a cluster-level operation, for so long or until `free_cluster`."""
        self.free_cluster()
        name = self._state.operations.start("UPGRADE_MASTER", self._state.cluster, None)["name"]
        self._cluster_operation = name

        def end() -> None:
            if self._cluster_operation == name:
                self.free_cluster()

        if seconds is not None:
            self._state.timeline.after(seconds, end)

    def free_cluster(self) -> None:
        if self._cluster_operation:
            self._state.operations.finish(self._cluster_operation)
            self._cluster_operation = None
