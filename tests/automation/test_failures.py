"""Errors come back from Pulumi's text as they were raised."""

import pytest

from tpu_pools import errors
from tpu_pools.automation.failures import failure
from tpu_pools.errors import Problem


@pytest.mark.parametrize(
    "error",
    [
        errors.FleetError("fleet a belongs to another stack"),
        errors.PermissionDenied("cannot list pools: 403"),
        errors.SpecError.at("sets.a.zone", "is required: add it"),
        errors.SpecError.at("", "the input is wrong: mend it"),
        errors.SpecError([Problem("sets.a", "one: two"), Problem("limits.poll", "three")]),
        errors.NodePoolCreationError(
            "set a has 0 of 3 pools running:",
            {"a-0": "stockout: no, none", "a-1": "stockout: no, none", "a": "two\nlines"},
        ),
        errors.NodePoolDeletionError("1 pool is left:", {"a-0": "held by SpecError: x"}),
    ],
    ids=repr,
)
def test_a_providers_error_comes_back_whole(error):
    shown = f"Exception calling application: {type(error).__name__}: {error}\n"
    found = failure("up", [shown, "update failed"])
    assert (type(found), found.args, vars(found)) == (type(error), error.args, vars(error))


def test_any_other_failure_keeps_pulumis_words():
    found = failure("up", ["incorrect passphrase"])
    assert type(found) is errors.StackError
    assert "incorrect passphrase" in str(found)
