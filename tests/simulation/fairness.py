"""The rules of the line, judged by GKE's pools, the stored JSON, and what the jobs asked for.

It looks whenever a burst of writes has ended. Grants, notices, creates and returns are judged at
once; a state that is wrong is a violation when it has lasted. Each violation starts with its kind:

    out of order      rule 1   a job was served in place of one ahead of it
    passed            rule 2   a job took part of what one ahead of it waits for
    kept waiting      rule 3   an ask fits beside all that those ahead of it can need
    bought in vain    rule 3   a create that no minimum, spare or ask that can be completed needs
    idle              rule 3   slices, fences or notices that nothing accounts for
    split gang        rule 4   a job got too few slices, or slices in two zones
    part dropped      rule 4   a gang lost its part during its first back-off
    part kept         rule 4   a gang that GKE goes on refusing did not let go
    unlawful victim   rule 5
    needless victim   rule 5   the winner could do without, cannot fit anyway, or has to wait
    in turn           rule 5   two jobs preempted each other
    no victim         rule 5   an ask waits beside jobs that it plainly may preempt
    dip               rule 6   a slice was returned as soon as demand fell
    false promise              a request was granted, again and again, what it could not acquire
    below minimum              a set stayed short of its minimum
    starved                    an ask that fits was never served
"""

import asyncio
import json
import math
from collections import Counter, defaultdict
from contextlib import suppress
from dataclasses import replace

from tests.simulation.referee import (
    EPOCH,
    capacity_of,
    holder_of,
    hosts_of,
    set_of,
    state_of,
)
from tests.simulation.standing import MARGIN, Entry, Slice, Standing
from tests.simulation.virtual_time import now

PROMPT = 300.0
"""Time enough to return slices, to buy others, and for an elastic job to look."""
_QUIET, _LOOK_EVERY = 0.1, 240.0
_LONGEST_KEEP = 12
"""For a part of a gang, in multiples of `limits.retryAfter`."""


