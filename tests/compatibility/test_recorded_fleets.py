"""Every later release must open the fleets that earlier ones left behind."""

import pytest

from tests.compatibility.recording import FORMER, HERE, HOLDER, newest_format, restore

LOG = ("ledger", "history-", "usage-")
"""Which of these a round writes depends on how long ago the recording was made."""


def test_the_newest_format_has_been_recorded():
    assert (HERE / f"format-{newest_format()}").is_dir()


@pytest.mark.parametrize("folder", sorted(HERE.glob("format-*")), ids=lambda folder: folder.name)
def test_a_recorded_fleet_opens_unchanged_keeps_its_holder_and_can_be_destroyed(
    folder, sandbox, project, fleet
):
    restore(folder, project)
    client = fleet.client()
    if folder.name != "format-1":
        assert len(client.history(FORMER, since=None)) == 500
        used = {row.key: row.used_chip_hours for row in client.usage(since="2000-01-01")}
        assert used[FORMER] == 2
        seen = fleet.run(lambda run: run.provisioner.snapshot())
        assert [bound.owner for bound in seen.pins.sets["sweeps"].bounds] == ["nightly"]
        assert [heartbeat.holder for heartbeat in seen.heartbeats] == ["autoscaler"]

    project.preview("--expect-no-changes")
    sets = client.reconcile().sets
    assert sandbox.gke.writes() == []
    # Each Lease learns which incarnation of its pool it is for, once.
    changed = (it for it in sandbox.kube.writes() if it.resource == "configmaps")
    assert all(write.name.startswith(LOG) for write in changed)
    assert all(lease["incarnation"] for lease in fleet.leases().values())
    sandbox.kube.clear_log()
    client.reconcile()
    assert sandbox.kube.writes() == []

    held, cooling, free = sets["train"].pools
    assert (held.lease, held.holder) == ("held", HOLDER)
    assert (cooling.lease, free.lease) == ("cooling", "free")
    assert [request.holder for request in sets["sweeps"].requests] == ["scheduler"]
    assert sets["sweeps"].pin_floor == 1
    (note,) = fleet.run(lambda run: run.provisioner.snapshot()).notes.failures
    assert (note.set, note.cause) == ("sweeps", "stockout")

    history, usage = client.history(since=None), client.usage(since="2000-01-01")
    if folder.name != "format-1":
        leased = [(it.kind, it.holder) for it in history if it.holder not in (None, FORMER)]
        assert leased == [("leased", HOLDER), ("leased", "finished"), ("released", "finished")]

    # A job that restarts gets its pool back, with the label that its selector needs.
    lease = client.acquire("train", holder=HOLDER, timeout=0, duration="1h")
    taint = HOLDER if folder.name == "format-3" else None
    assert (lease.pools, fleet.fences(held.name)) == ([held.name], {(HOLDER, taint)})
    lease.detach()
    assert client.history(since=None) == history
    used = {row.key: row.used_chip_hours for row in client.usage(since="2000-01-01")}
    assert all(used[row.key] >= row.used_chip_hours for row in usage if row.key != "(idle)")

    client.thaw()
    assert HOLDER in project.destroy(ok=False)
    assert fleet.pools() == {held.name}

    assert client.release("train", holder=HOLDER) == [held.name]
    project.destroy()
    assert fleet.pools() == set()
    assert fleet.config_maps() <= {"ledger"}
