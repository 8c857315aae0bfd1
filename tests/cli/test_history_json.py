"""`history --json`, which also names what was running when its period began."""

import json
from datetime import UTC, datetime

from tests.support.command import naming, run
from tests.support.specs import fixed
from tpu_pools import AsyncFleetClient


def test_one_read_gives_both_the_events_and_what_was_already_running(fleet, sandbox, monkeypatch):
    def since(when):
        return json.loads(run("history", "--json", "--since", when, *naming(sandbox)).out)

    def counted(*args, **keywords):
        reads.append(keywords)
        return history(*args, **keywords)

    fleet.up({"a": fixed(1)})
    reads, history = [], AsyncFleetClient.history
    monkeypatch.setattr(AsyncFleetClient, "history", counted)

    whole = since("1h")
    assert "created" in {it["kind"] for it in whole["events"]}
    assert whole["open"] == []
    assert max(it["time"] for it in whole["events"]) <= whole["until"]

    later = since(datetime.fromtimestamp(whole["until"] + 3600, UTC).isoformat())
    assert (later["events"], {it["pool"] for it in later["open"]}) == ([], fleet.pools())
    assert len(reads) == 2
