"""The results as Markdown, and their place in the docs."""

from collections import defaultdict
from collections.abc import Iterable, Sequence

from benchmarks.meter import BenchmarkError, Figures
from benchmarks.results import Measured, Results, measured
from benchmarks.targets import TARGETS, amount

BEGIN, END = "<!-- results: written by `make bench` -->", "<!-- end of results -->"

_COLUMNS = {"seconds": "s", "requests": "", "megabytes": "MB", "largest": "MB"}
_DETAILS = {
    "pools": "{:,.0f} pools",
    "floor": "floor {:g} s",
    "pods": "{:,.0f} pods",
    "pod_bytes": "{:,.0f} bytes a pod",
    "snapshot": "snapshot {:.2f} s",
    "plan": "plan {:.3f} s",
    "holders": "{:.0f} holders",
    "each": "{:.1f} requests to Kubernetes each",
    "waiters": "{:,.0f} waiters",
    "hand_over": "{:.2f} CPU s",
    "answers": "{:.0f} answers written",
    "first": "first call {:.3f} s",
    "p50": "p50 {:.3f} s",
    "p95": "p95 {:.3f} s",
    "fastest": "fastest {:.2f} s",
    "slowest": "slowest {:.2f} s",
    "history": "all history {:.2f} s",
    "usage": "all usage {:.2f} s",
    "page": "a page of {:.1f} MB",
    "stored": "{:.1f} MB stored",
    "traffic": "a minute: {:,.2f} MB",
    "cpu": "{:.2f} CPU s",
    "reads": "{:,.0f} reads",
    "writes": "{:,.0f} writes",
}


def target_rows(runs: Measured) -> list[list[str]]:
    """The rows of the targets that these runs are enough for."""
    return [
        [t.work, t.target, amount(s.limit, s.unit), amount(s.value, s.unit), s.verdict]
        for t in TARGETS
        if (s := t.score(runs))
    ]


def run_row(benchmark: str, run: str, figures: Figures) -> list[str]:
    if "leaked" in figures:
        ends = ("fails" if figures[f"{c}_failed"] else "succeeds" for c in ("rerun", "destroy"))
        leaked = f"{figures['leaked']:.0f} of {figures['pools']:.0f}"
        return [f"`{benchmark}`", run, amount(figures["struck"]), *ends, leaked]
    if "creates" in figures:
        used, idle = figures["used_chip_hours"], figures["idle_chip_hours"]
        waits = (_wait(figures.get(key)) for key in ("mean_wait", "p95_wait", "max_wait"))
        cpu = amount(figures["processor"], "s") if "processor" in figures else ""
        hours = amount(used), f"{amount(idle)} ({idle / used:.1%})"
        return [run, *hours, *waits, amount(figures["creates"]), cpu]
    cells = (amount(figures[key], unit) if key in figures else "" for key, unit in _COLUMNS.items())
    details = (form.format(figures[key]) for key, form in _DETAILS.items() if key in figures)
    return [f"`{benchmark}`", run, *cells, ", ".join(details)]


def _wait(seconds: float | None) -> str:
    if seconds is None:
        return ""
    return amount(seconds, "s") if seconds < 3600 else amount(seconds / 3600, "h")


def line(cells: Iterable[str]) -> str:
    return f"| {' | '.join(cells)} |"


def split(page: str) -> tuple[str, str]:
    """What comes before the results, and what after."""
    before, _, rest = page.partition(BEGIN)
    _, found, after = rest.partition(END)
    if not found:
        raise BenchmarkError(f"docs/benchmarks.md needs the line {BEGIN} and then {END}")
    return before, after


def rewritten(page: str, results: Results, plot: str | None) -> str:
    runs = measured(results)
    timed: list[list[str]] = []
    faults: list[list[str]] = []
    replays: list[list[str]] = []
    for benchmark, each in runs.items():
        for run, figures in each.items():
            rows = faults if "leaked" in figures else replays if "creates" in figures else timed
            rows.append(run_row(benchmark, run, figures))
    parts = [
        f"![Wall time, requests and memory of tpu-pools and Terraform]({plot})" if plot else "",
        _table("Targets", "Work|At most|Which is|Measured|Result", target_rows(runs)),
        _table("Leaks", "Fault|Tool|Creates struck|Next run|Destroy|Pools leaked", faults),
        _table(
            "Replays",
            "Jobs and setting|Used chip-hours|Idle chip-hours|Mean wait|p95|Longest|Creates|CPU",
            replays,
        ),
        _table(
            "Every run",
            "Benchmark|Run|Wall time|GKE requests|Peak memory|Largest process|Details",
            timed,
        ),
        _table("Conditions", "Benchmarks|Date|Machine|Programs|Repeats", _conditions(results)),
    ]
    before, after = split(page)
    return before + "\n\n".join([BEGIN, *filter(None, parts), END]) + after


def _table(title: str, header: str, rows: Sequence[Sequence[str]]) -> str:
    names = header.split("|")
    lines = [f"## {title}", "", line(names), "|---" * len(names) + "|", *map(line, rows)]
    return "\n".join(lines) if rows else ""


def _conditions(results: Results) -> list[list[str]]:
    alike = defaultdict(list)
    for name, entry in results.items():
        conditions = tuple(str(entry[key]) for key in ("date", "machine", "programs", "repeats"))
        alike[conditions].append(f"`{name}`")
    return [[", ".join(names), *conditions] for conditions, names in alike.items()]
