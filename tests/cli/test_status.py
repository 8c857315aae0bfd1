import io
import json
import re
import signal
from xml.etree import ElementTree

import pytest
from rich.console import Console
from rich.text import Text

from tests.support import specs
from tests.support.command import naming, run, started
from tests.support.project import ROOT
from tests.support.statuses import fleet_status, pool, pool_set, screen
from tests.support.waiting import eventually
from tpu_pools import HistoryEvent
from tpu_pools.cli.history import _show
from tpu_pools.cli.status import _fitted
from tpu_pools.cli.status_view import StatusView
from tpu_pools.report.status import RequestStatus, ReservationStatus

NASTY = "[/red]:fire:\x1b[2J\x9b\u202e\n"
SPELT = r"[/red]:fire:\x1b[2J\x9b\u202e\n"


def test_it_shows_a_live_fleet(fleet, sandbox):
    fleet.up({"train": specs.fixed(3)})
    fleet.client().acquire("train", holder="[bold]run")
    sandbox.gke.break_pool(specs.name("train", 2), message="[/x] went \x1b[31mwrong")
    sandbox.gke.preempt(specs.name("train", 2), hosts=1)
    sandbox.gke.clear_log()

    status, out, _ = run("status", *naming(sandbox))
    assert status == 0
    assert "train v6e-8 3 2 0 1 1 1 16 43 22" in " ".join(out.split())
    assert "●○x" in out
    assert "[/x] went" in out
    assert "\x1b" not in out
    train = json.loads(run("status", "--json", *naming(sandbox)).out)["sets"]["train"]
    assert [each["holder"] for each in train["pools"]] == ["[bold]run", None, None]
    assert sandbox.gke.writes() == []


def test_a_missing_fleet_is_status_1(sandbox):
    status, out, err = run("status", *naming(sandbox))
    assert (status, out, err.count("\n")) == (1, "", 1)


def test_a_watch_follows_changes_and_outlasts_an_outage(fleet, sandbox, tmp_path):
    fleet.up({"train": specs.fixed(1)})
    log = tmp_path / "log"
    words = ("status", "--watch", "--json", "--interval", "0.1s", *naming(sandbox))
    with started(*words, log=log) as watch:
        eventually(lambda: '"held": 0' in log.read_text())
        with sandbox.kube.down():
            eventually(lambda: "warning: " in log.read_text())
        fleet.client().acquire("train", holder="run")
        eventually(lambda: '"held": 1' in log.read_text())
        watch.send_signal(signal.SIGINT)
        watch.wait(60)
    assert json.loads(log.read_text().splitlines()[0])["fleet"] == specs.FLEET
    assert "Traceback" not in log.read_text()


def test_500_pools_get_one_cell_each_within_80_columns():
    pools = [pool(f"p-{i}", lease="held" if i % 5 else "free") for i in range(500)]
    text = screen(fleet_status(pool_set("sweeps", pools)))
    cells = text[: text.index("● held")]
    assert (cells.count("●"), cells.count("○")) == (400, 100)
    assert max(map(len, text.splitlines())) <= 80
    assert len(text.splitlines()) <= 24


@pytest.mark.parametrize("encoding", ["utf-8", "ascii"])
def test_every_state_has_its_own_symbol_without_colour(encoding):
    pools = [pool(phase, phase=phase) for phase in ("creating", "failed", "degraded", "deleting")]
    pools += [pool("a"), pool("b", drained=True), pool("c", lease="held")]
    pools += [pool("d", lease="held", retained=True)]
    budgets = {"p/us-east5-a/big": ReservationStatus(budget=64, used=32, others=None)}
    status = fleet_status(pool_set("s", pools, target=8), reservations=budgets)
    text = screen(status, encoding=encoding)
    assert len(set(re.search(r"^s  (\S{9}) ", text, re.MULTILINE)[1])) == 9
    assert "32 of 64 chips" in text


@pytest.mark.parametrize("width", [40, 50, 60, 80])
def test_a_narrow_terminal_drops_columns_and_cuts_no_figure(width):
    each = pool_set("n" * 63, [pool("p")], shape="v5litepod-256", price_per_hour=123456.0)
    text = screen(fleet_status(each), width)
    assert re.search(r"^n+ .* 123,456( |$)", text, re.MULTILINE)
    assert "…" not in text


def test_like_troubles_are_told_once_and_long_lists_are_cut():
    failed = [
        pool(f"f-{i}", phase="failed", reason="stockout", next_step=f"replace f-{i}")
        for i in range(40)
    ]
    kept = [pool(f"k-{i}", reason=f"held by job-{i}", next_step="wait") for i in range(9)]
    status = fleet_status(pool_set("s", kept + failed))
    text = " ".join(screen(status).split())
    assert "attention f-0 and 39 more: stockout k-0: held by job-0" in text
    assert "and 4 more; --all has the next steps" in text
    assert all(
        word in screen(status, everything=True) for word in ("job-8", "f-39", "replace POOL")
    )


def test_other_peoples_text_is_neither_markup_nor_an_escape():
    request = RequestStatus(holder=NASTY, waiting=True, min=1, max=1, priority=0, age=1)
    pools = [pool("p", reason=NASTY, next_step=NASTY)]
    each = pool_set("s", pools, why=NASTY, problems=[NASTY], target=2, requests=[request])
    text = screen(fleet_status(each, warnings=[NASTY]), width=200, everything=True)
    assert text.count(SPELT) == 6
    assert text.replace("\n", "").isprintable()


def test_the_picture_in_the_docs_fetches_nothing():
    svg = (ROOT / "docs/status.svg").read_text()
    assert "pretrain" in "".join(ElementTree.fromstring(svg).itertext())
    assert re.findall(r"https?://[^\"]*|url\([^#]", svg) == ["http://www.w3.org/2000/svg"]


PARAGRAPH = "stockout on spot/us-east5-b: " + "The zone does not have enough resources. " * 9


def test_in_an_incident_problems_come_first_and_a_short_screen_says_what_it_lacks():
    sets = [pool_set(f"s{i}", [pool("p")], target=2, problems=[PARAGRAPH]) for i in range(9)]
    out = Console(file=io.StringIO(), width=80, height=24, color_system=None)
    out.print(_fitted(out, StatusView(fleet_status(*sets))))
    lines = [line.strip() for line in out.file.getvalue().splitlines()]
    assert (len(lines), lines[3]) == (24, "Needs attention")
    assert [line[:27] for line in lines[4:10]] == [
        f"s{i} has 1 of 2: stockout on " for i in range(6)
    ]
    assert re.match(r"\d+ more lines", lines[-1])


@pytest.mark.parametrize(("terminal", "width"), [("1", 80), ("0", 200)])
def test_history_has_a_line_for_each_event(capsys, monkeypatch, terminal, width):
    for key, value in {"TTY_COMPATIBLE": terminal, "COLUMNS": "80", "TERM": "xterm"}.items():
        monkeypatch.setenv(key, value)
    _show([HistoryEvent(0, "failed", "a", "a-0", actor="me", reason=PARAGRAPH)] * 115)
    lines = Text.from_ansi(capsys.readouterr().out).plain.splitlines()
    assert (len(lines), len(lines[0]) <= width) == (115, True)
    assert re.search(r"failed +a-0: stockout on spot.*…, by me$", lines[0])
