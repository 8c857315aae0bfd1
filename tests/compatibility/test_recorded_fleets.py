"""Every later release must open the fleets that earlier ones left behind."""

import pytest

from tests.compatibility.recording import HERE, HOLDER, newest_format, restore


def test_the_newest_format_has_been_recorded():
    assert (HERE / f"format-{newest_format()}").is_dir()


@pytest.mark.parametrize("folder", sorted(HERE.glob("format-*")), ids=lambda folder: folder.name)
def test_a_recorded_fleet_opens_unchanged_keeps_its_holder_and_can_be_destroyed(
    folder, sandbox, project, fleet
):
    restore(folder, project)
    client = fleet.client()

    project.preview("--expect-no-changes")
    sets = client.reconcile().sets
    assert sandbox.gke.writes() == []
    # Each Lease learns which incarnation of its pool it is for, once.
    changed = (it for it in sandbox.kube.writes() if it.resource == "configmaps")
    assert {write.name for write in changed} <= {"ledger"}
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

    client.thaw()
    assert HOLDER in project.destroy(ok=False)
    assert fleet.pools() == {held.name}

    assert client.release("train", holder=HOLDER) == [held.name]
    project.destroy()
    assert fleet.pools() == set()
    assert fleet.config_maps() == {"ledger"}
