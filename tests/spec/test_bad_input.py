import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.spec.builders import CLUSTER, a_set, body_of, config, fleet_with, problems
from tpu_pools.errors import SpecError
from tpu_pools.spec.cluster import Cluster, is_loopback
from tpu_pools.spec.drift import recreate_reasons
from tpu_pools.spec.fleet import FleetSpec
from tpu_pools.spec.pool_set import PoolSet, Taint
from tpu_pools.spec.scaling import Fixed
from tpu_pools.spec.stack import StackConfig, parse_stack_config

BIG = {"name": "r", "project": "other", "zone": "us-east5-a", "chips": 64}


@pytest.mark.parametrize(
    ("keys", "path", "fix"),
    [
        ({"lables": {}}, "lables", "did you mean labels"),
        ({"disk_type": "pd-ssd"}, "disk_type", "did you mean diskType"),
        ({"spot": True}, "spot", "capacity: spot"),
        ({"accelerator": "v9-8"}, "accelerator", "'v9-8'"),
        ({"topology": "4x8"}, "topology", "does not fit"),
        ({"zone": "europe-west-2a"}, "zone", "not a zone"),
        ({"zone": "us-west1-a"}, "zone", "a zone of us-east5"),
        ({"zone": None}, "zone", "regional cluster"),
        ({"capacity": None}, "capacity", "is required"),
        ({"capacity": []}, "capacity", "is empty"),
        ({"capacity": "sopt"}, "capacity", "did you mean spot"),
        ({"capacity": "reservation"}, "capacity", "{reservation: NAME}"),
        (
            {"capacity": {"type": "spot", "reservation": "r"}},
            "capacity",
            "[{reservation: r}, spot]",
        ),
        ({"capacity": {"spot": True, "reservation": "r"}}, "capacity.spot", "type: spot"),
        ({"capacity": ["spot", {"type": "SPOT"}]}, "capacity[1]", "repeats"),
        ({"capacity": {"type": "spot", "zone": "us-west1-a"}}, "capacity.zone", "outside"),
        ({"capacity": {"type": "spot", "max": 0}}, "capacity", "needs 1"),
        ({"capacity": {"reservation": "a/b"}}, "capacity.reservation", "reservationBlocks"),
        ({"scaling": 4}, "scaling", "{policy: fixed, size: 4}"),
        ({"scaling": {"policy": "fixed", "size": 2001}}, "scaling.size", "0 to 2,000"),
        ({"scaling": {"policy": "fixed", "size": 1.5}}, "scaling.size", "whole number"),
        ({"scaling": {"policy": "elastc"}}, "scaling.policy", "did you mean elastic"),
        ({"ttlAfterFinished": "1d"}, "ttlAfterFinished", "24h"),
        ({"maxTtl": "1m"}, "maxTtl", "less than ttlAfterFinished, 5m"),
        ({"leaseOnly": "maybe"}, "leaseOnly", "true or false"),
        ({"labels": {"tpu-pools/set": "b"}}, "labels.tpu-pools/set", "reserved"),
        ({"labels": {"node.kubernetes.io/x": "b"}}, "labels.node.kubernetes.io/x", "reserved"),
        ({"labels": {"k": "v" * 64}}, "labels.k", "64 characters"),
        ({"labels": {"k": "a,b=c"}}, "labels.k", "not a label value"),
        ({"labels": {"k": 1.3}}, "labels.k", "quote it"),
        ({"labels": {"k": "2026-01-02T00:00:00Z"}}, "labels.k", "quote the date"),
        ({"labels": {"k\x1b": "v"}}, r"labels.'k\x1b'", "not a key"),
        ({"labels": {f"k{i}": "v" * 63 for i in range(16)}}, "labels", "1,023"),
        ({"resourceLabels": {"goog-x": "y"}}, "resourceLabels.goog-x", "reserved"),
        ({"resourceLabels": {"team": "ML"}}, "resourceLabels.team", "lower-case"),
        ({"resourceLabels": {f"k{i}": "v" for i in range(60)}}, "resourceLabels", "at most 59"),
        ({"taints": ["a=b"]}, "taints[0]", "key=value:NoSchedule"),
        ({"taints": ["tpu-pools/lease-only=b:NoSchedule"]}, "taints[0]", "reserved"),
        ({"taints": ["google.com/tpu=no:NoSchedule"]}, "taints[0]", "GKE sets"),
        ({"taints": ["a=b:NoSchedule", "a=c:NoSchedule"]}, "taints", "keep one"),
        ({"job": {"name": "j"}, "labels": {"job-key": "x"}}, "labels.job-key", "reserved"),
        ({"job": {"name": "j"}, "priority": -1}, "job.priorityLabel", "add it"),
        ({"workloadPolicy": "p", "accelerator": "v6e-4"}, "workloadPolicy", "only multi-host"),
        ({"accelerator": "tpu7x-8", "diskType": "pd-ssd"}, "diskType", "Hyperdisk"),
        ({"capacity": "flex-start", "autoRepair": True}, "autoRepair", "flex-start"),
    ],
)
def test_one_mistake_in_a_set_gets_one_message(keys, path, fix):
    found = problems(fleet_with, **keys)
    assert list(found) == [f"sets.a.{path}"]
    assert fix in found[f"sets.a.{path}"]


