"""The promises, checked on every write that reaches the cloud.

It reads GKE's pools and the stored JSON for itself, so that it cannot share the planner's mistakes.
"""

import json
import math
from collections import Counter
from dataclasses import dataclass

from tests.simulation.virtual_time import now
from tests.support.specs import FLEET, ZONE

EPOCH = 1_800_000_000.37
_TURN = 16
_GOING = ("returning", "deleting")


@dataclass(frozen=True)
class Sender:
    """A process, as it was when it sent a request."""

    name: str
    forces: frozenset[str] = frozenset()
    """The sets and pools that its operator has told it to force."""
    record_seen: float = 0.0
    nodes_seen: float = 0.0
    """When it had last read each."""
    all_seen: float = 0.0
    """Its last snapshot shows whatever happened before this time."""
    misled: bool = False
    """Whether its last list of pools was stale."""


def set_of(pool):
    labels = pool["config"].get("labels", {}) if pool else {}
    return labels["tpu-pools/set"] if labels.get("tpu-pools/fleet") == FLEET else None


def hosts_of(pool):
    topology = pool.get("placementPolicy", {}).get("tpuTopology", "2x2")
    return math.prod(map(int, topology.split("x"))) // 4


def capacity_of(pool):
    config = pool["config"]
    if config.get("reservationAffinity", {}).get("values"):
        return "reservation"
    return (
        "flex-start" if config.get("flexStart") else "spot" if config.get("spot") else "on-demand"
    )


