"""A program written for the last release still runs: `released.txt` lists what it may use."""

from inspect import Parameter, signature

import pytest

from tests.compatibility.interface import interface, words_in
from tests.compatibility.recording import HERE

POSITIONAL = (Parameter.POSITIONAL_ONLY, Parameter.POSITIONAL_OR_KEYWORD)


def accepts(old, new):
    """Whether all that was written for the `old` signature or default means the same in `new`."""
    if old == new or not old or old == "required":
        return True
    if not (old.startswith("(") and new.startswith("(")):
        return False
    before, after = (signature(eval(f"lambda {it[1:-1]}: None")).parameters for it in (old, new))
    for place, (name, was) in enumerate(before.items()):
        now = after.get(name)
        if now is None or now.kind not in (was.kind, Parameter.POSITIONAL_OR_KEYWORD):
            return False
        if was.kind in POSITIONAL and list(after).index(name) != place:
            return False
        if was.default is not Parameter.empty and now.default != was.default:
            return False
    added = (each for name, each in after.items() if name not in before)
    return all(each.default is not each.empty or "*" in str(each) for each in added)


def test_every_released_name_is_still_accepted(fleet):
    text = (HERE / "released.txt").read_text()
    released = dict(line.partition("  ")[::2] for line in text.splitlines())
    today = interface(fleet, words_in(text))
    broken = [
        f"{name} {old} is now {today.get(name, 'gone')}"
        for name, old in released.items()
        if name not in today or not accepts(old, today[name])
    ]
    assert not broken, "\n".join(broken)


@pytest.mark.parametrize(
    ("new", "accepted"),
    [
        ("(set, pools=1, *, wait=True, team=None)", True),
        ("(set, pools=1, wait=True, **more)", True),
        ("(set='a', pools=1, *, wait=True)", True),
        ("(name, pools=1, *, wait=True)", False),
        ("(set, team=None, pools=1, *, wait=True)", False),
        ("(set, *, pools=1, wait=True)", False),
        ("(set, /, pools=1, *, wait=True)", False),
        ("(set, pools=2, *, wait=True)", False),
        ("(set, pools=1, *, wait)", False),
        ("(set, pools=1, *, wait=True, team)", False),
        ("", False),
    ],
)
def test_a_signature_may_only_gain(new, accepted):
    assert accepts("(set, pools=1, *, wait=True)", new) == accepted
