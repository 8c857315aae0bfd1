"""Statuses written out directly, for states and sizes that are slow to bring about."""

import io

from rich.console import Console

from tpu_pools.cli.status_view import StatusView
from tpu_pools.report.status import FleetStatus, PoolStatus, SetStatus


def pool(name, **fields):
    base = {"phase": "ready", "lease": "free", "holder": None, "zone": "us-east5-b"}
    base |= {"capacity": "spot", "hosts": 4, "hosts_ready": 4, "chips": 16, "price_per_hour": 43.2}
    base |= {"retained": False, "drained": False, "reason": None, "next_step": None}
    return PoolStatus(name=name, **base | fields)


def pool_set(name, pools, **fields):
    running = [each for each in pools if each.phase in ("ready", "degraded")]
    idle = sum(each.idle for each in pools)
    base = {"shape": "v6e-16", "removed": False, "min": 0, "max": 500, "target": len(pools)}
    base |= {"why": f"fixed {len(pools)}", "pin_floor": None, "pin_ceiling": None}
    base |= {p: sum(each.phase == p for each in pools) for p in ("ready", "creating", "failed")}
    base |= {"running": len(running), "idle": idle, "held": len(running) - idle}
    base |= {"chips": 16 * len(running), "price_per_hour": 43.2 * len(running)}
    base |= {"idle_chips": 16 * idle, "idle_price_per_hour": 43.2 * idle}
    base |= {"problems": [], "retry_in": None, "requests": []}
    return SetStatus(name=name, pools=pools, **base | fields)


def fleet_status(*sets, **fields):
    base = {"fleet": "prod", "cluster": "projects/acme-ml/locations/us-east5/clusters/training"}
    base |= {"time": 0.0, "closing": False, "prices_as_of": "2026-10-04"}
    base |= {"reservations": {}, "warnings": []}
    return FleetStatus(sets={each.name: each for each in sets}, **base | fields)


def screen(status, width=80, everything=False, encoding="utf-8"):
    file = io.TextIOWrapper(io.BytesIO(), encoding=encoding, write_through=True)
    Console(file=file, width=width, color_system=None).print(StatusView(status, everything))
    return file.buffer.getvalue().decode(encoding)
