"""Creating and destroying pools, with each tool."""

import math
from functools import partial

from benchmarks.meter import BenchmarkError, Figures, Runs, Start, measure
from benchmarks.sizes import Sizes
from benchmarks.tools import DEFAULT_PARALLELISM, Ours, Terraform, fixed_sets
from tpu_sandbox import Sandbox

_SETS = 16


def batch(box: Sandbox, sizes: Sizes) -> Runs:
    sets = fixed_sets(sizes.batch, _SETS)
    ours = Ours(box).declare(sets)
    yield "create", _create(box, sizes.batch, ours.up)
    yield "destroy", _destroy(box, sizes.batch, ours.destroy)
    box.reset()
    with_preview = partial(Ours(box).declare(sets).up, preview=True)
    yield "create with preview", _create(box, sizes.batch, with_preview)


def batch_terraform(box: Sandbox, sizes: Sizes) -> Runs:
    for name, parallelism in (("best", sizes.batch), ("default", DEFAULT_PARALLELISM)):
        box.reset()
        peer = Terraform(box, sizes.batch, parallelism)
        yield f"create, {name}", _create(box, sizes.batch, peer.up)
        yield f"destroy, {name}", _destroy(box, sizes.batch, peer.destroy)


def waves(box: Sandbox, sizes: Sizes) -> Runs:
    box.gke.operation_cap = sizes.at_once
    ours = Ours(box).declare(fixed_sets(sizes.waves), operations=sizes.at_once)
    yield "create", _create(box, sizes.waves, ours.up)
    yield "no-op", _no_op(box, sizes.waves, ours.up)


def waves_terraform(box: Sandbox, sizes: Sizes) -> Runs:
    """The create is not run at the default parallelism, where it would take over 17 minutes."""
    box.gke.operation_cap = sizes.at_once
    peer = Terraform(box, sizes.waves, sizes.at_once)
    yield "create, best", _create(box, sizes.waves, peer.up)
    yield "no-op, best", _no_op(box, sizes.waves, peer.up)
    peer.parallelism = DEFAULT_PARALLELISM
    yield "no-op, default", _no_op(box, sizes.waves, peer.up)


def _create(box: Sandbox, pools: int, start: Start) -> Figures:
    floor = math.ceil(pools / box.gke.operation_cap) * box.gke.timings.create
    return measure(box, start, leaves=pools) | {"pools": pools, "floor": floor}


def _destroy(box: Sandbox, pools: int, start: Start) -> Figures:
    return measure(box, start, leaves=0) | {"pools": pools, "floor": box.gke.timings.delete}


def _no_op(box: Sandbox, pools: int, start: Start) -> Figures:
    figures = measure(box, start, leaves=pools)
    if writes := box.gke.writes():
        raise BenchmarkError(f"there should have been nothing to do, but GKE got {writes[0]}")
    return figures | {"pools": pools, "floor": 0}
