"""Draws docs/report.png: the page for a replay of made-up jobs. It needs `chromium` on PATH."""

import os
import random
import subprocess
import tempfile
from pathlib import Path

from tpu_pools.replay.cloud import Timings
from tpu_pools.replay.job import Job
from tpu_pools.replay.run import replay
from tpu_pools.replay.story import as_past
from tpu_pools.report.page.html import page
from tpu_pools.spec.fleet import FleetSpec

START, HOUR = 1_796_601_600, 3600
FLEET = {
    "fleet": "prod",
    "cluster": "acme-ml/us-east5/training",
    "reservations": {"big": {"name": "v6e-2027", "zone": "us-east5-b", "chips": 96}},
    "teams": {"speech": {}, "vision": {}, "evals": {}},
    "sets": {
        "train": {
            "accelerator": "v6e-16",
            "zone": "us-east5-b",
            "capacity": [{"reservation": "big"}, "spot"],
            "scaling": {"policy": "demand", "min": 0, "max": 9},
            "ttlAfterFinished": "30m",
        }
    },
}

if __name__ == "__main__":
    dice, fleet = random.Random(3), FleetSpec.parse(FLEET)
    jobs = [
        Job(
            place="",
            submit=START + dice.randrange(3) * 24 * HOUR + dice.gauss(13, 4) * HOUR,
            duration=dice.uniform(1, 9) * HOUR,
            slices=dice.choice([1, 1, 2, 3]),
            team=dice.choice(list(fleet.teams)),
        )
        for _ in range(36)
    ]
    with tempfile.TemporaryDirectory() as scratch:
        (html := Path(scratch, "report.html")).write_text(
            page(as_past(fleet, replay(fleet, jobs, Timings())))
        )
        flags = "headless disable-gpu disable-background-networking disable-component-update"
        flags += " no-first-run hide-scrollbars window-size=1140,1340"
        flags += " no-sandbox" * (os.geteuid() == 0)
        picture = Path(__file__).resolve().with_name("report.png")
        words = [*(f"--{it}" for it in flags.split()), f"--user-data-dir={scratch}/profile"]
        words.append("--host-resolver-rules=MAP * ~NOTFOUND")  # Chromium calls home otherwise.
        subprocess.run(["chromium", *words, f"--screenshot={picture}", html], check=True)
