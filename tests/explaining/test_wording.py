"""Every reason can be worded. No type checker sees the fields that a template names."""

import dataclasses
from types import NoneType, UnionType
from typing import get_args, get_origin, get_type_hints

import pytest

from tpu_pools.model import reasons
from tpu_pools.model.reasons import Reason
from tpu_pools.report.reasons import words

REASONS = [it for it in vars(reasons).values() if isinstance(it, type) and getattr(it, "kind", "")]
FULL = {str: "{text}", int: 2, float: 90.0, bool: True, Reason: reasons.Drained()}
EMPTY = FULL | {str: "", int: 1, bool: False}


def sample(hint, values):
    """A value of this type. With `EMPTY`, whatever is optional is left out."""
    if hint in values:
        return values[hint]
    parts = get_args(hint)
    if isinstance(hint, UnionType) or NoneType in parts:
        return None if values is EMPTY and NoneType in parts else sample(parts[0], values)
    if get_origin(hint) is tuple:
        is_left_out = values is EMPTY and ... in parts
        return () if is_left_out else tuple(sample(it, values) for it in parts if it is not ...)
    if not dataclasses.is_dataclass(hint):
        return values[str]
    hints = get_type_hints(hint)
    return hint(**{it.name: sample(hints[it.name], values) for it in dataclasses.fields(hint)})


@pytest.mark.parametrize("values", [FULL, EMPTY], ids=["full", "empty"])
def test_no_message_shows_a_raw_value(values):
    messages = [words(sample(kind, values)) for kind in REASONS]
    assert [it for it in messages if "None" in it or "Drained(" in it or "('" in it] == []


@pytest.mark.parametrize(
    ("reason", "message"),
    [
        (reasons.Failed("a {brace} from GKE"), "a {brace} from GKE"),
        (reasons.Granted(0, 1), "it could have 0 of the 1 slice asked for"),
        (reasons.Holding(("a", "b")), "it holds a, b"),
        (reasons.NoNodes("a", 90), "a has had no nodes for over 1m30s (maxWait)"),
        (reasons.Reclaiming(2, 0), "2 pools will be reclaimed for it by 1970-01-01 00:00:00 UTC"),
        (reasons.Unready(reasons.ShortOfHosts(1, 2)), "unready: 1 of 2 hosts Ready"),
    ],
)
def test_a_template_formats_its_fields(reason, message):
    assert words(reason) == message