class Judge:
    def __init__(self, world, fleet):
        self._world, self._fleet = world, fleet
        self._jobs, self._present, self._waiting = {}, {}, {}
        """By holder: every last ask, those whose jobs are there, and those not served yet."""
        self._stock, self._backoffs, self._states = {}, {}, {}
        self._last = Standing(fleet, 0, {}, self._jobs, (), frozenset())
        self._wrong_since = {}
        self._made, self._ready, self._last_held = {}, {}, {}
        """When each pool was."""
        self._demand = defaultdict(dict)
        """By set: when it last had each number of slices held."""
        self._wanted = {}
        """When each set last had a job that waited or could grow."""
        self._won = {}
        """By winner and victim: the winner's ask."""
        self._moved = {}
        """When each job last asked, left, or got or lost a slice."""
        self._counted, self._let_down = set(), Counter()

    def asked(self, ask):
        self._world.log(f"{ask} asks")
        self._world.tally["asks"] += 1
        self._jobs[ask.holder] = self._present[ask.holder] = self._waiting[ask.holder] = ask
        self._moved[ask.holder] = now()
        self._world.stirred.set()

    def left(self, holder):
        if self._present.pop(holder, None):
            self._world.log(f"{holder} leaves")
            self._world.tally["gave up"] += bool(self._waiting.pop(holder, None))
            self._moved[holder] = now()
            self._world.stirred.set()

    def decided(self, holder, told, got):
        """An elastic job has acted on `decide`. Once or twice, another may have come between."""
        self._let_down[holder] = self._let_down[holder] + 1 if got < told else 0
        if self._let_down[holder] > 2:
            self._violated("false promise", f"{self._jobs[holder]} is told {told}, and gets {got}")

    def stocked(self, entry, slices):
        self._stock[entry] = slices
        if slices is None:
            del self._stock[entry]

    def close(self):
        for ask in self._waiting.values():
            self._violated("starved", f"{ask} was never served")

    async def watch(self):
        stirred = self._world.stirred
        while True:
            with suppress(TimeoutError):
                await asyncio.wait_for(stirred.wait(), _LOOK_EVERY)
            while stirred.is_set():
                stirred.clear()
                await asyncio.sleep(_QUIET)
            self._look()

    def _look(self):
        before, slices = self._last, self._slices()
        won = [
            it
            for pool, it in slices.items()
            if it.holder and (pool not in before.slices or before.slices[pool].holder != it.holder)
        ]
        waited = tuple(self._waiting.values())
        for each in won:
            self._waiting.pop(each.holder, None)
        waiting = tuple(self._waiting.values())
        self._last = seen = Standing(
            self._fleet, now(), slices, self._jobs, waiting, self._doubts()
        )
        self._remember(before, seen)
        if won:
            undone = slices | {it.pool: it._replace(holder=None) for it in won}
            self._check_grants(replace(seen, slices=undone, waiting=waited), seen, won)
        self._check_notices(before, seen)
        for pool, each in slices.items():
            if (old := before.slices.get(pool)) is None:
                self._check_create(before, seen, each)
            elif old.is_open and old.is_ready and not each.is_open:
                self._check_return(seen, each)
        self._check_what_lasts(seen)

    # Reading

    def _slices(self):
        world, slices = self._world, {}
        for name, pool in world.ours().items():
            lease = world.kube.objects["leases"].get(f"pool-{name}")
            state, holder = self._state(name, lease), lease and holder_of(lease)
            notice = state.get("notice", {}) if holder else {}
            notice = {} if notice.get("served") else notice
            is_sound = pool["status"] in ("PROVISIONING", "RUNNING") and not state.get("failure")
            slices[name] = Slice(
                name,
                set_of(pool),
                Entry(capacity_of(pool), pool["locations"][0]),
                is_ready=pool["status"] == "RUNNING" and world.hosts[name] == hosts_of(pool),
                is_open=is_sound and state.get("state", "open") == "open",
                holder=holder,
                since=state["hold"]["since"] - EPOCH if holder else 0.0,
                claimant=notice.get("claimant"),
                deadline=notice.get("deadline", math.inf) - EPOCH,
            )
        return slices

    def _state(self, name, lease):
        if name not in self._states or self._states[name][0] is not lease:
            self._states[name] = lease, state_of(lease)
        return self._states[name][1]

    def _doubts(self):
        notes = self._world.kube.objects["configmaps"].get("notes")
        failures = json.loads(notes["data"]["state.json"]).get("failures", ()) if notes else ()
        self._backoffs = {
            (it["set"], Entry(*it["entry"].split("/")[:2])): it
            for it in failures
            if it["retry_at"] - EPOCH + MARGIN > now()
        }
        short = ((name, entry) for name in self._fleet.sets for entry in self._stock)
        return frozenset(
            (name, entry)
            for name, entry in (*short, *self._backoffs)
            if entry in self._fleet.sets[name].entries and not entry.is_reserved
        )

    def _remember(self, before, seen):
        for pool, each in seen.slices.items():
            old = before.slices.get(pool)
            if old is None:
                self._made[pool], self._last_held[pool] = now(), -math.inf
            if each.is_ready and not (old and old.is_ready):
                self._ready[pool] = now()
            if each.holder or (old and old.holder):
                self._last_held[pool] = now()
            if old and old.holder != each.holder:
                self._moved |= dict.fromkeys(filter(None, (old.holder, each.holder)), now())
        for name in self._fleet.sets:
            self._demand[name][before.use["set", name]] = now()
        for ask in (*before.waiting, *self._present.values()):
            if len(seen.holds.get(ask.holder, ())) < ask.most:
                self._wanted[ask.set] = now()
        for ask in seen.waiting:
            self._count("long waits", ask, now() - ask.since > 2 * PROMPT)
            self._count("waits at a cap", ask, not seen.is_under_cap(ask, seen.use))
            if not seen.is_in_line(ask, sure=False):
                self._count("out of patience" if self._fleet.could_serve(ask) else "too big", ask)
        for key, backoff in self._backoffs.items():
            self._count("back-offs", (key, backoff["retry_at"]))

    def _count(self, what, which, is_so=True):
        if is_so and (what, which) not in self._counted:
            self._counted.add((what, which))
            self._world.tally[what] += 1

    def _violated(self, kind, text):
        seen = self._last
        for each in seen.slices.values():
            self._world.log(f"the judge sees {each}")
        for ask in seen.waiting:
            self._world.log(f"the judge sees {ask} waiting")
        self._world.violated(f"{kind}: at {now():.0f} s, {text}")

    # Grants

    def _check_grants(self, undone, seen, won):
        for holder in sorted({it.holder for it in won}):
            ask, own = self._jobs[holder], seen.holds[holder]
            new, zones = [it for it in won if it.holder == holder], {it.entry.zone for it in own}
            self._world.tally["gangs"] += len(new) > 1
            if len(own) < ask.least or len(zones) > 1:
                self._violated("split gang", f"{ask} has {len(own)} slices in {sorted(zones)}")
            for other in seen.waiting:
                if now() - other.since < MARGIN or not undone.is_in_line(other, sure=True):
                    continue
                self._world.tally["grants beside a waiter"] += 1
                is_behind = holder in undone.holds or undone.outranks(other, ask)
                # What a job has beyond its least stands behind everyone. Its least may be reserved.
                new.sort(key=lambda it: it.entry.is_reserved)
                beyond = len(new) if is_behind else len(own) - ask.least
                self._check_passing(undone, seen, ask, other, new[:beyond])

    def _check_passing(self, undone, seen, ask, other, taken):
        """`other` is ahead, so it must be no further from its slices for those `taken`."""
        if not taken or seen.fits_by_preempting(other, sparing=[ask.holder]):
            return
        use, size = seen.without(taken), self._fleet.size
        rivals = undone.rivals_of(other)
        capped = use.copy()
        capped["team", other.team] += sum(size(it) for it in rivals if it.team == other.team)
        prey = seen.prey(other, sparing=[ask.holder])
        if ask.team == other.team and not seen.is_under_cap(other, seen.without(prey)):
            what = "room under their team's cap"
        elif seen.is_under_cap(other, capped) and _costs(seen, other, use, seen.use, bool(rivals)):
            what = "slices" if ask.set == other.set else "chips"
        else:
            return
        kind = "out of order" if seen.fits(other, use, sure=True) else "passed"
        self._violated(kind, f"{ask} took {what} that {other} waits for")

    # Notices

    def _check_notices(self, before, seen):
        noticed = defaultdict(list)
        for each in seen.held:
            if each.claimant:
                noticed[each.claimant].append(each)
        for claimant, taken in noticed.items():
            known = {(it.pool, it.holder) for it in before.held if it.claimant == claimant}
            victims = sorted({it.holder for it in taken if (it.pool, it.holder) not in known})
            winner = self._waiting.get(claimant)
            for holder in victims:
                self._world.tally["victims"] += 1
                self._check_victim(before, seen, claimant, self._jobs[holder], taken)
            if victims and winner and (why := _why_needless(seen, winner, taken)):
                self._violated("needless victim", f"{winner} preempts {victims}, though {why}")

    def _check_victim(self, before, seen, claimant, victim, all_taken):
        own, winner = seen.holds[victim.holder], self._waiting.get(claimant)
        taken = [it for it in all_taken if it.holder == victim.holder]
        if 0 < sum(not it.claimant for it in own) < victim.least:
            why = "it is left with a part of its least"
        elif winner:
            why = seen.protection(winner, victim.holder, taken, all_taken)
            self._check_turns(winner, victim, is_stopped=all(it.claimant for it in own))
        elif short := self._fleet.sets.get(claimant.removeprefix("set ")):
            why = len(before.open_in(short.name)) >= short.least and "that set has its minimum"
        else:
            why = now() - self._moved.get(claimant, 0) > MARGIN and "that job does not wait"
        if why:
            self._violated("unlawful victim", f"{winner or claimant} preempts {victim}, but {why}")

    def _check_turns(self, winner, victim, is_stopped):
        """The tables may turn, but only after another job of their teams has come or gone."""
        pair, teams = (winner.holder, victim.holder), (winner.team, victim.team)
        if is_stopped:  # A job that only shrinks does not ask again for that.
            self._won[pair] = winner
        if self._won.get(pair[::-1]) == victim:
            served = min(it.since for it in self._last.holds[victim.holder])
            others = (it for it in self._moved if it not in pair and self._jobs[it].team in teams)
            if all(self._moved[it] < served for it in others):
                self._violated("in turn", f"{winner} preempts {victim}, which had preempted it")

    # Creates and returns

    def _check_create(self, before, seen, new):
        declared, zone = self._fleet.sets[new.set], new.entry.zone
        if now() < PROMPT and not self._jobs:
            return
        idle = sum(not it.holder and it.entry.zone == zone for it in seen.open_in(new.set))
        wanted = max(self._wanted_in(it, declared, zone) for it in (before, seen))
        if idle > wanted:
            text = f"{new.pool} makes {idle} idle slices in {zone}, where {wanted} can be of use"
            self._violated("bought in vain", text)

    def _wanted_in(self, seen, declared, zone):
        wanted = declared.spare
        for ask in (it for it in seen.waiting if it.set == declared.name):
            use = seen.without(seen.prey(ask))
            if seen.is_under_cap(ask, use) and zone in seen.zones_for(ask, use, sure=False):
                wanted += ask.most
            elif declared.spare and seen.is_in_line(ask, sure=False):
                wanted += ask.least  # What is set aside is no spare.
        for holder, own in seen.holds.items():
            if own[0].set == declared.name and own[0].entry.zone == zone:
                wanted += self._jobs[holder].most - sum(not it.claimant for it in own)
        return max(wanted, declared.least - seen.use["set", declared.name])

    def _check_return(self, seen, gone):
        fleet, declared = self._fleet, self._fleet.sets[gone.set]
        self._check_part(seen, gone)
        if self._may_be_given_up(seen, gone):
            return
        self._world.tally["returns for lack of demand"] += 1
        recently = now() - fleet.dip + MARGIN
        held = max((count for count, at in self._demand[gone.set].items() if at > recently))
        has_fallen = held > seen.use["set", gone.set]  # If not, a higher set's spare may want it.
        if (last := self._last_held[gone.pool]) > recently:
            self._violated("dip", f"{gone.pool} is returned {now() - last:.1f} s after its job")
        elif has_fallen and len(seen.open_in(gone.set)) < min(held + declared.spare, declared.most):
            self._violated("dip", f"{gone.pool} is returned, though it was a spare just now")

    def _may_be_given_up(self, seen, gone):
        """Whether an ask or a minimum could use its chips, or its place in the set."""
        recent = {name for name, at in self._wanted.items() if at > now() - MARGIN}
        sets = self._fleet.sets
        if gone.set in recent and len(sets[gone.set].zones) > 1:
            return True
        short = {name for name, it in sets.items() if len(seen.open_in(name)) < it.least}
        return gone.entry.is_reserved and bool((recent | short) - {gone.set})

    def _check_part(self, seen, gone):
        zone = gone.entry.zone
        refusals = (
            it for (name, at), it in self._backoffs.items() if (name, at.zone) == (gone.set, zone)
        )
        if not any(it["count"] == 1 and it["retry_at"] - EPOCH > now() + MARGIN for it in refusals):
            return
        part = sum(not it.holder and it.entry.zone == zone for it in seen.open_in(gone.set))
        for ask in (it for it in seen.waiting if it.set == gone.set and part < it.least - 1):
            is_its = ask.since < self._made[gone.pool] > now() - self._fleet.retry_after
            could = seen.is_under_cap(ask, seen.use) and zone in seen.zones_for(
                ask, seen.use, False
            )
            if is_its and could and ask.least == ask.most and not seen.rivals_of(ask):
                self._violated("part dropped", f"{ask} loses {gone.pool} in its first back-off")

    # What may be so for a while

    def _check_what_lasts(self, seen):
        wrongs = [*self._wrong_waits(seen), *self._wrong_sizes(seen), *self._wrong_marks(seen)]
        since = self._wrong_since
        self._wrong_since = {(kind, it): since.get((kind, it), now()) for kind, it, *_ in wrongs}
        for kind, which, allowed, text in wrongs:
            if (lasted := now() - self._wrong_since[kind, which]) > allowed:
                self._violated(kind, f"{text}, and has for {lasted:.0f} s")

    def _wrong_waits(self, seen):
        fleet = self._fleet
        graces = (it.preemption["grace"] for it in fleet.sets.values() if it.preemption)
        grace = max(graces, default=0)
        for ask in seen.waiting:
            is_in_doubt = seen.is_in_doubt(ask.set)
            if seen.fits_beside_those_ahead(ask):
                allowed = PROMPT + is_in_doubt * _LONGEST_KEEP * fleet.retry_after
                yield "kept waiting", ask, allowed, f"{ask} fits in what nobody ahead of it needs"
            elif not (is_in_doubt or seen.rivals_of(ask)) and (victims := seen.plain_victims(ask)):
                text = f"{ask} could preempt {' and '.join(victims)}"
                yield "no victim", ask, PROMPT + 2 * grace, text

    def _wrong_sizes(self, seen):
        for name, declared in self._fleet.sets.items():
            own = seen.open_in(name)
            if len(own) < declared.least and not seen.is_in_doubt(name):
                yield "below minimum", name, PROMPT, f"set {name} has {len(own)} slices"
            ready = [it for it in own if it.is_ready]
            used = {it: max(self._ready[it.pool], self._last_held[it.pool]) for it in ready}
            kept = sum(bool(it.holder) or at + declared.ttl < now() for it, at in used.items())
            if kept <= max(declared.least, seen.use["set", name] + declared.spare):
                continue
            asks = [it for it in self._present.values() if it.set == name]
            asks = [it for it in asks if it not in seen.waiting or seen.is_in_line(it, sure=False)]
            wanted = declared.spare + sum(it.most for it in asks)
            refused = [it for it in asks if it in seen.waiting and self._is_refused(seen, it)]
            if kept > wanted:
                yield "idle", name, PROMPT, f"set {name} keeps {kept} slices where {wanted} will do"
            elif kept > wanted - sum(it.most for it in refused):
                yield (
                    "part kept",
                    name,
                    PROMPT,
                    f"{refused[0]} keeps a part that GKE will not add to",
                )

    def _is_refused(self, seen, ask):
        """Whether only stock keeps it from fitting an empty fleet, and its time is up."""
        declared = self._fleet.sets[ask.set]
        newest = max(self._ready[it.pool] for it in seen.open_in(ask.set) if it.is_ready)
        is_up = max(newest, ask.since) + _LONGEST_KEEP * self._fleet.retry_after < now()
        are_known = all(it in self._backoffs for it in seen.doubtful if it[0] == declared.name)
        is_sure = declared.least == 0 and all(
            it.least == 0 or len(it.entries) == 1 for it in self._fleet.sets.values()
        )
        return is_up and are_known and is_sure and not seen.fits(ask, Counter(), sure=True)

    def _wrong_marks(self, seen):
        world, in_line = (
            self._world,
            {it.holder for it in seen.waiting if seen.is_in_line(it, False)},
        )
        for each in seen.slices.values():
            pool = each.pool
            if each.claimant and (each.claimant not in in_line or each.deadline < now()):
                yield "idle", pool, PROMPT, f"{pool} has a stale notice for {each.claimant}"
            elif each.is_open and each.is_ready and not each.holder:
                fence = world.fence_on(world.nodes_of(pool)[0])
                if fence and fence not in in_line:
                    yield "idle", pool, PROMPT, f"{pool} is fenced for {fence}, who is not in line"


