"""`tpu-pools report`."""

from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from tpu_pools.cli.fleet_options import FleetOptions, shared_options, with_cloud
from tpu_pools.cli.options import option
from tpu_pools.cli.output import say
from tpu_pools.errors import SpecError

if TYPE_CHECKING:
    from tpu_pools.report.page.past import Past


@shared_options
def report(
    options: FleetOptions,
    since: Annotated[str, option("TIME", "As in 12h, 30d or a date.")] = "7d",
    out: Annotated[Path, option("FILE", "The file to write.")] = Path("report.html"),
) -> None:
    """Write an HTML page of events, reservation use and spending.

    The page has no script and loads nothing. Needs the extra `plot`.
    """
    from tpu_pools.client import arguments, history

    check_picture("--out", out, (".html",))
    start = arguments.since("--since", since)
    past = with_cloud(*options.or_selected().resolve(), lambda cloud: history.past(cloud, start))
    write_page("--out", out, past)
    say(f"Wrote {out}.")


def check_picture(flag: str, path: Path, suffixes: Sequence[str]) -> None:
    """Refuse a path that cannot be written, or an install without the extra `plot`."""
    if path.suffix.lower() not in suffixes or not path.parent.is_dir() or path.is_dir():
        fix = f"name a file in a folder that exists, ending in {', '.join(suffixes)}"
        raise SpecError.at(flag, f"{path} cannot be written; {fix}")
    if missing := [it for it in ("matplotlib", "jinja2") if find_spec(it) is None]:
        fix = "install this package with its extra `plot`"
        raise SpecError.at(flag, f"needs {' and '.join(missing)}; {fix}")


def write_page(flag: str, path: Path, past: "Past") -> None:
    from tpu_pools.report.page.html import page

    try:
        path.write_text(page(past), encoding="utf-8", errors="replace")
    except OSError as error:
        raise SpecError.at(flag, f"{path} cannot be written: {error.strerror}") from None