class Referee:
    def __init__(self, world):
        self._world = world
        self._records = []
        self._room = 0
        """The most chips that others have ever left of the reservation."""
        self._tenures = []
        """(lease, when its acquire began) for every lease that a holder has been given."""
        self._evicted = {}
        """When each pool was last taken from its holder, by force or by hand."""
        self._unknowable = {}
        """When each pool last lost its Lease while it had no node for a holder to know it by."""
        self.untraceable = set()
        """Pools whose Lease was taken from the fleet, and has not been written since."""
        self._forced = set()
        self._returning = set()
        self._deleting = set()
        self.without_a_past = set()
        """Pools that have been adopted or abandoned, or have lost their Lease."""
        self.forgot_at, self.lost_a_lease = -math.inf, False
        self.preempted = {}
        self.unready_since = {}
        """For each pool whose nodes the network has cut off."""
        self._freezes = []
        self.rolling = {}
        """While set, each set's size and how many of its pools may be down."""

    def forgot(self, record):
        """The fleet's namespace has been emptied, or put back to a backup with this record."""
        self._world.tally["rollbacks"] += 1
        self.forgot_at = now()
        for pool in self._world.ours():
            self.lease_gone(pool)
        self._freezes = []
        if record:
            self.recorded(record["data"]["state.json"])

    def leases_replaced(self, before, after):
        """Both are the names of the Leases, around a change that the fleet did not make."""
        self.untraceable |= {name.removeprefix("pool-") for name in before}
        self.untraceable -= {name.removeprefix("pool-") for name in after}

    def lease_gone(self, pool):
        self.without_a_past.add(pool)
        if not self._world.nodes_of(pool):
            self._unknowable[pool] = now()

    @property
    def has_two_writers(self):
        """With the writer Lease lost, one process's turn can overlap the next one's."""
        return now() < self.forgot_at + 2 * _TURN

    def frozen(self, freeze):
        """Called when `freeze` has returned."""
        if not self.has_two_writers and freeze.since - EPOCH > self.forgot_at + 2 * _TURN:
            self._world.tally["freezes"] += 1
            self._freezes.append(freeze)

    def thawing(self):
        self._freezes = []

    def resized(self, lease, slices):
        if len(lease.pools) < slices and not lease.lost:
            self._world.violated(f"{lease.holder} resized to {slices}, and got {lease.pools}")

    def untroubled(self, lease, began, born):
        """Called for a holder that nothing has kept from renewing.

        It may have re-attached to a pool that was taken from its job, between `born` and `began`.
        """
        touched = any(at >= began for at in (*self._evicted.values(), *self.preempted.values()))
        touched |= any(self._evicted.get(pool, -1) >= born for pool in lease.trouble)
        touched |= any(self._unknowable.get(pool, -1) >= began for pool in lease.trouble)
        if lease.lost and not touched:
            self._world.violated(f"{lease.holder} lost its lease for nothing: {lease.trouble}")

    def reserved(self, chips):
        self._room = max(self._room, chips)

    def recorded(self, document):
        self._records.append((now(), json.loads(document)))

    def evicted(self, pool):
        self._evicted[pool] = now()

    def restarted(self, holder):
        self._tenures = [tenure for tenure in self._tenures if tenure[0].holder != holder]

    def lease_written(self, sender, pool, document, before):
        lease = json.loads(document)
        self.untraceable.discard(pool)
        if lease.get("state") == "returning" and pool not in self._returning:
            self._check_guard(sender, pool, lease)
        self._returning = self._returning - {pool} | (
            {pool} if lease.get("state") in _GOING else set()
        )
        if lease.get("forced") and {pool, lease["set"]} & sender.forces:
            self.evicted(pool)
        if not lease.get("forced") or pool in self._forced:
            return
        if not {pool, lease["set"]} & sender.forces:
            if _is_forced(before):
                return  # An order for an earlier pool is back from a backup. It excuses no delete.
            self._world.violated(f"{sender.name} forced {pool} unasked")
        self._world.tally["forced"] += 1
        self._forced.add(pool)

    def node_written(self, sender, pool, marks):
        ours = set_of(self._world.pools[pool])
        if not (ours or self._adopts(sender, pool) or (pool in self.without_a_past and not marks)):
            self._world.violated(f"a node of the foreign pool {pool} was tainted")

    def pool_changed(self, name, before, after):
        if after is None or after["status"] != "STOPPING":
            self._deleting.discard(name)
        if after is None:
            self.without_a_past.discard(name)
            self.unready_since.pop(name, None)
        elif before and set_of(before) != set_of(after):
            self._world.tally["adopted" if set_of(after) else "abandoned"] += 1
            self.without_a_past.add(name)
            self.evicted(name)  # The lease on an abandoned pool ends.

    def called(self, sender, method, name, body, before, after):
        """A write has reached GKE. If that refused it, `after` is `before`."""
        world = self._world
        self._check_freezes(method, name, set_of(before or (body or {}).get("nodePool")))
        if method == "DELETE" and before and not set_of(before):
            world.violated(f"DELETE of the foreign pool {name}")
        elif after is before:
            return
        elif method == "POST":
            world.tally["creates"] += 1
            self._forced.discard(name)
            if sender.record_seen < self.forgot_at:
                self.without_a_past.add(name)  # Its Lease was lost while the call was on its way.
            if not self.has_two_writers:
                self._check_bounds(sender, after)
                self._check_budget(sender, after)
        elif method == "DELETE":
            world.tally["deletes"] += 1
            self._deleting.add(name)
            self._check_unused(sender, name)
            self._check_known(sender, name, set_of(before))
            self._check_roll(set_of(before))
        else:
            self._check_update(sender, name, before, body)

    def handed(self, lease, began):
        """Called when `acquire` or `resize` has returned."""
        world = self._world
        world.tally["leases"] += 1
        self._tenures = [*(t for t in self._tenures if t[0] is not lease), (lease, began)]
        self._check_cap(lease.holder)
        for pool in lease.pools:
            believers = self._believers(pool)
            if len(believers) > 1:
                world.violated(f"{pool} is leased to {believers} at once")
            if believers and pool in self._deleting:
                world.violated(f"{lease.holder} was handed {pool}, which is being deleted")

    def _check_cap(self, holder):
        """A lease that has been lost from the cluster counts for nobody until it is put back."""
        if self.forgot_at == -math.inf and not self.lost_a_lease:
            chips = Counter()
            for name, pool in self._world.pools.items():
                chips.update(dict.fromkeys(self._believers(name), 4 * hosts_of(pool)))
            self._world.umpire.check_cap(holder, chips)

    def _believers(self, pool):
        since = self._evicted.get(pool, -1)
        return sorted(
            {
                lease.holder
                for lease, began in self._tenures
                if pool in lease.pools and not lease.lost and since < began
            }
        )

    def _since(self, sender):
        """The records that a sender may have acted on. It is judged by the most generous."""
        first = max(i for i, (at, _) in enumerate(self._records) if at <= sender.record_seen)
        return [record for _, record in self._records[first:]]

    def specs(self, sender, name):
        sets = (record["spec"]["sets"] for record in self._since(sender))
        return [each[name] for each in sets if name in each]

    def _adopts(self, sender, pool):
        return any(
            pool in spec.get("adopt", ())
            for record in self._since(sender)
            for spec in record["spec"]["sets"].values()
        )

    def _check_freezes(self, method, pool, set_name):
        write = {"POST": "creates", "DELETE": "deletes"}.get(method, "updates")
        for freeze in self._freezes:
            covers = freeze.set in (None, set_name) and freeze.only in (None, write)
            if covers and EPOCH + now() < (freeze.until or math.inf):
                self._world.violated(f"{method} of {pool} under a freeze")

    def _check_guard(self, sender, pool, lease):
        world = self._world
        running = {name for name, it in world.ours().items() if it["status"] == "RUNNING"}
        cut_off = {name for name, since in self.unready_since.items() if since < sender.all_seen}
        # A flex-start pool may have no node to cut off.
        down = set(filter(world.has_unready_nodes, cut_off & running))
        down -= self._returning | self.preempted.keys()
        outage = len(down) > max(2, len(world.ours()) / 5) and not sender.misled
        if outage and pool in down and lease["reason"].startswith("unready"):
            world.violated(f"{pool} was given back in an outage of {len(down)} pools")

    def _check_known(self, sender, pool, set_name):
        known = (each["spec"]["sets"] | each["removed"] for each in self._since(sender))
        if not (sender.name.startswith("pulumi") or any(set_name in sets for sets in known)):
            self._world.violated(f"{pool} was deleted, though the record knows no set {set_name}")

    def _check_unused(self, sender, pool):
        world = self._world
        if believers := self._believers(pool):
            world.violated(f"{pool} was deleted under its holder {believers[0]}")
        # The documented limit: a node that joins after the last look cannot have been tainted.
        known = [node for node in world.nodes_of(pool) if world.joined[node] <= sender.nodes_seen]
        if pool not in self._forced and (pods := world.pods_on(known)):
            world.violated(f"{pool} was deleted under pod {pods[0]}")

    def _check_update(self, sender, name, pool, body):
        world, owner = self._world, set_of(pool)
        world.tally["updates"] += 1
        if owner is None and not self._adopts(sender, name):
            world.violated(f"PUT of the foreign pool {name}")
        if owner and "labels" in body and not set_of({"config": body["labels"]}):
            last = (record.get("removed", {}).get(owner, {}) for record in self._since(sender))
            if all(spec.get("deletionPolicy") != "abandon" for spec in last):
                world.violated(f"{name} was leaked: it lost the fleet's labels")

    def _check_bounds(self, sender, new):
        name = set_of(new)
        pools = [pool for pool in self._world.pools.values() if set_of(pool) == name]
        specs = self.specs(sender, name)
        most = max(map(_most, specs), default=0)
        if len(pools) > most:
            self._world.violated(f"set {name} has {len(pools)} pools, and its maximum is {most}")
        count = sum(_entry_of(pool) == _entry_of(new) for pool in pools)
        most = max((_entries(spec).get(_entry_of(new), 0) for spec in specs), default=0)
        if count > most:
            self._world.violated(f"set {name} has {count} pools on {_entry_of(new)}, not {most}")

    def _check_budget(self, sender, new):
        if capacity_of(new) != "reservation":
            return
        pools = filter(set_of, self._world.pools.values())
        chips = sum(4 * hosts_of(pool) for pool in pools if capacity_of(pool) == "reservation")
        aliases = (record["spec"]["reservations"]["res"] for record in self._since(sender))
        if chips > (budget := max(alias.get("chips", self._room) for alias in aliases)):
            self._world.violated(f"the fleet has {chips} reserved chips, and a budget of {budget}")

    def _check_roll(self, name):
        if name not in self.rolling:
            return
        world, (size, allowed) = self._world, self.rolling[name]
        world.tally["rolled"] += 1
        pools = world.pools.values()
        down = size - sum(
            pool["status"] == "RUNNING"
            or (pool["status"] == "ERROR" and world.hosts[pool["name"]] == hosts_of(pool))
            for pool in pools
            if set_of(pool) == name
        )
        if down > allowed:
            world.violated(f"a roll has {down} pools of set {name} down, and may have {allowed}")


def _most(spec):
    bounds = (spec["scaling"], *spec["scaling"].get("schedule", ()))
    most = max(each.get("size", each.get("max", 0)) for each in bounds)
    return most + spec.get("returnToPreferred", False)


def _entry_of(pool):
    return capacity_of(pool), pool["locations"][0]


def _entries(spec):
    """How many pools a set may have on each capacity and zone."""
    listed = spec["capacity"] if isinstance(spec["capacity"], list) else [spec["capacity"]]
    entries = ({"type": entry} if isinstance(entry, str) else entry for entry in listed)
    return {
        (entry.get("type", "reservation"), entry.get("zone", ZONE)): entry.get("max", math.inf)
        for entry in entries
    }


def _is_forced(lease):
    return lease and json.loads(lease["metadata"]["annotations"]["tpu-pools/state"]).get("forced")
