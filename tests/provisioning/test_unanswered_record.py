import pytest

from tests.support.fleet import LEASES
from tests.support.specs import fixed, names
from tests.support.tap import refusal
from tests.support.virtual import virtual
from tests.support.waiting import sleep
from tpu_pools import Unavailable

pytestmark = virtual


def writes_the_record(call):
    return call.method == "POST" and call.path.endswith("/configmaps")


def writer(fleet):
    return fleet.sandbox.kube.get(f"{LEASES}/writer")["spec"].get("holderIdentity")


def test_destroy_waits_out_a_first_record_that_may_still_land(fleet, tap):
    tap.refuse(writes_the_record, 504)
    with pytest.raises(Unavailable):
        fleet.up({"a": fixed(1)}, timeout=0.2, limits={"requestTimeout": 60})
    assert writer(fleet)
    with pytest.raises(Unavailable, match="may be about to declare"):
        fleet.destroy()
    sleep(4 * 60 + 2)
    assert fleet.destroy()


def test_a_record_whose_reply_was_lost_holds_nobody_up_for_long(fleet, tap):
    async def lose_the_reply(call, forward):
        reply = await forward()
        return refusal(504) if writes_the_record(call) else reply

    tap.intercept = lose_the_reply
    fleet.up({"a": fixed(1)})
    assert (fleet.pools("RUNNING"), writer(fleet)) == (names("a", 0), None)
