"""What a seed draws: the rates of faults, and the fleets that operators declare."""

from dataclasses import dataclass

from tests.simulation.process import CLUSTER
from tests.simulation.world import CHIPS
from tests.support import specs
from tpu_pools.spec.fleet import FleetSpec

LIMITS = {"poll": 1.5, "settle": 1.5, "requestTimeout": 4, "leaseDuration": 9, "retryAfter": 4}
_RESERVED = {"reservation": "res"}
_CAPACITIES = [
    "on-demand",
    "spot",
    ["spot", {"type": "on-demand", "max": 2}],
    [{"type": "on-demand", "zone": "us-east5-a", "max": 1}, "spot"],
    ["spot", "flex-start"],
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

    @classmethod
    def drawn(cls, dice):
        return cls(
            latency=dice.choice([0.01, 0.05, 0.2]),
            crash=dice.choice([0, 0.001, 0.004]),
            stall=dice.choice([0, 0.002, 0.008]),
            late=dice.choice([0, 0.2, 0.6]),
            throttled=dice.choice([0, 0, 0.2]),
            lost=dice.choice([0, 0, 0.3]),
        )

    def calm(self):
        vars(self).update(vars(Weather()))


class Declarations:
    """A fleet's config, and the changes that an operator makes to it."""

    def __init__(self, dice):
        self._dice = dice
        self._budget = dice.choice([3, 4, 6])
        self.limits = LIMITS | {"operations": dice.choice([2, 100, 100])}
        self._sets = {name: self._new_set() for name in "ab"[: dice.choice([1, 2, 2])]}

    def spec(self):
        config = specs.config(
            CLUSTER,
            self._sets,
            reservations={"res": {"name": "res", "chips": self._budget * CHIPS}},
            limits=self.limits,
            timeout=300,
        )
        return FleetSpec.parse(config)

    def change(self):
        dice = self._dice
        name = dice.choice("ab")
        old = self._sets.get(name)
        if old is None:
            self._sets[name] = self._new_set()
            return
        kind = dice.choice(
            ["scaling"] * 5 + ["diskSizeGb", "labels", "capacity", "remove", "budget"]
        )
        if kind == "remove":
            del self._sets[name]
        elif kind == "budget":
            self._budget = dice.choice([2, 3, 4, 6])
        else:
            self._sets[name] = old | {kind: self._new_set()[kind]}

    def make_room(self):
        """Raise the budget, so that every minimum fits."""
        self._budget = 8

    def _new_set(self):
        dice = self._dice
        low, high = dice.choice([0, 0, 1, 2]), dice.choice([2, 3, 4])
        keys = {
            "capacity": dice.choice(_CAPACITIES),
            "priority": dice.choice([0, 1]),
            "ttlAfterFinished": dice.choice([0, 0, 5]),
            "replaceUnreadyAfter": 8,
            "diskSizeGb": dice.choice([100, 200]),
            "labels": dice.choice([{}, {"team": "x"}, {"team": "y"}]),
        }
        if dice.random() < 0.1:
            keys["job"] = {"namespace": "default", "name": "train"}
        kind = dice.choice(["fixed", "elastic", "demand", "demand"])
        if kind == "fixed":
            return specs.fixed(dice.choice([0, 1, 2, 3]), **keys)
        return getattr(specs, kind)(low, high, **keys)
