"""The start of each call that changes a fleet: reading its record, and setting a deadline."""

import math
from typing import Self

from tpu_pools.client import arguments
from tpu_pools.client.arguments import Duration
from tpu_pools.kube.store import FleetStore
from tpu_pools.model.stored.record import Record
from tpu_pools.provisioner.converge import Run
from tpu_pools.provisioner.rounds import Provisioner
from tpu_pools.spec.fleet import Limits


class ClientRun(Run):
    """One call's run, with the record as the call found it."""

    store: FleetStore
    record: Record

    @classmethod
    async def begin(cls, provisioner: Provisioner, wait: bool, timeout: Duration | None) -> Self:
        """Read the record. A call that waits for rounds waits out an outage here too."""

        async def read() -> Record:
            return await (await provisioner.cloud.store()).record()

        seconds = math.inf if timeout is None else arguments.duration("timeout", timeout)
        for_the_read = seconds if arguments.switch("wait", wait) else 0
        record = await Run(provisioner, Limits(), for_the_read).patiently(read)
        spec = record.spec
        run = cls(provisioner, spec.limits, spec.timeout if timeout is None else seconds)
        run.store, run.record = await provisioner.cloud.store(), record
        return run
