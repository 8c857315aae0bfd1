"""Runs the pack's policies in this process, behind the same proxy that the SDK puts on inputs."""

import json
from dataclasses import dataclass, field

from pulumi_policy import (
    PolicyProviderResource,
    PolicyResource,
    ResourceValidationArgs,
    StackValidationArgs,
    StackValidationPolicy,
)
from pulumi_policy.proxy import UnknownValueError, unknown_checking_proxy

from tests.support import specs
from tpu_policies.config import check_config
from tpu_policies.families import select
from tpu_policies.reading import NODE_POOL
from tpu_policies.server import policies
from tpu_pools.spec.fleet import FleetSpec
from tpu_pools.spec.names import BATCH_TYPE

CLUSTER = {"project": "acme-ml", "location": "us-east5", "name": "training"}


@dataclass
class Outcome:
    violations: dict = field(default_factory=dict)
    put_off: set = field(default_factory=set)


def batch(sets, cluster=None, **keys):
    spec = FleetSpec.parse(specs.config(CLUSTER | (cluster or {}), sets, **keys))
    return BATCH_TYPE, {"fleet": spec.to_wire()}


def node_pool(config=None, **props):
    """By default, one v6e-16 slice on demand. A property given as None is left out."""
    base = {
        "cluster": "projects/acme-ml/locations/us-east5/clusters/training",
        "nodeLocations": [specs.ZONE],
        "nodeCount": 4,
        "placementPolicy": {"type": "COMPACT", "tpuTopology": "4x4"},
        "nodeConfig": {"machineType": "ct6e-standard-4t", **(config or {})},
    }
    return NODE_POOL, {key: value for key, value in (base | props).items() if value is not None}


def affinity(*names, type="SPECIFIC_RESERVATION"):
    return {"reservationAffinity": {"consumeReservationType": type, "values": list(names)}}


def as_sent(value):
    return json.loads(json.dumps(value), parse_int=float)


def judge(config, *resources, provider=None, rules=None):
    rules = rules or select()
    check_config(config, rules)
    outcome = Outcome()
    by = PolicyProviderResource("pulumi:providers:gcp", provider, "", "") if provider else None
    sent = [
        (type, unknown_checking_proxy(as_sent(props)), f"urn:{index}", f"mine-{index}", None, by)
        for index, (type, props) in enumerate(resources)
    ]
    for policy in sorted(policies(rules.values()), key=_is_for_stack):
        entry = config.get(policy.name)
        settings = as_sent(entry) if isinstance(entry, dict) else {}
        calls = [ResourceValidationArgs(*each, settings) for each in sent]
        if _is_for_stack(policy):
            everything = [PolicyResource(*each, None, [], {}) for each in sent]
            calls = [StackValidationArgs(everything, settings)]
        found = []
        for args in calls:
            try:
                policy.validate(args, lambda message, _urn, found=found: found.append(message))
            except UnknownValueError:
                outcome.put_off.add(policy.name)
        if found:
            outcome.violations[policy.name] = "\n".join(found)
    return outcome


def _is_for_stack(policy):
    return isinstance(policy, StackValidationPolicy)