@pytest.mark.parametrize(
    ("keys", "path", "fix"),
    [
        ({"fleet": "Prod"}, "fleet", "lower-case"),
        ({"fleet": "f" * 54}, "fleet", "at most 53"),
        ({"cluster": "training"}, "cluster", "PROJECT/LOCATION/NAME"),
        ({"cluster": CLUSTER | {"name": "a/../b"}}, "cluster.name", "not a cluster name"),
        ({"cluster": CLUSTER | {"context": "c"}}, "cluster.context", "kubeconfig"),
        ({"sets": []}, "sets", "not a mapping"),
        ({"sets": {"my_set": a_set()}}, "sets.my_set", "hyphens"),
        ({"sets": {f"s{i}": a_set() for i in range(201)}}, "sets", "holds 200"),
        ({"sets": dict.fromkeys("ab", a_set(scaling=Fixed(1001)))}, "sets", "2,002 pools"),
        ({"sets": dict.fromkeys("ab", a_set(adopt="old"))}, "sets.b.adopt", "by a too"),
        ({"reservations": {"big": BIG | {"chips": None}}}, "reservations.big.chips", "required"),
        (
            {"reservations": {"x": BIG, "y": BIG | {"chips": 8}}},
            "reservations.y.chips",
            "one budget",
        ),
        ({"limits": {"poll": 0}}, "limits.poll", "above zero"),
        ({"prices": {"v6e": {"spot": "cheap"}}}, "prices.v6e.spot", "chip-hour"),
        ({"foundation": {"autoscaler": True}}, "foundation.autoscaler.image", "required"),
        ({"foundation": {"roles": {"jobs": ["bob"]}}}, "foundation.roles.jobs[0]", "user:NAME"),
    ],
)
def test_one_mistake_in_a_stack_gets_one_message(keys, path, fix):
    found = problems(parse_stack_config, config(**keys))
    assert list(found) == [path]
    assert fix in found[path]


def test_all_mistakes_in_fields_come_together_and_then_all_those_across_fields():
    sets = {
        "a": a_set(topology="4x8", zone="us-west1-a", maxTtl="1m"),
        "b": a_set(
            capacity={"reservation": "bgi"}, scaling={"policy": "elastic", "min": 2, "max": 1}
        ),
        "c": a_set(capacity=[{"reservation": "big"}, {"type": "spot", "anyReservation": True}]),
    }
    teams = {"x": {"guaranteed": {"v5p": 9}, "max": {"v5p": 8}}}
    stack = config(sets=sets, reservations={"big": BIG}, teams=teams)
    typos = {
        "D": a_set(accelerator="v6e-17", machineType="n2", priority="high", colour="red"),
        "e": a_set(capacity=["spot", "sopt"], scaling={"policy": "fixed"}, job={"nme": "x"}),
        "f": None,
    }
    worse = stack | {"sets": sets | typos, "timeout": "soon", "foundation": {"kue": True}}
    assert set(problems(parse_stack_config, worse)) == {
        *(f"sets.D.{key}" for key in ("accelerator", "machineType", "priority", "colour")),
        *(f"sets.e.{key}" for key in ("capacity[1]", "scaling.size", "job.nme", "job.name")),
        *("sets.D", "sets.f", "timeout", "foundation.kue"),
    }

    found = problems(parse_stack_config, stack)
    assert set(found) == {
        *(f"sets.a.{key}" for key in ("topology", "zone", "maxTtl")),
        *("sets.b.capacity.reservation", "sets.b.scaling.min", "teams.x.guaranteed.v5p"),
        *("sets.c.capacity[0]", "sets.c.capacity[1].anyReservation"),
    }
    assert "did you mean big" in found["sets.b.capacity.reservation"]
    assert "is in us-east5-a, not us-east5-b" in found["sets.c.capacity[0]"]