def _costs(seen, ask, before, after, has_rivals):
    """Whether it has less space with the use `after`, in every zone that it may be waiting for."""
    for sure in (True, False):
        zones = seen.zones_for(ask, Counter(), sure)
        had = {zone: seen.space(ask, zone, before, sure) for zone in zones}
        # It may count on a zone where it lacks more, if the nearer one has holds that will not end.
        is_free = has_rivals or seen.now - ask.since > seen.fleet.patience - 2 * MARGIN
        best = math.floor(max(had.values(), default=0))
        zones = [zone for zone in zones if is_free or had[zone] >= best]
        if not zones or any(seen.space(ask, zone, after, sure) >= had[zone] for zone in zones):
            return False
    return True


def _why_needless(seen, winner, taken):
    if not seen.is_in_line(winner, sure=False):
        return "it cannot be served"
    if not seen.fits(winner, seen.without([it for it in seen.held if it.claimant]), sure=False):
        return "it will still not fit"
    if seen.fits_beside_those_ahead(winner):
        return "it fits without"
    for other in seen.waiting:
        is_ahead = seen.now - other.since > MARGIN and seen.outranks(other, winner)
        is_blocked = seen.is_in_line(other, sure=True) and not seen.fits_by_preempting(other)
        if is_ahead and is_blocked and seen.is_under_cap(other, seen.use):
            rivals = seen.rivals_of(other)
            if not rivals and _costs(seen, other, seen.without(taken), seen.use, has_rivals=False):
                return f"{other} is ahead, and waits for the same"
    return None
