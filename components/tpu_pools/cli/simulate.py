"""`tpu-pools simulate`."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from rich.text import Text

from tpu_pools.cli.fleet_options import load_stack
from tpu_pools.cli.options import option
from tpu_pools.cli.output import AsJson, console, inert, print_json, table
from tpu_pools.cli.report import check_picture, write_page
from tpu_pools.errors import SpecError
from tpu_pools.spec.durations import format_duration

if TYPE_CHECKING:
    from tpu_pools.replay.outcome import Outcome

_Runs = Sequence[tuple[Mapping[str, str], "Outcome | SpecError"]]
_PICTURES = (".svg", ".png", ".pdf", ".html")


def simulate(
    stack: Annotated[str, option("NAME", "The stack whose config to use.", "--stack", "-s")],
    jobs: Annotated[Path, option("FILE", "A CSV file, or the output of `history --json`.")],
    cwd: Annotated[
        Path, option("DIR", "A directory in the Pulumi project.", "--cwd", "-C")
    ] = Path(),
    fleet: Annotated[str | None, option("NAME", "Which fleet, if the stack has several.")] = None,
    create_time: Annotated[str, option("TIME", "How long a create takes.")] = "5m",
    delete_time: Annotated[str, option("TIME", "How long a delete takes.")] = "2m",
    vary: Annotated[
        list[str] | None,
        option("PATH=A,B", "A run for each value of a config key. Repeatable, up to 64 runs."),
    ] = None,
    column: Annotated[
        list[str] | None, option("OURS=THEIRS", "Map a column, as in duration=Elapsed. Repeatable.")
    ] = None,
    plot: Annotated[
        Path | None,
        option(
            "FILE",
            "Draw waits against idle time (.svg, .png, .pdf), or `report`'s page for one"
            " run (.html). Needs the extra `plot`.",
        ),
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Replay jobs through the planner, to see what a config would cost.

    Needs no cluster. The CSV's columns are `submit`, `duration` and `slices`, and optionally `set`,
    `priority` and `team`.
    """
    from rich.progress import Progress

    from tpu_pools.client import arguments
    from tpu_pools.replay.cloud import Timings
    from tpu_pools.replay.jobs_file import read_jobs
    from tpu_pools.replay.run import replay
    from tpu_pools.replay.story import as_past
    from tpu_pools.replay.variants import variants

    create = arguments.duration("--create-time", create_time)
    timings = Timings(create, arguments.duration("--delete-time", delete_time))
    fleets = variants(load_stack(stack, cwd, fleet=fleet)[0], vary or ())
    trace, is_page = read_jobs(jobs, column or ()), plot and plot.suffix.lower() == ".html"
    if plot:
        check_picture("--plot", plot, _PICTURES)
    if is_page and len(fleets) > 1:
        raise SpecError.at("--plot", "a page shows one run; vary nothing, or name an .svg file")
    runs: list[tuple[Mapping[str, str], Outcome | SpecError]] = []
    screen = console(stderr=True)
    with Progress(console=screen, transient=True, disable=not screen.is_terminal) as progress:
        task = progress.add_task("Replaying", total=len(trace) * len(fleets))

        def advance(done: int) -> None:
            progress.update(task, completed=len(runs) * len(trace) + done)

        for settings, each in fleets:
            try:
                runs.append((settings, replay(each, trace, timings, advance)))
            except SpecError as misfit:
                runs.append((settings, misfit))
    done = [(settings, it) for settings, it in runs if not isinstance(it, SpecError)]
    if not done:
        raise next(it for _, it in runs if isinstance(it, SpecError))
    if as_json:
        print_json({"runs": [{"settings": settings, **_data(it)} for settings, it in runs]})
    else:
        _show(runs)
    if plot and is_page:
        write_page("--plot", plot, as_past(fleets[0][1], done[0][1]))
    elif plot:
        _draw(done, plot)


def _data(run: "Outcome | SpecError") -> dict[str, object]:
    if isinstance(run, SpecError):
        return {"error": str(run.problems[0])}
    return {key: it for key, it in asdict(replace(run, events=())).items() if key != "events"}


def _label(settings: Mapping[str, str]) -> str:
    return inert(", ".join(settings.values())) or "as declared"


def _title(runs: _Runs) -> str:
    return inert(", ".join(path.rpartition(".")[2] for path in runs[0][0]))


def _show(runs: _Runs) -> None:

    numbers = ("USED", "IDLE", "COST", "WAIT", "P95", "MAX", "CREATES", "PREEMPTED")
    rows = table("", *numbers, numbers=numbers)
    notes = ["USED and IDLE are chip-hours. WAIT is a job's mean."]
    for settings, it in runs:
        if isinstance(it, SpecError):
            rows.add_row(Text(_label(settings), "bold"), *"-" * len(numbers))
            notes.append(f"With {_label(settings)}: {inert(str(it.problems[0]))}")
            continue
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
    console().print(Text("\n".join(notes), "dim"))


def _draw(runs: Sequence[tuple[Mapping[str, str], "Outcome"]], path: Path) -> None:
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
