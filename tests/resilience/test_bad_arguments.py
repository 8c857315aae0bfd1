"""A bad argument is refused at once, not after an outage has been waited out."""

import pytest

from tests.support.stage import staged
from tpu_pools import AsyncFleetClient, SpecError


@pytest.mark.parametrize(
    "call",
    [
        lambda client: client.create_pools_to("a", 1, owner=3),
        lambda client: client.delete_pools_above("a", 1, ttl="soon"),
        lambda client: client.unpin("a", owner=3),
        lambda client: client.freeze(reason="incident", only="some"),
        lambda client: client.cancel("a", holder=""),
        lambda client: client.drain(3),
        lambda client: client.replace("pool", force="no"),
    ],
)
@staged
async def test_it_is_refused_before_any_request(stage, call):
    process = stage.process("script")
    with pytest.raises(SpecError):
        await call(AsyncFleetClient.over(process.provisioner))
    assert not process.requests