def test_a_stored_fleet_names_every_damaged_set_at_once():
    sets = {"a": a_set(priority="high"), "b": a_set(topology="4x8"), "c": a_set()}
    found = problems(FleetSpec.parse, config(sets=sets), stored=True)
    assert list(found) == ["sets.a.priority", "sets.b.topology"]


def test_a_constructor_reports_the_mistakes_of_nested_specs_together():
    keys = {"accelerator": "v6e-9", "capacity": "spot", "job": {"name": "j", "nme": "x"}}
    found = problems(PoolSet, **keys, scaling={"policy": "fixed"})
    assert list(found) == ["accelerator", "scaling.size", "job.nme"]
    keys = a_set(capacity="reservation", scaling={"policy": "demand", "min": 2, "max": 1})
    assert list(problems(PoolSet, **keys)) == ["capacity", "scaling.min"]


@pytest.mark.parametrize("key", [7, None, "\ud800", "[key]"], ids=ascii)
def test_an_odd_key_is_refused_like_any_other(key):
    assert problems(FleetSpec.parse, config() | {key: 1})
    assert problems(FleetSpec.parse, config(sets={key: a_set()}))


def test_a_wrong_value_does_not_fall_back_to_its_default_in_other_checks():
    assert list(problems(fleet_with, ttlAfterFinished="x", maxTtl="1m")) == [
        "sets.a.ttlAfterFinished"
    ]


def test_constructors_raise_spec_errors():
    found = problems(PoolSet, accelerator="v6e-17", capacity="spot", scaling=Fixed(1), disktype="")
    assert "did you mean disk_type" in found["disktype"]
    assert "accelerator" in found
    assert "location" in problems(Cluster, project="p", location="mars", name="c")
    assert "effect" in problems(Taint, "k", "v", "Never")


@pytest.mark.parametrize(
    ("url", "loopback"),
    [
        ("http://127.0.0.1:8787", True),
        ("http://localhost:8787", True),
        ("http://[::1]:8787", True),
        ("http://127.0.0.1.example.com", False),
        ("http://127.0.0.1@example.com", False),
        ("http://example.com\\@127.0.0.1", False),
        ("http://[", False),
    ],
)
def test_plain_http_is_for_loopback_only(url, loopback):
    assert is_loopback(url) == loopback
    if loopback:
        assert Cluster(**CLUSTER, gke_api_endpoint=f"{url}/").gke_api_endpoint == url
    else:
        assert list(problems(Cluster, **CLUSTER, gke_api_endpoint=url)) == ["gkeApiEndpoint"]


def aliases(spec):
    return [field.alias for field in spec.model_fields.values()]


WORDS = st.sampled_from(["config", "labels", "policy", "fixed", "type", "spot", "name", "key", "1"])
JUNK = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | WORDS | st.just(""),
    lambda inner: (
        st.lists(inner, max_size=2) | st.dictionaries(WORDS | st.none(), inner, max_size=2)
    ),
    max_leaves=4,
)


@settings(derandomize=True, deadline=None, database=None, max_examples=15)
@given(JUNK)
def test_junk_under_any_key_is_read_or_refused_but_never_a_crash(junk):
    stacks = [config(**{key: junk}) for key in aliases(StackConfig)]
    stacks += [config(sets={"a": a_set(**{key: junk})}) for key in aliases(PoolSet)]
    for stack in stacks:
        try:
            fleet, _ = parse_stack_config(stack)
        except SpecError:
            continue
        assert FleetSpec.parse(fleet.to_wire()) == fleet
        for name in fleet.sets:
            assert recreate_reasons(fleet, name, body_of(fleet, name)) == ()
