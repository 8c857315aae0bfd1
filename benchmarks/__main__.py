"""Run benchmarks, merge their figures into the results, and rewrite the tables and the plot."""

import argparse
import compileall
import os
import platform
import subprocess
import sys
import tempfile
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import tpu_pools
from benchmarks import leaks, load, planning, plot, replays, results, speed, tables
from benchmarks.meter import BenchmarkError, Figures
from benchmarks.sizes import FULL, QUICK, Sizes
from benchmarks.tools import tofu_bin
from tests.support.project import ROOT
from tpu_sandbox import Sandbox, SandboxError, toolchain

BENCHMARKS: dict[str, Callable[[Sandbox, Sizes], speed.Runs]] = {
    "kill": leaks.killed,
    "lost-reply": leaks.lost_replies,
    "batch": speed.batch,
    "batch-terraform": speed.batch_terraform,
    "waves": speed.waves,
    "waves-terraform": speed.waves_terraform,
    "acquire": speed.acquire,
    "autoscale": speed.autoscale,
    "scale": speed.scale,
    "slow-batch": speed.slow_batch,
    "load": load.load,
    "largest": load.largest,
    "planning": planning.planning,
    "agreement": replays.agreement,
    "traces": replays.traces,
    "scarce": replays.scarce,
}
PAGE = ROOT / "docs" / "benchmarks.md"


def main() -> int:
    options = _options()
    out = options.out or (Path(tempfile.mkdtemp(prefix="bench-")) if options.quick else None)
    stored, page = (out or ROOT / "benchmarks") / "results.json", (out or PAGE.parent) / PAGE.name
    tables.split(PAGE.read_text())
    stored.parent.mkdir(parents=True, exist_ok=True)
    failed = []
    sizes = replace(QUICK if options.quick else FULL, traces=options.traces)
    for name in [] if options.redraw else options.names or BENCHMARKS:
        if name in ("traces", "scarce") and not sizes.traces:
            print(f"{name} is left out, and its stored figures are unchanged: give --traces DIR")
            continue
        try:
            repeats = [_run(name, sizes) for _ in range(options.repeats)]
        except (BenchmarkError, SandboxError, AssertionError) as error:
            print(f"{name} failed, and its stored figures are unchanged: {error}", file=sys.stderr)
            failed.append(name)
            continue
        known = results.load(stored)
        known.pop(name, None)
        without = tables.target_rows(results.measured(known))
        known[name] = results.entry(repeats, _programs())
        known = {each: known[each] for each in BENCHMARKS if each in known}
        results.save(stored, known)
        _publish(known, page)
        for row in tables.target_rows(results.measured(known)):
            if row not in without:
                print("  target", tables.line(row), flush=True)
    if options.redraw:
        _publish(results.load(stored), page)
    print(f"Failed: {', '.join(failed)}" if failed else f"The results are in {page}")
    return 1 if failed else 0


def _options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    names = ", ".join(BENCHMARKS)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"default: all of {names}")
    parser.add_argument("--repeats", type=int, default=1, help="report the median of so many")
    parser.add_argument("--quick", action="store_true", help="tiny sizes, into a scratch folder")
    parser.add_argument("--out", type=Path, help="write to this folder, not to the repository")
    parser.add_argument("--redraw", action="store_true", help="only rewrite the tables and plot")
    parser.add_argument(
        "--traces", type=lambda it: Path(it).resolve(), help="see docs/benchmarks.md"
    )
    options = parser.parse_args()
    for name in replays.PEAKS if options.traces else ():
        if not (options.traces / f"{name}.csv").is_file():
            parser.error(f"--traces {options.traces} has no {name}.csv; see docs/benchmarks.md")
    if unknown := [name for name in options.names if name not in BENCHMARKS]:
        parser.error(f"there is no benchmark {unknown[0]!r}; choose from {names}")
    if options.repeats < 1:
        parser.error(f"--repeats is {options.repeats}; give 1 or more")
    if sys.platform != "linux":
        parser.error("memory is read from /proc, so run this on Linux")
    return options


def _run(name: str, sizes: Sizes) -> dict[str, Figures]:
    # An installed package has its bytecode, so compiling is no part of any start-up.
    compileall.compile_dir(Path(tpu_pools.__file__).parent, quiet=1)
    runs = {}
    with Sandbox(timings=sizes.timings) as box:
        for run, figures in BENCHMARKS[name](box, sizes):
            print(tables.line(tables.run_row(name, run, figures)), flush=True)
            runs[run] = figures
    return runs


def _publish(known: results.Results, page: Path) -> None:
    picture = page.with_suffix(".svg")
    drawn = plot.draw(results.measured(known), picture)
    page.write_text(tables.rewritten(PAGE.read_text(), known, picture.name if drawn else None))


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
    except (BenchmarkError, SandboxError) as error:
        sys.exit(str(error))
