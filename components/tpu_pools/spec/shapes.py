"""From any consistent mix of accelerator name, topology and machine type to one slice's shape."""

import re
from dataclasses import dataclass
from functools import cache, lru_cache
from math import prod

from tpu_pools.spec.catalogue import BY_MACHINE_TYPE, BY_PREFIX, GENERATIONS, Generation
from tpu_pools.spec.values import show, suggest

Sides = tuple[int, ...]

CUBE = 64
_LONGEST_SIDE = 256
_USUAL_HOST = 4  # Chips. Every multi-host slice is built from these.
_FLAT = ((1, 1), (2, 2), (2, 4), (4, 4), (4, 8), (8, 8), (8, 16), (16, 16))
_BELOW_A_CUBE = ((1, 1, 1), (2, 2, 1), (2, 2, 2), (2, 2, 4), (2, 4, 4))
_SIDES = r"[0-9]{1,6}(?:x[0-9]{1,6})+"
_NAME = re.compile(rf"(.+?)(?:-(?:([0-9]{{1,9}})|({_SIDES})))?")


@dataclass(frozen=True)
class Shape:
    """One slice. Machine type and topology identify it; a name alone may not (`v6e-8`)."""

    generation: str
    name: str
    machine_type: str
    topology: str
    chips: int
    hosts: int
    chips_per_host: int
    gke_accelerator: str

    @property
    def multi_host(self) -> bool:
        return self.hosts > 1

    @property
    def family(self) -> str:
        """The accelerator type that Compute reports for a reservation of these chips."""
        return self.machine_type.partition("-")[0]

    @property
    def needs_workload_policy(self) -> bool:
        return self.multi_host and GENERATIONS[self.generation].needs_workload_policy

    @property
    def has_ici_resiliency(self) -> bool:
        return self.chips >= CUBE and GENERATIONS[self.generation].ici_resiliency


class ShapeError(ValueError):
    """A shape that cannot be built. `key` is the config key to mend."""

    def __init__(self, message: str, key: str = "accelerator") -> None:
        super().__init__(message)
        self.key = key


@lru_cache(maxsize=1024)
def resolve_shape(
    accelerator: str | None = None, topology: str | None = None, machine_type: str | None = None
) -> Shape:
    """The shape that the given parts agree on. Raises ValueError, with the fix, if none."""
    machine = None if machine_type is None else read_machine_type(machine_type)
    if accelerator is not None:
        generation, chips, sides = read_accelerator(accelerator)
    elif machine is not None:
        generation, chips, sides = BY_MACHINE_TYPE[machine], None, None
    else:
        raise ShapeError("is required. Name a slice, such as v5p-128, or give a machineType.")
    if machine is not None and BY_MACHINE_TYPE[machine].name == generation.name:
        generation = BY_MACHINE_TYPE[machine]
    per_host = _chips_per_host(generation, machine)

    if topology is not None:
        given = _read_topology(generation, topology, "topology")
        if chips not in (None, prod(given)) or sides not in (None, given):
            raise ShapeError(
                f"{_spell(given)} has {prod(given)} chips and does not fit {show(accelerator)},"
                f" which has {chips}{_counting(generation)}; remove topology, or write"
                f" accelerator: {generation.name}",
                "topology",
            )
        sides = given
    if sides is None:
        chips = chips or per_host
        if chips is None:
            raise ShapeError(
                f"{show(accelerator)} has no size; write one such as"
                f" {_name(generation, 16)}, or add a topology"
            )
        sides = _default_topology(generation, chips)
    return _build(generation, sides, per_host)


