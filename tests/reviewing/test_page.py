"""The page that `report` writes."""

import re
from asyncio import sleep
from datetime import timedelta
from html.parser import HTMLParser

import pytest

from tests.replay.test_replay import SAMPLE
from tests.simulation.referee import EPOCH
from tests.support.command import naming, run
from tests.support.specs import fixed, name
from tests.support.stage import staged
from tpu_pools import HistoryEvent
from tpu_pools.client import history
from tpu_pools.model.stored.ledger import Ledger, Rate, Tracked
from tpu_pools.report.page.html import page
from tpu_pools.report.page.past import past_of

HOUR, NASTY = 3600, "<script>$x$&<svg>"


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.links, self.text = set(), [], ""
        self.feed(html)
        self.text = " ".join(self.text.split())

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.links += (it for key, it in attributes if key.endswith(("href", "src")))

    def handle_data(self, data):
        self.text += f" {data}"


async def past(stage, hours):
    return await history.past(stage.client().provisioner.cloud, timedelta(hours=hours))


@staged
async def test_it_tells_what_happened_how_full_the_reservation_was_and_who_paid(stage):
    stage.world.reserve(32, 0)
    sets = {"a": fixed(2, capacity={"reservation": "res"}), "b": fixed(1, capacity="spot")}
    await stage.up(sets, reservations={"res": {"name": "res"}})
    stage.autoscale()
    async with stage.client().acquire("a", holder=NASTY, slices=2, duration="1h"):
        await sleep(HOUR)
    stage.gke.set_stock(0)
    stage.gke.preempt(name("b", 0))
    stage.world.sync()
    await sleep(HOUR)

    whole = await past(stage, 24)
    [reservation] = whole.reservations
    assert (reservation.size, reservation.peak, round(reservation.mean)) == (32, 16, 8)
    assert (whole.last_day["spot preemption"], whole.last_day["stockout"] > 1) == (1, True)
    [life], slices = whole.spot_lives["b"]
    assert (round(life, -2), slices, len(whole.waits["a"])) == (HOUR, 1, 1)
    shown = Page(page(whole))
    assert all(it in shown.text for it in ("25% of res in use", "default 16 43", NASTY))
    assert "script" not in shown.tags
    assert all(it.startswith(("#", "data:")) for it in shown.links)

    assert (await past(stage, 0.5)).last_day["spot preemption"] == 1
    assert round((await past(stage, 1.5)).reservations[0].mean, 1) == pytest.approx(5.3)


def test_a_slice_that_is_older_than_the_history_is_drawn():
    held = Tracked("a", 0, rate=Rate("spot", 8, 1), holder="job", team="default")
    found = past_of("test", EPOCH - HOUR, [], Ledger(at=EPOCH, pools={"p": held}), {})
    assert [(it.end - it.start, it.first.chips) for it in (*found.running, *found.used)] == [
        (HOUR, 8)
    ] * 2
    assert "No usage is on record" in page(found)


def test_events_that_give_no_chips_do_not_make_a_reservation_look_unused():
    old = [
        HistoryEvent(EPOCH + at, it, "a", "p", "job") for at, it in ((0, "leased"), (9, "released"))
    ]
    new = HistoryEvent(EPOCH + 9, "leased", "a", "q", "job", capacity="reservation/res", chips=8)
    ledger = Ledger(at=EPOCH + 10, reserved=[Rate("reservation/res", 8, 1)])
    text = Page(page(past_of("test", EPOCH, [*old, new], ledger, {}))).text
    assert ("100% of res in use" in text, "Chips are counted from" in text) == (True, True)


def test_a_fleet_with_no_slice_and_one_with_many_get_a_page():
    assert "No incidents" in page(past_of("test", EPOCH - HOUR, [], Ledger(at=EPOCH), {}))
    kinds = list(enumerate(("ready", "leased", "released", "deleted")))
    events = [
        HistoryEvent(EPOCH + at, kind, "a", f"p-{pool}", "job", chips=8, capacity="spot")
        for pool in range(3001)
        for at, kind in kinds
    ]
    html = page(past_of("test", EPOCH, events, Ledger(), {}))
    assert (len(html) < 200_000, "image" in Page(html).tags) == (True, True)


def test_the_command_and_a_replay_write_it(fleet, sandbox, tmp_path):
    fleet.up({"a": fixed(1)})
    assert run("report", "--out", tmp_path / "a.html", *naming(sandbox)).status == 0
    assert name("a", 0) in Page((tmp_path / "a.html").read_text()).text
    for option, value in (("--since", "May"), ("--since", "2999-01-01"), ("--out", "a.txt")):
        result = run("report", option, value, *naming(sandbox))
        assert (result.status, f"{option}: " in result.err) == (2, True)

    cost = re.search(r"\$[0-9,]+", run(*SAMPLE, "--plot", tmp_path / "b.html").out)[0]
    assert f"Cost {cost}" in Page((tmp_path / "b.html").read_text()).text
