"""What pip installs for a job, and for the whole product."""

import sys
from functools import partial

from benchmarks.meter import Runs, output_of
from benchmarks.sizes import Sizes
from benchmarks.tools import start
from tests.support.project import ROOT
from tpu_sandbox import Sandbox


def install(box: Sandbox, sizes: Sizes) -> Runs:
    for name, source in (("light", ROOT / "light"), ("full", ROOT)):
        target = box.directory / name
        pip = [sys.executable, "-m", "pip", "install", "--no-compile", f"--target={target}"]
        output_of(partial(start, [*pip, str(source)], ROOT))
        size = sum(path.stat().st_size for path in target.rglob("*") if path.is_file())
        yield name, {"distributions": len([*target.glob("*.dist-info")]), "megabytes": size / 1e6}
