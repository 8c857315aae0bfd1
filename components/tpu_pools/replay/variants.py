"""The fleets that `--vary PATH=A,B` stands for."""

import copy
import itertools
import math
from collections.abc import Mapping, Sequence
from typing import Any

from tpu_pools.errors import SpecError
from tpu_pools.spec.fleet import FleetSpec
from tpu_pools.spec.names import CONFIG_PREFIX
from tpu_pools.spec.values import show, suggest

_MOST_RUNS = 64


def variants(fleet: FleetSpec, varied: Sequence[str]) -> list[tuple[dict[str, str], FleetSpec]]:
    """The settings and the fleet for every combination of the values."""
    choices: dict[str, list[str]] = {}
    for text in varied:
        path, _, listed = text.partition("=")
        values = [value.strip() for value in listed.split(",")]
        if not all(values) or (path := path.strip().removeprefix(CONFIG_PREFIX)) in choices:
            fix = "give each path once, as in sets.sweeps.ttlAfterFinished=0s,5m,30m"
            raise SpecError.at("--vary", f"{show(text)} cannot be used; {fix}")
        choices[path] = values
    if (runs := math.prod(map(len, choices.values()))) > _MOST_RUNS:
        raise SpecError.at("--vary", f"makes {runs:,} runs; give values for at most {_MOST_RUNS}")
    mixes = (dict(zip(choices, mix, strict=True)) for mix in itertools.product(*choices.values()))
    return [(mix, FleetSpec.parse(_changed(fleet.to_wire(), mix))) for mix in mixes]


def _changed(config: dict[str, Any], settings: Mapping[str, str]) -> dict[str, Any]:
    config = copy.deepcopy(config)
    for path, value in settings.items():
        *parents, last = path.split(".")
        place = config
        for key in parents:
            if place is config.get("sets") and key not in place:
                raise SpecError.at("--vary", f"there is no set {show(key)}; {suggest(key, place)}")
            if not isinstance(place := place.setdefault(key, {}), dict):
                fix = "end the path there"
                raise SpecError.at("--vary", f"{key} has no keys in {show(path)}; {fix}")
        place[last] = value
    return config
