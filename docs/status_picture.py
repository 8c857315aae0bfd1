"""Draws docs/status.svg: `tpu-pools status` for a fleet in the sandbox. Run it with Python."""

import asyncio
import io
import os
from pathlib import Path

from rich.console import Console

from tpu_pools import Elastic, FleetClient, FleetStatus
from tpu_pools.cli.fleet_options import load_stack
from tpu_pools.cli.status_view import StatusView
from tpu_pools.provisioner import cloud, converge, lifecycle, rounds
from tpu_pools.spec.fleet import FleetSpec
from tpu_sandbox import Sandbox

DOCS = Path(__file__).parent
# Rich's own frame fetches a font.
FRAME = """<svg viewBox="0 0 {width} {height}" xmlns="http://www.w3.org/2000/svg">
<style>
.{unique_id}-matrix {{font: {char_height}px "DejaVu Sans Mono", Menlo, Consolas, monospace}}
.{unique_id}-title {{font: bold 18px "DejaVu Sans", Arial, sans-serif}}
{styles}
</style>
<defs>{lines}</defs>
{chrome}
<g transform="translate({terminal_x}, {terminal_y})" class="{unique_id}-matrix">{matrix}</g>
</svg>
"""


async def declare(spec: FleetSpec) -> None:
    async with cloud.Cloud(spec.fleet, spec.cluster) as connections:
        run = converge.Run(rounds.Provisioner(connections), spec.limits, spec.timeout)
        await lifecycle.up(run, spec, "picture")


def an_afternoon(sandbox: Sandbox) -> FleetStatus:
    sandbox.gke.add_reservation(
        "v5p-2027", "us-east5-a", "ct5p-hightpu-4t", chips=1024, project="acme-capacity"
    )
    prod, _ = load_stack("prod", DOCS)
    asyncio.run(declare(FleetSpec.parse(prod.to_wire() | {"cluster": sandbox.cluster})))
    with FleetClient("prod", cluster=sandbox.cluster) as fleet:
        fleet.acquire("pretrain", holder="llm-70b", slices=13)
        fleet.acquire("finetune", holder="sft-114", slices=2)
        fleet.create_pools_to("sweeps", 12)
        sweep = fleet.acquire("sweeps", holder="lr-sweep", slices=11)
        fleet.unpin("sweeps")
        fleet.request("sweeps", holder="ablations", scaling=Elastic(min=2, max=5), priority=5)
        sandbox.gke.preempt(sweep.pools[6], hosts=1)
        sandbox.gke.pause()
        fleet.reconcile(wait=False)
        return fleet.status()


if __name__ == "__main__":
    with Sandbox() as sandbox:
        os.environ.update(sandbox.env)
        status = an_afternoon(sandbox)
    console = Console(record=True, width=80, file=io.StringIO())
    console.print(StatusView(status))
    title = "tpu-pools status --stack prod"
    console.save_svg(str(DOCS / "status.svg"), title=title, code_format=FRAME, unique_id="s")
