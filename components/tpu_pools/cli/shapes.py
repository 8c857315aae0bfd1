"""`tpu-pools shapes`: what an accelerator name, a topology or a machine type stands for."""

import re
from contextlib import suppress
from dataclasses import asdict
from math import prod
from typing import Annotated, Any

import typer
from rich.text import Text

from tpu_pools.adoption.shape_keys import shape_keys
from tpu_pools.cli.output import AsJson, console, print_json, table
from tpu_pools.errors import SpecError
from tpu_pools.spec.catalogue import BY_MACHINE_TYPE, BY_PREFIX, GENERATIONS, Generation
from tpu_pools.spec.shapes import Shape, resolve_shape, topologies

_KINDS = ("on-demand", "spot", "flex-start")
_TOPOLOGY = re.compile(r"[0-9]+([x\N{MULTIPLICATION SIGN}][0-9]+)+")


def shapes(
    words: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="[WORD]...",
            help="Such as v5p-128, v6e, 4x4 or ct6e-standard-8t, or a mix of them.",
        ),
    ] = None,
    zone: Annotated[str | None, typer.Option(help="Price the slices in this zone.")] = None,
    as_json: AsJson = False,
) -> None:
    """Explain an accelerator name, a topology or a machine type."""
    from tpu_pools.spec.capacity import Capacity

    zone = Capacity.parse({"type": "spot", "zone": zone}).zone
    try:
        found = look_up(words or [])
    except ValueError as error:
        raise SpecError.at("", str(error)) from None
    facts = [_facts(shape, zone) for shape in found]
    if as_json:
        print_json(facts)
    elif not words:
        _show_generations(found)
    elif len(found) == 1:
        _explain(found[0], GENERATIONS[found[0].generation], facts[0])
    else:
        _list(facts)


def look_up(words: list[str]) -> list[Shape]:
    """The shapes that fit all the words. Raises ValueError, with the fix, if none does."""

    given: dict[str, str] = {}
    for word in (word.strip().lower() for word in words):
        is_machine = word.startswith("ct") or word in BY_MACHINE_TYPE or "-standard-" in word
        kind = "topology" if _TOPOLOGY.fullmatch(word) else "machine" if is_machine else "name"
        if given.setdefault(kind, word) != word:
            raise ValueError(f"{given[kind]!r} and {word!r} are of one kind; look up one at a time")
    name, topology, machine = (given.get(kind) for kind in ("name", "topology", "machine"))

    if (name is not None and name not in BY_PREFIX) or machine not in (None, *BY_MACHINE_TYPE):
        return [resolve_shape(name, topology, machine)]
    generations = list(GENERATIONS.values())
    if name or machine:
        generations = [BY_PREFIX[name] if name else BY_MACHINE_TYPE[machine or ""]]
    found = []
    for generation in generations:
        for layout in [topology] if topology else _usual_topologies(generation):
            for each in [machine] if machine else generation.machine_types.values():
                with suppress(ValueError):
                    found.append(resolve_shape(generation.name, layout, each))
    # With nothing found, the resolver has the best words for why.
    alike = (g for g in generations if g.dimensions == len(re.findall("[0-9]+", topology or "")))
    return found or [resolve_shape(next(alike, generations[0]).name, topology, machine)]


def _usual_topologies(generation: Generation) -> list[str]:
    """The most compact topology of each size that is a power of two, as names like v6e-16 mean."""

    by_chips = {prod(sides): sides for sides in reversed(topologies(generation))}
    sizes = sorted(chips for chips in by_chips if chips.bit_count() == 1)
    return ["x".join(map(str, by_chips[chips])) for chips in sizes]


def _facts(shape: Shape, zone: str | None) -> dict[str, Any]:
    from tpu_pools.spec.prices import PRICES_AS_OF, price_per_hour

    generation = GENERATIONS[shape.generation]
    prices = {kind: price_per_hour(shape, kind, zone or "") for kind in _KINDS}
    return asdict(shape) | {
        "zones": generation.zones,
        "min_gke_version": generation.min_gke_version,
        # Spot prices differ severalfold between regions, so there is none without a zone.
        "price_per_hour": prices if zone else prices | {"spot": None},
        "priced_in": zone,
        "prices_as_of": PRICES_AS_OF,
    }


def _priced(facts: dict[str, Any]) -> str:
    where = f"in {facts['priced_in']}" if facts["priced_in"] else "in the dearest region (--zone)"
    return f"List prices of {facts['prices_as_of']}, {where}."


def _show_generations(found: list[Shape]) -> None:

    rows = table("GENERATION", "SMALLEST", "NAME COUNTS", "MOST CHIPS", "MACHINE TYPES")
    for name, generation in GENERATIONS.items():
        rows.add_row(
            Text(name, "bold"),
            next(shape.name for shape in found if shape.generation == name),
            "cores" if generation.count_per_chip == 2 else "chips",
            f"{generation.max_chips:,}",
            "\n".join(generation.machine_types.values()),
        )
    console().print(rows, Text("\nTry `tpu-pools shapes v6e`, `v5p-128` or `2x4`.", "dim"))


def _list(found: list[dict[str, Any]]) -> None:
    numbers = ("CHIPS", "HOSTS", "ON-DEMAND $/H")
    rows = table("NAME", "TOPOLOGY", "MACHINE TYPE", *numbers, numbers=numbers)
    for facts in found:
        rows.add_row(
            Text(facts["name"], "bold"),
            facts["topology"],
            facts["machine_type"],
            f"{facts['chips']:,}",
            f"{facts['hosts']:,}",
            f"{facts['price_per_hour']['on-demand']:,.2f}",
        )
    console().print(rows, Text(f"\n{_priced(found[0])}", "dim"))


def _explain(shape: Shape, generation: Generation, facts: dict[str, Any]) -> None:
    from tpu_pools.spec import names

    prices = (f"${p:,.2f} {kind}" for kind, p in facts["price_per_hour"].items() if p is not None)
    others = [other for other in look_up([shape.generation, shape.topology]) if other != shape]
    cores = " (the name counts cores, two a chip)" if generation.count_per_chip == 2 else ""
    lines: dict[str, str | Text] = {
        "Chips": f"{shape.chips:,}{cores}",
        "Topology": shape.topology,
        "Hosts": f"{shape.hosts:,} of {shape.machine_type}",
        "Or else": ", ".join(f"{other.hosts} of {other.machine_type}" for other in others),
        "In a set": "\n".join(f"{key}: {value}" for key, value in shape_keys(shape).items()),
        "Pods select": f"{names.ACCELERATOR_LABEL}: {shape.gke_accelerator}\n"
        f"{names.TOPOLOGY_LABEL}: {shape.topology}",
        "Pods ask for": f"{names.TPU_RESOURCE}: {shape.chips_per_host}",
        "Needs": f"GKE {generation.min_gke_version} or later"
        + (", and a workload policy" if shape.needs_workload_policy else ""),
        "Known zones": ", ".join(generation.zones),
        "An hour": Text.assemble(", ".join(prices), (f"\n{_priced(facts)}", "dim")),
    }
    rows = table("", "")
    for label, value in lines.items():
        if value:
            rows.add_row(Text(label, "dim"), value)
    console().print(Text.assemble((shape.name, "bold"), f": one {shape.generation} slice"), rows)
