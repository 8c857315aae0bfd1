"""Run benchmarks, store their figures, and rewrite the tables and plot of docs/benchmarks.md."""

import argparse
import compileall
import os
import platform
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import replace
from datetime import UTC, datetime
from pathlib import Path

import psutil

import tpu_pools
from benchmarks import install, leaks, load, planning, plot, replays, results, speed, tables
from benchmarks.meter import BenchmarkError, Runs
from benchmarks.sizes import FULL, QUICK, Sizes
from benchmarks.tools import tofu_bin
from tpu_sandbox import Sandbox, SandboxError, toolchain

BENCHMARKS: dict[str, Callable[[Sandbox, Sizes], Runs]] = {
    "batch": speed.batch,
    "batch-terraform": speed.batch_terraform,
    "waves": speed.waves,
    "waves-terraform": speed.waves_terraform,
    "kill": leaks.killed,
    "lost-reply": leaks.lost_replies,
    "acquire": load.acquire,
    "idle": load.idle,
    "planning": planning.planning,
    "traces": replays.traces,
    "install": install.install,
}


def main() -> int:
    options = _options()
    sizes = replace(QUICK if options.quick else FULL, traces=options.traces)
    stored, page = results.FILE, tables.PAGE
    if options.quick:
        scratch = Path(tempfile.mkdtemp(prefix="bench-"))
        stored, page = scratch / stored.name, scratch / page.name
    known, failed = results.load(), []
    for name in [] if options.redraw else options.names or BENCHMARKS:
        if name == "traces" and not sizes.traces:
            print("traces is left out, and its stored figures are unchanged: give --traces DIR")
            continue
        try:
            known[name] = _run(name, sizes)
        except (BenchmarkError, SandboxError, AssertionError) as error:
            print(f"{name} failed, and its stored figures are unchanged: {error}", file=sys.stderr)
            failed.append(name)
        results.save(stored, known)
    page.write_text(tables.rewritten(tables.PAGE.read_text(), known))
    plot.draw(results.measured(known), page.with_suffix(".svg"))
    print(f"Failed: {', '.join(failed)}" if failed else f"The results are in {page}")
    return 1 if failed else 0


def _options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    names = ", ".join(BENCHMARKS)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"default: all of {names}")
    parser.add_argument("--quick", action="store_true", help="tiny sizes, into a scratch folder")
    parser.add_argument("--redraw", action="store_true", help="only rewrite the tables and plot")
    parser.add_argument("--traces", type=Path, metavar="DIR", help="see docs/benchmarks.md")
    options = parser.parse_args()
    for name in replays.TRACES if options.traces else ():
        if not (options.traces / f"{name}.csv").is_file():
            parser.error(f"--traces {options.traces} has no {name}.csv; see docs/benchmarks.md")
    if unknown := [name for name in options.names if name not in BENCHMARKS]:
        parser.error(f"there is no benchmark {unknown[0]!r}; choose from {names}")
    return options


def _run(name: str, sizes: Sizes) -> results.Entry:
    # An installed package has its bytecode, so compiling is no part of any start-up.
    compileall.compile_dir(Path(tpu_pools.__file__).parent, quiet=1)
    began, runs = time.monotonic(), {}
    with Sandbox(timings=sizes.timings) as box:
        for run, figures in BENCHMARKS[name](box, sizes):
            runs[run] = {key: round(value, 4) for key, value in figures.items()}
            print(f"{name}: {run}: {runs[run]}", flush=True)
    print(f"{name} took {time.monotonic() - began:.0f} s", flush=True)
    date = datetime.now(UTC).date().isoformat()
    return {"date": date, "machine": _machine(), "programs": _programs(), "runs": runs}


def _machine() -> str:
    memory = psutil.virtual_memory().total / 2**30
    return f"{os.cpu_count()} cores, {memory:.0f} GiB, {platform.system()} on {platform.machine()}"


def _programs() -> str:
    env = os.environ | {"PATH": toolchain.search_path(), "PULUMI_SKIP_UPDATE_CHECK": "true"}
    pulumi = subprocess.check_output(["pulumi", "version"], env=env, text=True).strip()
    versions = [f"Python {platform.python_version()}", f"Pulumi {pulumi.removeprefix('v')}"]
    installed = tofu_bin().parent / "conda-meta"
    # Each of these files is named `package-version-build.json`.
    for package in ("opentofu", "terraform-provider-google"):
        versions += [" ".join(f.stem.rsplit("-", 2)[:2]) for f in installed.glob(f"{package}-*")]
    return ", ".join(versions)


if __name__ == "__main__":
    try:
        sys.exit(main())
    except SandboxError as error:
        sys.exit(str(error))
