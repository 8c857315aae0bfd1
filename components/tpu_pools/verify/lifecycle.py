"""Before and after a trial: removing what killed runs left, and leaving nothing behind."""

import asyncio
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from tpu_pools.doctor.capacity import check_workload_policies
from tpu_pools.errors import SpecError, TpuPoolsError
from tpu_pools.gke.api import Gke
from tpu_pools.provisioner.cloud import Cloud
from tpu_pools.provisioner.rounds import Provisioner
from tpu_pools.spec.fleet import FleetSpec
from tpu_pools.spec.foundation import FoundationSpec
from tpu_pools.spec.names import pool_name
from tpu_pools.verify.recording import Recorder
from tpu_pools.verify.trial import Verification, clean_up
from tpu_pools.verify.trial_fleet import SET, trial_in

if TYPE_CHECKING:
    from google.auth.credentials import Credentials


@asynccontextmanager
async def prepared_trial(
    fleet: str,
    spec: FleetSpec,
    credentials: "Credentials | None",
    image: str,
    record: Path | None,
    say: Callable[[str], None],
) -> AsyncIterator[Verification]:
    """A trial of `spec`, which stands in for a set of `fleet`, to be run inside the block.

    A failure or a cancellation in the block goes into the findings. Afterwards the trial's fleet is
    removed, and GKE's replies are written to `record`.
    """
    async with Cloud(spec.fleet, spec.cluster, credentials) as cloud:
        for found in await check_workload_policies(cloud.gke, spec, FoundationSpec()):
            if found.status == "failed":
                raise SpecError.at("--set", f"{found.detail}. {found.fix}")
        for name in await _leftovers(cloud, fleet):
            say(f"removing {name}, which an earlier run left")
            async with Cloud(name, spec.cluster, credentials) as old:
                await clean_up(Provisioner(old), spec)

        recorder = Recorder(cloud.gke.wire, pool_name(spec.fleet, SET, 0))
        cloud.gke = Gke(cloud.cluster, recorder)
        trial = Verification(cloud, spec, image, say)
        try:
            yield trial
        except asyncio.CancelledError:
            trial.findings.stopped = "it was interrupted"
        except TpuPoolsError as error:
            trial.findings.stopped = str(error)
        finally:
            say("cleaning up")
            try:
                await trial.clean_up()
            finally:
                if record:
                    reserved = (it.reservation for it in spec.offers(SET) if it.reservation)
                    projects = {spec.cluster.project, *(ref.project for ref in reserved)}
                    await asyncio.to_thread(record.write_text, recorder.text(projects))


async def _leftovers(cloud: Cloud, fleet: str) -> list[str]:
    """The trial fleets of earlier runs that still have a namespace."""
    namespaces = await (await cloud.store()).api.items("/api/v1/namespaces")
    living = (it["metadata"]["name"] for it in namespaces if it["status"]["phase"] == "Active")
    return [trial for name in living if (trial := trial_in(fleet, name))]
