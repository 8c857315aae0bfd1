"""`tpu-pools simulate`."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from rich.text import Text

from tpu_pools.cli.output import AsJson, console, inert, print_json, table
from tpu_pools.errors import SpecError

if TYPE_CHECKING:
    from tpu_pools.replay.outcome import Outcome

_Runs = Sequence[tuple[Mapping[str, str], "Outcome"]]
_PICTURES = (".svg", ".png", ".pdf")


def simulate(
    stack: Annotated[str, typer.Option("--stack", "-s", metavar="NAME", help="Whose config.")],
    jobs: Annotated[Path, typer.Option(metavar="FILE", help="CSV, or from `history --json`.")],
    cwd: Annotated[Path, typer.Option(metavar="DIR", help="The Pulumi project.")] = Path(),
    create_time: Annotated[str, typer.Option(metavar="TIME", help="Of one pool.")] = "5m",
    delete_time: Annotated[str, typer.Option(metavar="TIME", help="Of one pool.")] = "2m",
    vary: Annotated[
        list[str] | None, typer.Option(metavar="PATH=A,B", help="A run for each value of a key.")
    ] = None,
    plot: Annotated[Path | None, typer.Option(metavar="FILE", help="Waits against idle.")] = None,
    as_json: AsJson = False,
) -> None:
    """Replay jobs through the planner, to see what a config would cost. Needs no cluster."""
    from rich.progress import Progress

    from tpu_pools.client import arguments
    from tpu_pools.replay.cloud import Timings
    from tpu_pools.replay.job import fitted
    from tpu_pools.replay.jobs_file import read_jobs
    from tpu_pools.replay.run import replay
    from tpu_pools.replay.variants import variants
    from tpu_pools.resources.stack_file import StackFile
    from tpu_pools.spec.stack import parse_stack_config

    create = arguments.duration("--create-time", create_time)
    timings = Timings(create, arguments.duration("--delete-time", delete_time))
    fleet, _ = parse_stack_config(StackFile.find(stack, cwd).readable())
    fleets, trace = variants(fleet, vary or ()), read_jobs(jobs)
    for _settings, each in fleets:
        fitted(trace, each)
    if plot:
        _check_plot(plot)
    runs: list[tuple[Mapping[str, str], Outcome]] = []
    screen = console(stderr=True)
    with Progress(console=screen, transient=True, disable=not screen.is_terminal) as progress:
        task = progress.add_task("Replaying", total=len(trace) * len(fleets))

        def advance(done: int) -> None:
            progress.update(task, completed=len(runs) * len(trace) + done)

        for settings, each in fleets:
            runs.append((settings, replay(each, trace, timings, advance)))
    if as_json:
        print_json({"runs": [{"settings": settings, **asdict(it)} for settings, it in runs]})
    else:
        _show(runs)
    if plot:
        _draw(runs, plot)


def _check_plot(path: Path) -> None:
    if path.suffix.lower() not in _PICTURES or not path.parent.is_dir() or path.is_dir():
        fix = f"name a file in a folder that exists, ending in {', '.join(_PICTURES)}"
        raise SpecError.at("--plot", f"{path} cannot be written; {fix}")
    if find_spec("matplotlib") is None:
        raise SpecError.at("--plot", "needs matplotlib; install it, or this package's extra `plot`")


def _label(settings: Mapping[str, str]) -> str:
    return inert(", ".join(settings.values())) or "as declared"


def _title(runs: _Runs) -> str:
    return inert(", ".join(path.rpartition(".")[2] for path in runs[0][0]))


def _show(runs: _Runs) -> None:
    from tpu_pools.spec.durations import format_duration

    numbers = ("USED", "IDLE", "COST", "WAIT", "P95", "MAX", "CREATES", "PREEMPTED")
    rows = table("", *numbers, numbers=numbers)
    for settings, it in runs:
        rows.add_row(
            Text(_label(settings), "bold"),
            f"{it.used_chip_hours:,.0f}",
            Text(f"{it.idle_chip_hours:,.0f}", "yellow"),
            f"${it.cost:,.0f}",
            *(format_duration(round(wait)) for wait in (it.mean_wait, it.p95_wait, it.max_wait)),
            f"{it.creates:,}",
            f"{it.preemptions:,}",
        )
    if title := _title(runs):
        console().print(Text(f"By {title}", "bold"))
    console().print(rows)
    console().print(Text("USED and IDLE are chip-hours. WAIT is a job's mean.", "dim"))


def _draw(runs: _Runs, path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(layout="constrained")
    axes = figure.subplots()
    points = [(it.idle_chip_hours, it.mean_wait / 60) for _, it in runs]
    axes.scatter([x for x, _ in points], [y for _, y in points], clip_on=False)
    for (settings, _), point in zip(runs, points, strict=True):
        axes.annotate(_label(settings), point, (5, 5), textcoords="offset points", parse_math=False)
    axes.set_title(_title(runs), parse_math=False)
    axes.margins(0.25)
    axes.set(xlabel="Idle chip-hours", ylabel="Mean wait, minutes", xlim=(0, None), ylim=(0, None))
    try:
        figure.savefig(path)
    except OSError as error:
        raise SpecError.at("--plot", f"{path} cannot be written: {error.strerror}") from None
