"""Mistakes that lie between the keys of one set."""

from collections import Counter
from collections.abc import Iterator
from typing import TYPE_CHECKING

from tpu_pools.errors import Problem
from tpu_pools.spec import names
from tpu_pools.spec.catalogue import GENERATIONS
from tpu_pools.spec.durations import format_duration
from tpu_pools.spec.settings import explicit_fields, user_labels, user_taints
from tpu_pools.spec.shapes import ShapeError, resolve_shape
from tpu_pools.spec.values import show

if TYPE_CHECKING:
    from tpu_pools.spec.pool_set import PoolSet

_MAX_RESOURCE_LABELS = 59  # Of Compute's 64, GKE takes three and the fleet two.


def set_problems(spec: "PoolSet") -> Iterator[Problem]:
    try:
        resolve_shape(spec.accelerator, spec.topology, spec.machine_type)
    except ShapeError as error:
        yield Problem(error.key, str(error))
    else:
        for needs_shape in (_workload_policy, _slices_per_pool, _disk):
            yield from needs_shape(spec)
    for check in (_ttl, _room_for_minimum, _management, _job, _taints, _resource_labels):
        yield from check(spec)


def _workload_policy(spec: "PoolSet") -> Iterator[Problem]:
    if spec.workload_policy is not None and not spec.shape.multi_host:
        yield Problem(
            "workloadPolicy",
            f"{show(spec.workload_policy)} has no use on {spec.shape.name};"
            " only multi-host slices take one, so remove it",
        )


def _slices_per_pool(spec: "PoolSet") -> Iterator[Problem]:
    against = {
        f"{spec.shape.name}, whose {spec.shape.hosts} hosts need a pool": spec.shape.multi_host,
        "flex-start, whose nodes GKE makes": any(it.type == "flex-start" for it in spec.capacity),
        "job, which ties pools to replicas": spec.job is not None,
    }
    if spec.slices_per_pool > 1 and (what := next(filter(against.get, against), None)):
        yield Problem("slicesPerPool", f"{spec.slices_per_pool} cannot go with {what}; remove it")


def _disk(spec: "PoolSet") -> Iterator[Problem]:
    disk = explicit_fields(spec)["config"].get("diskType")
    generation = GENERATIONS[spec.shape.generation]
    if disk and generation.needs_hyperdisk and not str(disk).startswith("hyperdisk-"):
        yield Problem(
            "diskType", f"{generation.name} cannot boot from {show(disk)}; use a Hyperdisk"
        )


def _ttl(spec: "PoolSet") -> Iterator[Problem]:
    if "max_ttl" in spec.model_fields_set and spec.max_ttl < spec.ttl_after_finished:
        yield Problem(
            "maxTtl",
            f"{format_duration(spec.max_ttl)} is less than ttlAfterFinished,"
            f" {format_duration(spec.ttl_after_finished)}; raise the one or lower the other",
        )


def _room_for_minimum(spec: "PoolSet") -> Iterator[Problem]:
    caps = [entry.max for entry in spec.capacity if entry.max is not None]
    least = spec.scaling.largest[0]
    if len(caps) == len(spec.capacity) and sum(caps) < least:
        yield Problem(
            "capacity",
            f"allows {sum(caps)} pools in all, but the set needs {least};"
            " raise a max, or add an entry",
        )


def _management(spec: "PoolSet") -> Iterator[Problem]:
    for key, own in (("autoRepair", spec.auto_repair), ("autoUpgrade", spec.auto_upgrade)):
        if own is not None and spec.node_pool.get("management", {}).get(key, own) != own:
            yield Problem(key, f"{show(own)} contradicts nodePool.management.{key}; keep one")
    if spec.auto_repair and all(entry.type == "flex-start" for entry in spec.capacity):
        yield Problem("autoRepair", "true is not possible on flex-start capacity; remove it")


def _job(spec: "PoolSet") -> Iterator[Problem]:
    if spec.job is None:
        return
    for key in (names.JOB_NAME_LABEL, names.JOB_KEY_LABEL, names.JOB_PRIORITY_LABEL):
        if key in user_labels(spec):
            yield Problem(
                f"labels.{key}", "is reserved in a set with a job, which sets it; remove it"
            )
    for key, on in (
        ("maxSurge", spec.max_surge),
        ("returnToPreferred", spec.return_to_preferred),
    ):
        if on:
            yield Problem(key, "cannot be used with job, which ties pools to replicas; remove one")
    if spec.priority < 0 and not spec.job.priority_label:
        yield Problem(
            "job.priorityLabel",
            f"is required, as the set's priority, {spec.priority}, is not a label value; add it",
        )


def _taints(spec: "PoolSet") -> Iterator[Problem]:
    for (key, effect), count in Counter((t.key, t.effect) for t in user_taints(spec)).items():
        if count > 1:
            yield Problem("taints", f"{key}:{effect} has {count} values; keep one")


def _resource_labels(spec: "PoolSet") -> Iterator[Problem]:
    count = len(explicit_fields(spec)["config"].get("resourceLabels", ()))
    if count > _MAX_RESOURCE_LABELS:
        yield Problem("resourceLabels", f"has {count} labels; use at most {_MAX_RESOURCE_LABELS}")
