"""Running a benchmark on the code of the last release, for comparison."""

import compileall
import os
import subprocess
from collections.abc import Callable
from unittest import mock

from benchmarks.sizes import Sizes
from benchmarks.speed import Runs
from tests.support.project import ROOT
from tpu_sandbox import Sandbox

COMMIT = "96772aa"
Benchmark = Callable[[Sandbox, Sizes], Runs]


def released(benchmark: Benchmark) -> Benchmark:
    """Every process that the benchmark starts imports that commit's package."""

    def run(box: Sandbox, sizes: Sizes) -> Runs:
        archive = subprocess.check_output(["git", "archive", COMMIT, "components"], cwd=ROOT)
        subprocess.run(["tar", "x"], input=archive, cwd=box.directory, check=True)
        compileall.compile_dir(package := box.directory / "components", quiet=1)
        with mock.patch.dict(os.environ, PYTHONPATH=str(package)):
            yield from benchmark(box, sizes)

    return run
