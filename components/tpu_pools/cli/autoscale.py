"""`tpu-pools autoscale`."""

import logging
import re
import signal
from contextlib import ExitStack
from typing import Annotated

from tpu_pools.cli.fleet_options import FleetOptions, shared_options
from tpu_pools.cli.options import option
from tpu_pools.cli.output import show_log
from tpu_pools.errors import SpecError, TpuPoolsError

log = logging.getLogger("tpu_pools")

_LOOPBACK = "127.0.0.1"


@shared_options
def autoscale(
    options: FleetOptions,
    listen: Annotated[
        str, option("HOST:PORT", "Where to serve /healthz, /readyz and /metrics. Port 0 is any.")
    ] = f"{_LOOPBACK}:0",
) -> None:
    """Keep every set at its target, and grant leases, until stopped.

    Several autoscalers can serve one fleet. SIGTERM or SIGINT ends one after the present round,
    with status 0.
    """
    import asyncio

    host, port = parse_address(listen)
    show_log(logging.INFO, "%(asctime)s %(levelname)s %(message)s")
    asyncio.run(_serve(options, host, port))


def parse_address(text: str) -> tuple[str, int]:
    parts = re.fullmatch(r"(?:([A-Za-z0-9.-]*):)?([0-9]{1,5})", text)
    if not parts or int(parts[2]) > 65535:
        raise SpecError.at(
            "--listen", f"{text!r} is not an address; write one such as {_LOOPBACK}:9090"
        )
    return parts[1] or _LOOPBACK, int(parts[2])


async def _serve(options: FleetOptions, host: str, port: int) -> None:
    import asyncio

    def stop() -> None:
        autoscaler.stop()

    # Set before the slow imports. The loop calls it only once `autoscaler` exists.
    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, stop)

    from tpu_pools.client.async_client import AsyncFleetClient
    from tpu_pools.client.autoscale import Autoscaler
    from tpu_pools.client.monitor import Monitor, serving

    fleet, cluster = options.resolve()
    client, monitor = AsyncFleetClient(fleet, cluster=cluster), Monitor()
    autoscaler = Autoscaler(client.provisioner, monitor.on_round, monitor.on_error)

    with ExitStack() as stack:
        try:
            port = stack.enter_context(serving(monitor, host, port))
        except OSError as error:
            fix = "choose another address with --listen"
            raise TpuPoolsError(
                f"cannot listen on {host}:{port}: {error.strerror}; {fix}"
            ) from None
        log.info("serving fleet %s; /healthz and /metrics are at http://%s:%d", fleet, host, port)
        async with client:
            await autoscaler.run()
    log.info("stopped")
