"""The promises, checked on every write that reaches the cloud.

The referee reads GKE's pools and the stored JSON for itself, so that it cannot share the planner's
mistakes. With `sharing.Umpire` and the calm in `history`, it checks:

- At every write: no pool in use is deleted, or forced unasked; no foreign pool is changed or
  tainted; no pool loses the fleet's labels without `abandon`; no create passes a maximum or a
  budget; nothing is written under a freeze; no pool is replaced in an outage.
- At every `acquire`: no pool has two holders or is being deleted, and no team is over its cap. The
  nodes are fenced before the job learns of them, and no other holder's pod lands there.
- At the end of a lease: it ends early only by a lawful preemption, after its notice. It expires no
  sooner than one duration after its last renewal, or after an outage.
- At every `resize`: the holder has what it asked for, or is told of the loss.
- In the calm: the fleet converges, no notice is given needlessly, a roll keeps to `maxUnavailable`,
  and `destroy` leaves no pool, Lease, record or taint.

These documented limits are exempt, each only for the pool or the write concerned:

- A pod on a node that joined after the round's last read: the node cannot have been tainted.
- A lease whose Lease was lost while no node had a fence: nothing then says whose the pool is.
- An expiry by a process that cannot tell that there was an outage: it lasted 2 s or less, or the
  process was stalled through it, or started after it and the holder has had its extension.
- A create that hangs past `maxWait`, in its set's maximum: GKE refuses to delete the pool.
- A call decided before the namespace was lost, against a later freeze and, for a create, its
  settings, maximums and budget: GKE takes no fencing token.
- A pool with neither a Lease nor nodes that a list left out, in maximums and budgets: nothing else
  shows it.
- A pool that a stale list did not show as running, in the count for an outage: the round takes it
  to be starting.
- A notice while an entry of the set is backing off: the set cannot grow there.
- Dropped settings on a pool older than its Lease: only the Lease says which came from the set.
- A taint on a pool that lost its Lease just as it was abandoned: the pool is then somebody else's.

A budget from Compute is judged by the most room that others have ever left. The length of a
back-off is left to unit tests.
"""

import json
import math
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from datetime import datetime

from tests.simulation.virtual_time import now
from tests.support.specs import FLEET, ZONE
from tpu_pools.spec.durations import parse_go_duration

EPOCH = 1_800_000_000.37
_CLOCK_ERROR, _UNNOTICED = 1.0, 2.0
"""An outage that is no longer than a watch may take to reconnect is not told from that."""
_GOING = ("returning", "deleting")
FENCE = "tpu-pools/holder"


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
    listed: Mapping[str, str] = field(default_factory=dict)
    """Each pool's status in its last list, which may have been stale or short."""
    sure_of: float = 0.0
    """Its last grant pass saw whatever happened before this time."""
    started: float = 0.0
    stalled_until: float = 0.0
    is_job: bool = False
    """Whether it has only the job role."""


def set_of(pool):
    labels = pool["config"].get("labels", {}) if pool else {}
    return labels["tpu-pools/set"] if labels.get("tpu-pools/fleet") == FLEET else None