@cache
def topologies(generation: Generation) -> tuple[Sides, ...]:
    """Every topology of a generation, by chips, and the most compact first among equals."""
    if generation.dimensions == 2:
        is_networked = not generation.is_single_host
        return tuple(it for it in _FLAT if prod(it) in generation.machine_types or is_networked)
    most = generation.max_chips
    cubic = [
        (a, b, c)
        for a in range(4, round(most ** (1 / 3)) + 1, 4)
        for b in range(a, most // (a * a) + 1, 4)
        for c in range(b, min(most // (a * b), _LONGEST_SIDE) + 1, 4)
    ]
    small = [s for s in _BELOW_A_CUBE if prod(s) >= min(generation.machine_types)]
    return (*small, *sorted(cubic, key=lambda sides: (prod(sides), sum(sides))))


def read_machine_type(machine_type: str) -> str:
    """The catalogue's spelling of a TPU machine type."""
    if (machine := machine_type.strip().lower()) not in BY_MACHINE_TYPE:
        fix = suggest(machine, BY_MACHINE_TYPE)
        raise ShapeError(f"{show(machine_type)} is not a TPU machine type; {fix}", "machineType")
    return machine


@lru_cache(maxsize=1024)
def read_accelerator(accelerator: str) -> tuple[Generation, int | None, Sides | None]:
    """The generation that a name stands for, with its chips and topology if it gives them."""
    word = accelerator.strip().lower()
    parts = _NAME.fullmatch(word)
    prefix, count, topology = parts.groups() if parts else (word, None, None)
    if prefix not in BY_PREFIX:
        if word in BY_MACHINE_TYPE:
            fix = f"write machineType: {word}"
        elif word.endswith("-8-1"):
            fix = f"for eight chips on one host, write {word[:-2]} and a machineType ending in -8t"
        else:
            fix = f"write a generation ({', '.join(GENERATIONS)}) and a size, as in v5p-128"
        raise ShapeError(f"{show(accelerator)} is not a known accelerator; {fix}")
    generation = BY_PREFIX[prefix]
    if topology:
        sides = _read_topology(generation, topology, "accelerator")
        return generation, prod(sides), sides
    if not count:
        return generation, None, None
    chips = int(count) / generation.count_per_chip
    sizes = {prod(sides) for sides in topologies(generation)}
    if chips not in sizes:
        nearest = sorted(sorted(sizes, key=lambda size: (abs(size - chips), size))[:2])
        raise ShapeError(
            f"{show(accelerator)} is not a {generation.name} size{_counting(generation)};"
            f" the nearest are {' and '.join(_name(generation, size) for size in nearest)}"
        )
    return generation, int(chips), None


def _read_topology(generation: Generation, topology: str, key: str) -> Sides:
    word = "".join(topology.lower().replace("\N{MULTIPLICATION SIGN}", "x").split())
    if not re.fullmatch(_SIDES, word):
        raise ShapeError(f"{show(topology)} is not a topology; write one such as 4x4 or 4x4x8", key)
    sides = tuple(map(int, word.split("x")))
    known = topologies(generation)
    if sides in known:
        return sides
    if reordered := [other for other in known if sorted(other) == sorted(sides)]:
        fix = f"GKE spells it {_spell(reordered[0])}"
    elif generation.dimensions == 2:
        fix = f"use one of {', '.join(map(_spell, known))}"
    else:
        small = ", ".join(_spell(other) for other in known if prod(other) < CUBE)
        fix = (
            f"use {small}, or three rising multiples of 4, such as 4x4x8,"
            f" with at most {generation.max_chips:,} chips"
        )
    raise ShapeError(f"{show(topology)} is not a {generation.name} topology; {fix}", key)


def _default_topology(generation: Generation, chips: int) -> Sides:
    if not (sides := next((it for it in topologies(generation) if prod(it) == chips), None)):
        raise _cannot_form(generation, _name(generation, chips))
    if chips > generation.max_named_chips:
        raise ShapeError(
            f"{_name(generation, chips)} has no agreed topology; add one, such as {_spell(sides)}"
        )
    return sides


def _chips_per_host(generation: Generation, machine: str | None) -> int | None:
    if machine is None:
        return None
    for chips, name in generation.machine_types.items():
        if name == machine:
            return chips
    fix = f"use {' or '.join(generation.machine_types.values())}, or leave it out"
    raise ShapeError(f"{machine} is not a {generation.name} machine; {fix}", "machineType")


def _build(generation: Generation, sides: Sides, per_host: int | None) -> Shape:
    chips = prod(sides)
    if sides not in topologies(generation):
        raise _cannot_form(generation, _spell(sides))
    usual = chips if generation.is_single_host else min(chips, _USUAL_HOST)
    per_host = per_host or usual
    if per_host not in (usual, chips):
        raise ShapeError(
            f"{generation.machine_types[per_host]} cannot form a {_spell(sides)} slice;"
            f" use {generation.machine_types[usual]}, or leave it out",
            "machineType",
        )
    return Shape(
        generation=generation.name,
        name=_name(generation, chips),
        machine_type=generation.machine_types[per_host],
        topology=_spell(sides),
        chips=chips,
        hosts=chips // per_host,
        chips_per_host=per_host,
        gke_accelerator=generation.gke_accelerator,
    )


def _cannot_form(variant: Generation, slice: str) -> ShapeError:
    machines = " or ".join(variant.machine_types.values())
    return ShapeError(f"{machines} cannot form a {slice} slice; leave it out", "machineType")


def _name(generation: Generation, chips: int) -> str:
    return f"{generation.prefixes[0]}-{chips * generation.count_per_chip}"


def _counting(generation: Generation) -> str:
    return " (the name counts cores, two a chip)" if generation.count_per_chip == 2 else ""


def _spell(sides: Sides) -> str:
    return "x".join(map(str, sides))
