"""What a seed draws: the rates of faults, and the fleets that operators declare."""

from dataclasses import dataclass

from tests.simulation.process import CLUSTER
from tests.support import specs
from tpu_pools import SpecError
from tpu_pools.spec.fleet import FleetSpec

LIMITS = {"poll": 1.5, "settle": 1.5, "requestTimeout": 4, "leaseDuration": 9, "retryAfter": 4}
ADOPTABLE = {"a": "legacy-a", "b": "legacy-b"}
"""Another tool's pools, by the set that may be told to adopt them."""
AUTOSCALED = {"a": "autoscaled-a", "b": "autoscaled-b"}
"""Likewise, pools of single-host nodes that GKE autoscales."""
ROOM_FOR_ALL = 512
_CHANGES = [
    *["scaling"] * 6,
    *["remove"] * 2,
    "accelerator",
    "adopt",
    "budget",
    "capacity",
    "deletionPolicy",
    "diskSizeGb",
    "labels",
    "leaseOnly",
    "workloadPolicy",
]
_RESERVED = {"reservation": "res"}
_CAPACITIES = [
    "on-demand",
    "spot",
    [{"type": "spot", "maxWait": 15}, {"type": "on-demand", "max": 2}],
    [{"type": "on-demand", "zone": "us-east5-a", "max": 1}, "spot"],
    ["spot", {"type": "flex-start", "maxWait": 15}],
    _RESERVED,
    _RESERVED,
    [_RESERVED, "spot"],
]


@dataclass
class Weather:
    """Chances are per request."""

    latency: float = 0.02
    crash: float = 0.0
    stall: float = 0.0
    late: float = 0.0
    """The connection breaks at once, and the request arrives later."""
    throttled: float = 0.0
    lost: float = 0.0
    short: float = 0.0
    stale: float = 0.0
    """These two are per list of pools."""
    lag: float = 0.0
    """The most seconds by which a watch is behind."""
    dropped: float = 0.0
    """Per event of a watch."""

    @classmethod
    def drawn(cls, dice):
        return cls(
            latency=dice.choice([0.01, 0.05, 0.2]),
            crash=dice.choice([0, 0.001, 0.004]),
            stall=dice.choice([0, 0.002, 0.008]),
            late=dice.choice([0, 0.2, 0.6]),
            throttled=dice.choice([0, 0, 0.2]),
            lost=dice.choice([0, 0, 0.3]),
            short=dice.choice([0, 0, 0.2]),
            stale=dice.choice([0, 0, 0.2]),
            lag=dice.choice([0, 0.5, 4]),
            dropped=dice.choice([0, 0.01, 0.05]),
        )


class Declarations:
    """A fleet's config, and the changes that an operator makes to it."""

    def __init__(self, dice, sharing, shares_pools=False):
        self._dice, self._sharing, self.shares_pools = dice, sharing, shares_pools
        self.budget = dice.choice([24, 32, 48, None, None])
        """In chips. None leaves it to Compute."""
        self.limits = LIMITS | {"operations": dice.choice([2, 100, 100])}
        self._sets = {name: self._new_set(name) for name in "ab"[: dice.choice([1, 2, 2])]}
        while not self._is_valid():
            self._change()

    def spec(self):
        budget = {"chips": self.budget} if self.budget else {}
        config = specs.config(
            CLUSTER,
            {name: _without_blanks(_coherent(name, keys)) for name, keys in self._sets.items()},
            reservations={"res": {"name": "res", **budget}},
            limits=self.limits,
            timeout=300,
            **self._sharing.fleet_keys(),
        )
        return FleetSpec.parse(config)

    def change(self):
        """Make one change that the config's own checks accept."""
        before = self.budget, dict(self._sets)
        self._change()
        if not self._is_valid():
            self.budget, self._sets = before

    def _is_valid(self):
        try:
            self.spec()
        except SpecError:
            return False
        return True

    def _change(self):
        dice = self._dice
        name = dice.choice("ab")
        old = self._sets.get(name)
        if old is None:
            self._sets[name] = self._new_set(name)
            return
        kind = dice.choice(_CHANGES + ["slicesPerPool"] * self.shares_pools)
        if kind == "remove":
            del self._sets[name]
        elif kind == "budget":
            self.budget = dice.choice([16, 24, 32, 48, None])
        else:
            self._sets[name] = old | {kind: self._new_set(name)[kind]}

    def make_room(self):
        """Take away whatever would keep a set from its minimum."""
        self.budget = self.budget and ROOM_FOR_ALL
        self._set_everywhere(workloadPolicy=None, adopt=None)
        for name, keys in self._sets.items():
            # An entry at its maximum has no room for a surge.
            if any(isinstance(entry, dict) and "max" in entry for entry in keys["capacity"]):
                self._sets[name] = keys | {"maxUnavailable": max(1, keys.get("maxUnavailable", 1))}

    def outdate(self):
        self._set_everywhere(diskSizeGb=300)

    def _set_everywhere(self, **keys):
        self._sets = {name: old | keys for name, old in self._sets.items()}

    def _new_set(self, name):
        dice = self._dice
        low, high = dice.choice([0, 0, 1, 2]), dice.choice([2, 3, 4])
        keys = {
            "accelerator": dice.choice(["v6e-8", "v6e-8", "v6e-16", "v6e-4"]),
            "capacity": dice.choice(_CAPACITIES),
            "priority": dice.choice([0, 1]),
            "ttlAfterFinished": dice.choice([0, 0, 5]),
            "replaceUnreadyAfter": 8,
            "maxUnavailable": dice.choice([1, 1, 2]),
            "diskSizeGb": dice.choice([100, 200]),
            "labels": dice.choice([{}, {"team": "x"}, {"team": "y"}]),
            "leaseOnly": dice.random() < 0.1,
            "deletionPolicy": "abandon" if dice.random() < 0.15 else "delete",
            "workloadPolicy": None,
            "adopt": None,
        }
        if (rare := dice.random()) < 0.1:
            keys["job"] = {"namespace": "default", "name": "train"}
        elif rare < 0.3:
            # The second exists only if the set has had such a pool, and has abandoned it.
            adopt = [ADOPTABLE[name], specs.name(name, 0)]
            keys |= {"accelerator": "v6e-8", "capacity": ["on-demand", "spot"], "adopt": adopt}
        elif rare < 0.33:
            keys["workloadPolicy"] = "missing"  # GKE calls every create invalid.
        if self.shares_pools:
            keys["slicesPerPool"] = dice.choice([None, 2, 2, 3, 8])
            keys["accelerator"] = dice.choice([keys["accelerator"], *["v6e-4"] * 5])
        kind = dice.choice(["fixed", "elastic", "demand", "demand"])
        if kind == "fixed":
            return self._sharing.added_to(specs.fixed(dice.choice([0, 1, 2, 3]), **keys))
        return self._sharing.added_to(getattr(specs, kind)(low, high, **keys))


def _coherent(name, keys):
    """Only some sets can have `slicesPerPool`, and they adopt another pool."""
    if not keys.get("slicesPerPool"):
        return keys
    if keys["accelerator"] != "v6e-4" or "job" in keys or "flex-start" in str(keys["capacity"]):
        return keys | {"slicesPerPool": None}
    return keys | {"adopt": keys["adopt"] and [AUTOSCALED[name]], "workloadPolicy": None}


def _without_blanks(keys):
    return {key: value for key, value in keys.items() if value is not None}