def is_shared(pool):
    """Whether it is a pool of slices, and no slice itself."""
    return "tpu-pools/shared" in pool["config"].get("labels", {}) and "nodePool" not in pool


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
        """When each pool last lost its Lease while it had no fence to name its holder."""
        self._traceless = {}
        """And while it had no node at all."""
        self.untraceable = set()
        """Pools whose Lease was taken from the fleet, and has not been written since."""
        self._made, self._asked = {}, {}
        """When each pool appeared, and when its Lease began to wait for it."""
        self._forced = set()
        self._returning = set()
        self._deleting = set()
        self.without_a_past = set()
        """Pools that have been adopted or abandoned, or have lost their Lease."""
        self.forgot_at = self._thawed_at = -math.inf
        self._unfenced = set()
        """Pools whose create was decided before the namespace was lost, and landed after."""
        self._renewed = {}
        """When each holder's ask was last renewed, and for how long."""
        self._outages = []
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
        for pool in self._world.ours() | self._world.our_node_pools():
            self.lease_gone(pool)
        self._freezes = []
        if record:
            self.recorded(record["data"]["state.json"])

    def leases_replaced(self, before, after):
        """Both are the Leases by name, around a change that the fleet did not make."""
        self.untraceable |= {name.removeprefix("pool-") for name in before}
        self.untraceable -= {name.removeprefix("pool-") for name in after}

    def lease_gone(self, pool):
        self.without_a_past.add(pool)
        nodes = self._world.nodes_of(pool)
        if not nodes:
            self._traceless[pool] = now()
        if not any(map(self._world.fence_on, nodes)):
            self._unknowable[pool] = now()

    def went_down(self, until):
        self._outages.append((now(), until))

    def frozen(self, freeze, began):
        """Called when `freeze` has returned. Meanwhile it may have been thawed, or lost."""
        if began > self.forgot_at and began >= self._thawed_at:
            self._world.tally["freezes"] += 1
            self._freezes.append(freeze)

    def thawing(self):
        self._freezes, self._thawed_at = [], now()

    def resized(self, lease, slices):
        if len(lease.slices) < slices and not lease.lost:
            self._world.violated(f"{lease.holder} resized to {slices}, and got {lease.slices}")

    def untroubled(self, lease, born):
        """Called for a holder that nothing has kept from renewing, but an outage for all.

        It may have re-attached to a pool that was taken from its job, which began at `born`.
        """
        for pool, (_, why) in lease._lost.items():
            taken = max(self._evicted.get(pool, -1), self._unknowable.get(pool, -1))
            if taken < born:
                self._world.violated(f"{lease.holder} lost {pool} for nothing: {why}")

    def reserved(self, chips):
        self._room = max(self._room, chips)

    def recorded(self, document):
        self._records.append((now(), json.loads(document)))

    def evicted(self, pool):
        self._evicted[pool] = now()

    def restarted(self, holder):
        self._tenures = [tenure for tenure in self._tenures if tenure[0].holder != holder]

    def lease_written(self, sender, pool, before, after):
        lease = state_of(after)
        self.untraceable.discard(pool)
        if since := lease.get("waiting_since"):
            self._asked[pool] = since - EPOCH
        if lease.get("state") == "returning" and pool not in self._returning:
            self._check_guard(sender, pool, lease)
        self._returning = self._returning - {pool} | (
            {pool} if lease.get("state") in _GOING else set()
        )
        names = {pool, lease["set"], lease.get("parent")}
        if lease.get("forced") and names & sender.forces:
            self.evicted(pool)
        self._check_end(sender, pool, before, after)
        if not lease.get("forced") or pool in self._forced:
            return
        if not names & sender.forces:
            if before and state_of(before).get("forced"):
                return  # An order for an earlier pool is back from a backup. It excuses no delete.
            self._world.violated(f"{sender.name} forced {pool} unasked")
        self._world.tally["forced"] += 1
        self._forced.add(pool)

    def ask_written(self, sender, before, after):
        spec, ask = after["spec"], state_of(after)
        if ask.get("waiter") and (before is None or before["spec"] != spec) and not is_void(after):
            renewed = datetime.fromisoformat(spec["renewTime"]).timestamp() - EPOCH
            self._renewed[holder_of(after)] = min(renewed, now()), spec["leaseDurationSeconds"]
        if before and is_void(after) and not is_void(before):
            self._check_expiry(sender, holder_of(after))
        told = pools_in(after) - pools_in(before)
        for pool in sorted(told) if before and before["spec"] == spec and not sender.is_job else ():
            self._check_fence(sender, pool, holder_of(after))

    def pod_placed(self, holder, node):
        """A holder's pod never lands on a node that was fenced for another."""
        world = self._world
        world.tally["holders' pods"] += 1
        pool = world.slice_of(node)
        others = [it for it in self.believers(pool) if it != holder]
        if others and capacity_of(world.pools[pool]) != "flex-start":
            world.violated(f"a pod of {holder} landed on {pool}, which is leased to {others[0]}")

    def fenced_again(self, pool, node):
        world = self._world
        is_settled = node in world.nodes_of(pool) and world.joined[node] < now() - 1
        if is_settled and (holders := self.believers(pool)) and not world.fence_on(node):
            world.violated(f"{node} came back, and is still without its fence for {holders[0]}")

    def node_written(self, sender, pool, marks):
        ours = set_of(self._world.node_pools[pool])
        if not (ours or self._adopts(sender, pool) or (pool in self.without_a_past and not marks)):
            self._world.violated(f"a node of the foreign pool {pool} was tainted")

    def pool_changed(self, name, before, after):
        if after is None or after["status"] != "STOPPING":
            self._deleting.discard(name)
        if before is None:
            self._made[name] = now()
        if after is None:
            self.without_a_past.discard(name)
            self.unready_since.pop(name, None)
        elif before and set_of(before) != set_of(after):
            self._world.tally["adopted" if set_of(after) else "abandoned"] += 1
            self.without_a_past.add(name)
            self.evicted(name)  # The lease on an abandoned pool ends.

    def called(self, sender, method, name, body, before, after):
        """A write has reached GKE. If that refused it, `after` is `before`."""
        if self._is_fenced(sender):
            self._check_freezes(method, name, set_of(before or (body or {}).get("nodePool")))
        if method == "DELETE" and before and not set_of(before):
            self._world.violated(f"DELETE of the foreign pool {name}")
        elif after is not before:
            self.took_effect(sender, method, name, body, before, after)

    def group_called(self, sender, method, name, pool):
        if not set_of(pool):
            self._world.violated(f"{method} of {name} in the foreign pool {pool['name']}")
        elif self._is_fenced(sender):
            self._check_freezes(method, name, set_of(pool))

    def _is_fenced(self, sender):
        """With the writer Lease lost, a turn that had begun overlaps the next ones."""
        return sender.record_seen >= self.forgot_at

    def took_effect(self, sender, method, name, body, before, after):
        world, fenced = self._world, self._is_fenced(sender)
        if method != "PUT" and is_shared(after):
            world.tally["shared pools"] += method == "POST"
            if not fenced:
                self.without_a_past.add(name)
            own = (it for it, vm in world.pools.items() if vm.get("nodePool") == name)
            for vm in own if method == "DELETE" else ():
                if self._made[vm] <= sender.all_seen:
                    world.violated(f"{name} was deleted with its slice {vm}")
        elif method == "POST":
            world.tally["shared slices"] += "nodePool" in after
            world.tally["creates"] += 1
            self._forced.discard(name)
            self._unfenced.discard(name)
            if not fenced:
                self.without_a_past.add(name)  # Its Lease was lost while the call was on its way.
                self._unfenced.add(name)
            known = [it for it in world.ours().values() if self._could_count(sender, it, after)]
            self._check_bounds(sender, after, known)
            self._check_budget(sender, after, known)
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
        for pool in lease.slices:
            believers = self.believers(pool)
            if len(believers) > 1:
                world.violated(f"{pool} is leased to {believers} at once")
            if believers and pool in self._deleting:
                world.violated(f"{lease.holder} was handed {pool}, which is being deleted")

    def _check_cap(self, holder):
        chips = Counter()
        for name, pool in self._world.pools.items():
            chips.update(dict.fromkeys(self.believers(name), 4 * hosts_of(pool)))
        self._world.umpire.check_cap(holder, chips)

    def believers(self, pool):
        """Holders that have not been told of a loss, and are within their last renewal's time.

        With neither its Lease nor a fence, nothing in the cluster says whose a pool is.
        """
        since = max(self._evicted.get(pool, -1), self._unknowable.get(pool, -1))
        return sorted(
            {
                lease.holder
                for lease, began in self._tenures
                if pool in lease.slices and since < began and now() < lease._handle.valid_until
            }
        )

    def _check_end(self, sender, pool, before, after):
        """Only an order or a preemption ends a hold that its holder still counts on."""
        holder, lease = before and holder_of(before), state_of(after)
        is_ordered = lease.get("forced") or lease.get("notice", {}).get("served")
        if (
            holder
            and holder != holder_of(after)
            and not is_ordered
            and holder in self.believers(pool)
        ):
            self._world.violated(f"{sender.name} ended the lease of {holder} on {pool} early")

    def _check_fence(self, sender, pool, holder):
        """A job hears of a pool only once the nodes that the round could know are fenced."""
        world = self._world
        known = (it for it in world.nodes_of(pool) if world.joined[it] < sender.sure_of)
        taken = max(self._evicted.get(pool, -1), self.forgot_at) >= sender.sure_of
        if not taken and (open_ := [it for it in known if world.fence_on(it) != holder]):
            world.violated(f"{holder} was told of {pool} before {open_[0]} was fenced")

    def _check_expiry(self, sender, holder):
        """A holder has one duration from its last renewal, or from an outage within that."""
        self._world.tally["expiries"] += 1
        own = (it for it in self._world.kube.objects["leases"].values() if holder_of(it) == holder)
        is_reprieved = any("reprieve" in state_of(it).get("hold", {}) for it in own)
        renewed, duration = self._renewed[holder]
        ends = renewed + duration
        for down, up in self._outages:
            noticed = up - down > _UNNOTICED and sender.stalled_until < down
            # A process that started later gives a holder no second reprieve.
            noticed &= sender.started < down or not is_reprieved
            if noticed and down < ends - _CLOCK_ERROR:
                ends = max(ends, up + duration)
        if now() + _CLOCK_ERROR < ends:
            self._world.violated(f"{sender.name} expired {holder} {ends - now():.1f} s early")

    def _could_count(self, sender, pool, new):
        """Only a list shows a pool that has neither a Lease nor nodes."""
        name = pool["name"]
        if pool is new:
            return name not in self._unfenced
        is_added = "nodePool" in pool and ("POST", name) not in self._world.ordered
        if is_added and self._made[name] > sender.all_seen:
            return False  # Somebody else has added it since the sender looked.
        traceless = name in self._unfenced or self._traceless.get(name, -1) >= self._made[name]
        return pool.get("nodePool", name) in sender.listed or not traceless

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
        listed = {name for name, status in sender.listed.items() if status == "RUNNING"}
        running = {it for it in running if world.pools[it].get("nodePool", it) in listed}
        cut_off = {name for name, since in self.unready_since.items() if since < sender.all_seen}
        # A flex-start pool may have no node to cut off.
        down = set(filter(world.has_unready_nodes, cut_off & running))
        down -= self._returning | self.preempted.keys()
        outage = len(down) > max(2, len(world.ours()) / 5)
        if outage and pool in down and lease["reason"].startswith("unready"):
            world.violated(f"{pool} was given back in an outage of {len(down)} pools")

    def _check_known(self, sender, pool, set_name):
        known = (each["spec"]["sets"] | each["removed"] for each in self._since(sender))
        if not (sender.name.startswith("pulumi") or any(set_name in sets for sets in known)):
            self._world.violated(f"{pool} was deleted, though the record knows no set {set_name}")

    def _check_unused(self, sender, pool):
        world = self._world
        if believers := self.believers(pool):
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

    def _check_bounds(self, sender, new, known):
        name = set_of(new)
        pools = [pool for pool in known if set_of(pool) == name]
        specs = self.specs(sender, name)
        most = max(map(_most, specs), default=0)
        if sum(not self._is_hung(it, specs) for it in pools) > most:
            self._world.violated(f"set {name} has {len(pools)} pools, and its maximum is {most}")
        count = sum(_entry_of(pool) == _entry_of(new) for pool in pools)
        most = max((_entries(spec).get(_entry_of(new), 0) for spec in specs), default=0)
        if count > most:
            self._world.violated(f"set {name} has {count} pools on {_entry_of(new)}, not {most}")

    def _is_hung(self, pool, specs):
        """GKE refuses to delete a pool whose create runs, so past `maxWait` it is not counted."""
        entries = (it for spec in specs for it in _listed(spec) if isinstance(it, dict))
        waits = [parse_go_duration(it["maxWait"]) for it in entries if "maxWait" in it]
        late = now() - self._asked.get(pool["name"], now()) + _CLOCK_ERROR >= min(
            waits, default=3600
        )
        return late and pool["status"] == "PROVISIONING"

    def _check_budget(self, sender, new, known):
        if capacity_of(new) != "reservation":
            return
        chips = sum(4 * hosts_of(pool) for pool in known if capacity_of(pool) == "reservation")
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
    return most + max(spec.get("maxSurge", 0), spec.get("returnToPreferred", False))


def _entry_of(pool):
    return capacity_of(pool), pool["locations"][0]


def _listed(spec):
    return spec["capacity"] if isinstance(spec["capacity"], list) else [spec["capacity"]]


def _entries(spec):
    """How many pools a set may have on each capacity and zone."""
    entries = ({"type": entry} if isinstance(entry, str) else entry for entry in _listed(spec))
    return {
        (entry.get("type", "reservation"), entry.get("zone", ZONE)): entry.get("max", math.inf)
        for entry in entries
    }


def state_of(lease):
    """A Lease's document, with the fields of a pool's five records at its top level."""
    if lease is None:
        return {}
    state = json.loads(lease["metadata"]["annotations"]["tpu-pools/state"])
    for record in ("use", "phase", "orders", "facts", "applied"):
        state |= state.pop(record, {})
    return state


def holder_of(lease):
    return lease["spec"].get("holderIdentity")


def is_void(ask):
    return state_of(ask).get("answer", {}).get("expired")


def pools_in(ask):
    """Those that its answer lists."""
    answer = state_of(ask).get("answer", {})
    return {pool for _, pools in answer.get("groups", ()) for pool in pools}
