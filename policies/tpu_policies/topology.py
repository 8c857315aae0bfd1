"""Which slices may be built, and where."""

from collections.abc import Iterator, Mapping
from typing import Annotated

from pydantic import BeforeValidator, Field

from tpu_policies.hand_written import HandWrittenPool
from tpu_policies.rule import listed, set_rule
from tpu_policies.settings import Chips, Settings, words
from tpu_policies.subjects import Pools
from tpu_pools.spec.catalogue import GENERATIONS, generation_name
from tpu_pools.spec.cluster import read_zone
from tpu_pools.spec.shapes import CUBE, resolve_shape
from tpu_pools.spec.values import map_of, segment


@set_rule(Settings)
def topology_valid(pools: Pools, _: Settings) -> Iterator[str]:
    """A pool's topology, machine type, node count and zones agree."""
    # Reading a shape refuses one that cannot be built. A set's node count follows from it.
    shape = pools.shape
    if not isinstance(pools, HandWrittenPool):
        return
    if shape.multi_host and pools.nodes != shape.hosts:
        yield (
            f"{shape.topology} on {shape.machine_type} takes {shape.hosts} nodes, not"
            f" {pools.nodes}; set nodeCount, or autoscaling.maxNodeCount, to {shape.hosts}"
        )
    if len(pools.zones) > 1 and shape.multi_host:
        yield f"a multi-host slice is in 1 zone, not {len(pools.zones)}; keep one in nodeLocations"


class Generations(Settings):
    generations: Annotated[tuple[str, ...], BeforeValidator(words(generation_name))] | None = Field(
        default=None, description="The generations that may be used, such as `v6e`."
    )


@set_rule(Generations)
def topology_allowed_generations(pools: Pools, settings: Generations) -> Iterator[str]:
    """Only the listed TPU generations are used."""
    if settings.generations is not None and pools.generation not in settings.generations:
        yield f"{pools.generation} is not allowed here; use one of: {listed(settings.generations)}"


def _shape_name(value: str) -> str:
    resolve_shape(value)
    return value.strip().lower()


class Shapes(Settings):
    shapes: Annotated[tuple[str, ...], BeforeValidator(words(_shape_name))] | None = Field(
        default=None,
        description="The shapes that may be used, as `v5p-128` (its usual topology) or"
        " `v5p-4x4x8`.",
    )


@set_rule(Shapes)
def topology_allowed_shapes(pools: Pools, settings: Shapes) -> Iterator[str]:
    """Only the listed shapes are used."""
    if settings.shapes is None:
        return
    allowed = {(shape.generation, shape.topology) for shape in map(resolve_shape, settings.shapes)}
    if (pools.generation, pools.shape.topology) not in allowed:
        yield (
            f"{pools.shape.name} ({pools.shape.topology}) is not allowed here;"
            f" use one of: {listed(settings.shapes)}"
        )


class Zones(Settings):
    zones: Annotated[tuple[str, ...], BeforeValidator(words(read_zone))] | None = Field(
        default=None, description="The zones that may be used."
    )


@set_rule(Zones)
def topology_allowed_zones(pools: Pools, settings: Zones) -> Iterator[str]:
    """Every capacity entry's zone is listed."""
    if settings.zones is None:
        return
    for zone in pools.zones:
        if zone not in settings.zones:
            yield f"{segment(zone)} is not allowed here; use one of: {listed(settings.zones)}"


class MaxSlice(Settings):
    max_chips: Chips | None = Field(default=None, description="The most chips in a slice.")


@set_rule(MaxSlice)
def topology_max_slice(pools: Pools, settings: MaxSlice) -> Iterator[str]:
    """No slice has more than `maxChips` chips."""
    if settings.max_chips is not None and pools.shape.chips > settings.max_chips:
        yield (
            f"a {pools.shape.name} slice has {pools.shape.chips:,} chips, and the most is"
            f" {settings.max_chips:,}; use a smaller shape"
        )


@set_rule(Settings)
def topology_workload_policy(pools: Pools, _: Settings) -> Iterator[str]:
    """A multi-host tpu7x pool names a workload policy, or GKE fails it late. A set always does."""
    needs_one = GENERATIONS[pools.generation].needs_workload_policy
    if needs_one and not pools.has_workload_policy and pools.shape.multi_host:
        yield (
            f"{pools.shape.name} needs a workload policy for {pools.shape.topology};"
            " name one in placementPolicy.policyName"
        )


@set_rule(Settings)
def topology_job_in_one_zone(pools: Pools, _: Settings) -> Iterator[str]:
    """All capacity entries of a set with `job` are in one zone."""
    if pools.job and len({offer.zone for offer in pools.offers}) > 1:
        zones = list(pools.zones)
        yield (
            f"is bound to the job {pools.job}, which needs 1 zone, and can spread over"
            f" {len(zones)} ({listed(zones)}); give its capacity entries the same zone"
        )


@set_rule(Settings)
def topology_ici_resiliency(pools: Pools, _: Settings) -> Iterator[str]:
    """ICI resiliency is on only for v4, v5p and tpu7x slices of 64 chips or more."""
    if pools.ici_resiliency and not pools.shape.has_ici_resiliency:
        able = listed(name for name, each in GENERATIONS.items() if each.ici_resiliency)
        yield (
            f"{pools.shape.name} has {pools.shape.chips} chips, and ICI resiliency takes {CUBE} or"
            f" more of {able}; turn it off, or use such a shape"
        )


class MoreZones(Settings):
    zones: Annotated[
        Mapping[str, tuple[str, ...]], BeforeValidator(map_of(generation_name, words(read_zone)))
    ] = Field(
        default={},
        description="Zones beyond those that Google documents, as `{GENERATION: [ZONE]}`.",
    )


@set_rule(MoreZones, "advisory")
def topology_known_zone(pools: Pools, settings: MoreZones) -> Iterator[str]:
    """A pool's zone is documented for its generation, or listed here."""
    generation = pools.generation
    offering = (*GENERATIONS[generation].zones, *settings.zones.get(generation, ()))
    for zone in pools.zones:
        if zone not in offering:
            yield (
                f"{segment(zone)} is not known to offer {generation}; use one of:"
                f" {listed(offering)}, or add it to this rule's zones"
            )
