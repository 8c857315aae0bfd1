"""The keys for sharing, as people type them into a stack file."""

import pytest

from tests.spec.builders import a_set, config, problems
from tpu_pools.resources.pulumi_yaml import read_yaml
from tpu_pools.spec.fleet import FleetSpec


@pytest.fixture
def read(tmp_path):
    def read(window="", teams="{}"):
        path = tmp_path / "Pulumi.dev.yaml"
        path.write_text(f"window: {{size: '2', {window}}}\nteams: {teams}\n", encoding="utf-8")
        typed = read_yaml(path)
        scaling = {"policy": "fixed", "size": 1, "schedule": [typed["window"]]}
        return FleetSpec.parse(config(sets={"a": a_set(scaling=scaling)}, teams=typed["teams"]))

    return read


@pytest.mark.parametrize(
    ("typed", "clean"),
    [
        ("from: 8:00, to: 18:00", {"from": "08:00", "to": "18:00"}),
        ("from: 08:00:00", {"from": "08:00"}),
        ("timezone: america/new york", {"timezone": "America/New_York"}),
        *(
            (f"days: {days}", {"days": ["fri", "sat", "sun"]})
            for days in ("FRI - Sun", "Fri\N{EN DASH}Sun", "friday to sunday", "fri sat;sun")
        ),
        ("days: 'sat, sun,'", {"days": ["sat", "sun"]}),
    ],
)
def test_a_window_is_read_as_it_was_meant(read, typed, clean):
    assert read(typed).sets["a"].scaling.windows[0].to_wire() == clean | {"size": 2}


def test_a_team_may_be_only_a_name_and_that_may_be_one_of_yamls_words(read):
    assert read(teams="{no: , on: {namespaces: off}}").to_wire()["teams"] == {
        "no": {},
        "on": {"namespaces": ["off"]},
    }


@pytest.mark.parametrize(
    ("typed", "key", "fix"),
    [
        ({"window": "days: sat,Sun"}, "schedule[0].Sun", "days: [sat, sun]"),
        ({"window": "days: []"}, "days", "leave it out for every day"),
        ({"window": "days: 1-5"}, "days", "mon-fri"),
        ({"window": "start: 08:00"}, "start", "write from"),
        ({"window": "to: 6pm"}, "to", "18:30"),
        ({"teams": "{123: {}}"}, "teams.123", "a letter first"),
        ({"teams": "{a: {max: 512}}"}, "max", "{v5p: 512}"),
        ({"teams": "{a: {namespaces: [007]}}"}, "namespaces[0]", "quote it"),
    ],
)
def test_what_could_be_misread_gets_one_message_with_the_fix(read, typed, key, fix):
    ((path, message),) = problems(read, **typed).items()
    assert path.endswith(key)
    assert fix in message
