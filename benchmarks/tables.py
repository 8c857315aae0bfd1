"""The figures as Markdown, each block in its marked place in the page."""

import re
from collections.abc import Iterator
from pathlib import Path

from benchmarks.meter import Figures
from benchmarks.results import Measured, Results, measured

PAGE = Path(__file__).parents[1] / "docs" / "benchmarks.md"
TOOLS = ("tpu-pools", "Terraform, best", "Terraform, default")

_BLOCK = re.compile(r"(<!--bench:(\w+)-->\n).*?(<!--/bench-->)", re.DOTALL)
_WORK = (
    ("Create {} pools", "batch", "create"),
    ("The same, with a preview", "batch", "create with preview"),
    ("Destroy {} pools", "batch", "destroy"),
    ("Create {} pools", "waves", "create"),
    ("No change to {} pools", "waves", "no-op"),
)

Rows = Iterator[list[str]]


def rewritten(page: str, results: Results) -> str:
    """The page with each block between `<!--bench:NAME-->` and `<!--/bench-->` renewed."""
    runs = measured(results)
    blocks = {
        "speed": _table(_speed(runs)),
        "leaks": _table(_leaks(runs)),
        "load": _table(_load(runs)),
        "replays": _table(_replays(runs["traces"])),
        "install": _table(_install(runs["install"])),
        "conditions": _conditions(results),
    }
    return _BLOCK.sub(lambda found: f"{found[1]}{blocks[found[2]]}\n\n{found[3]}", page)


def races(runs: Measured) -> Iterator[tuple[str, float, list[Figures | None]]]:
    """Each piece of timed work: its title, its floor, and the run of each of `TOOLS`."""
    for title, benchmark, run in _WORK:
        ours, peer = runs[benchmark][run], runs[f"{benchmark}-terraform"]
        theirs = (peer.get(f"{run}, {parallelism}") for parallelism in ("best", "default"))
        yield title.format(ours["pools"]), ours["floor"], [ours, *theirs]


def _speed(runs: Measured) -> Rows:
    yield ["Wall time (GKE requests)", "Floor", *TOOLS]
    for title, floor, tools in races(runs):
        cells = (f"{_amount(it['seconds'])} s ({it['requests']:,})" if it else "" for it in tools)
        yield [title, f"{floor:g} s", *cells]


def _leaks(runs: Measured) -> Rows:
    def cell(run: Figures) -> str:
        failed = [step for step in ("rerun", "destroy") if run[f"{step}_failed"]]
        return "; ".join([f"{run['leaked']} of {run['pools']}", *(f"{it} fails" for it in failed)])

    yield ["Pools leaked after", *TOOLS]
    for title, benchmark in (("SIGKILL", "kill"), ("Lost replies", "lost-reply")):
        yield [title, *(cell(runs[benchmark][tool]) for tool in TOOLS)]


def _load(runs: Measured) -> Rows:
    lease, idle = runs["acquire"]["idle slice"], runs["idle"]["autoscaler"]
    plan = runs["planning"]["preempting"]
    yield ["Work", "Measured"]
    yield [
        "`acquire` of an idle slice",
        f"Median {1000 * lease['p50']:.0f} ms, p95 {1000 * lease['p95']:.0f} ms",
    ]
    yield [
        "Idle autoscaler, beside {nodes:,} nodes and {pods:,} pods".format_map(idle),
        f"{idle['cpu']:.2f} CPU s and {idle['traffic']:.1f} MB read a minute; "
        f"{idle['megabytes']:.0f} MB of memory",
    ]
    yield [
        "One plan for {slices:,} slices, {pods:,} pods and {asks:,} waiters".format_map(plan),
        f"{plan['seconds']:.2f} CPU s",
    ]


def _replays(runs: dict[str, Figures]) -> Rows:
    def ample(run: Figures) -> str:
        idle = run["idle_chip_hours"] / run["used_chip_hours"]
        return f"{idle:.1%} idle, {_amount(run['mean_wait'])} s"

    def scarce(run: Figures) -> str:
        return f"{run['mean_wait'] / 3600:.2f} h (longest {run['max_wait'] / 3600:.1f} h)"

    traces = dict.fromkeys(name.partition(", ")[0] for name in runs)
    yield ["Idle time, mean wait", *traces]
    for title, fleet, cell in (
        ("Fixed at the peak", "fixed", ample),
        ("`demand` set", "demand", ample),
        ("Scarce, tpu-pools", "scarce", scarce),
        ("Scarce, ideal", "ideal", scarce),
    ):
        yield [title, *(cell(runs[f"{trace}, {fleet}"]) for trace in traces)]


def _install(runs: dict[str, Figures]) -> Rows:
    yield ["Install", "Distributions", "Without bytecode"]
    for name, title in (("light", "Light, for a job"), ("full", "Full")):
        yield [title, str(runs[name]["distributions"]), f"{runs[name]['megabytes']:.0f} MB"]


def _conditions(results: Results) -> str:
    distinct = sorted({(it["date"], it["machine"], it["programs"]) for it in results.values()})
    return "\n".join("\nMeasured on {}: {}; {}.".format(*each) for each in distinct)


def _table(rows: Rows) -> str:
    header, *body = (f"| {' | '.join(cells)} |" for cells in rows)
    return "\n".join(["", header, "|---" * (header.count("|") - 1) + "|", *body])


def _amount(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"
