"""Teams, preemption, schedules and surges: what a seed draws of them, and the rules to keep."""

import json
import math
import random
from collections import Counter, defaultdict

from tests.simulation.referee import holder_of, state_of
from tests.simulation.virtual_time import now

_WINDOW = {"from": "08:00", "to": "08:01"}
"""It is open from the start of a history until just after the storm."""


class Sharing:
    """It has dice of its own, so a seed without it runs as if there were no such thing."""

    def __init__(self, seed):
        self.dice = dice = random.Random(f"sharing {seed}")
        self.is_on = dice.random() < 0.3
        x = {"guaranteed": {"v6e": dice.choice([8, 16])}, "max": {"v6e": dice.choice([16, 24])}}
        self.teams = dice.choice([{}, {"x": x, "y": {"guaranteed": {"v6e": 8}}}])
        self._surges = random.Random(f"surges {seed}")
        self._waits = dice.random() < 0.3
        self.jobs = {}
        """Each holder's team and priority."""

    def fleet_keys(self):
        return {"teams": self.teams, "waitForCapacity": self._waits} if self.is_on else {}

    def added_to(self, keys):
        if not self.is_on:
            return keys
        if "job" in keys:
            return keys | {"preemption": self._surges.choice([None, {"grace": 2}])}
        if self._surges.random() < 0.3:
            keys = keys | {"maxSurge": self._surges.choice([1, 2])}
            keys["maxUnavailable"] = self._surges.choice([0, 1])
        dice, scaling = self.dice, keys["scaling"]
        bounds = {"size": dice.choice([1, 3])} if "size" in scaling else {"min": 1, "max": 3}
        terms = {"grace": dice.choice([0, 2]), "minRuntime": dice.choice([0, 0, 2])}
        return keys | {
            "preemption": terms if dice.random() < 0.8 else None,
            "returnToPreferred": dice.random() < 0.5,
            "scaling": scaling | ({"schedule": [_WINDOW | bounds]} if dice.random() < 0.3 else {}),
        }

    def terms(self, holder):
        if not self.is_on:
            return {}
        drawn = self.dice.choice(["default", *self.teams, *self.teams]), self.dice.choice([0, 1, 2])
        team, priority = self.jobs.setdefault(holder, drawn)
        return {"team": team, "priority": priority, "timeout": self.dice.choice([0, 15, 15, 15])}


class Umpire:
    """Judges by the stored JSON alone, as the referee does."""

    def __init__(self, world, sharing, epoch):
        self._world, self._sharing, self._epoch = world, sharing, epoch
        self._notices, self._served, self._use = set(), set(), []
        self._sets = defaultdict(set)
        """Those in which each holder has asked."""
        self.forbids = None
        """While set, why no notice is called for, unless a back-off keeps the set from growing."""

    def lease_written(self, sender, pool, before, after, specs):
        old, new = state_of(before), state_of(after)
        self._note_use()
        holder = before and holder_of(before)
        end = new.get("former", {}).get("end") or [None] * 3
        is_preempted = holder and holder != holder_of(after) and end[2] == "preempted"
        if notice := new.get("notice"):
            if is_preempted:
                self._check_preemption(sender, pool, holder, old, notice, specs)
            elif (pool, notice["deadline"]) not in self._notices:
                self._world.tally["notices"] += 1
                if self.forbids and not self._is_backing_off(sender, new["set"]):
                    self._world.violated(f"{pool} was given notice, though {self.forbids}")
            self._notices.add((pool, notice["deadline"]))
            self._served |= {pool} if notice["served"] else set()

    def pod_evicted(self, pod, pool):
        self._world.tally["evictions"] += 1
        if pool not in self._served:
            self._world.violated(f"{pod} was evicted from {pool}, whose lease was not preempted")

    def check_cap(self, holder, chips_by_holder):
        team = self._team(holder)
        cap = self._sharing.teams.get(team, {}).get("max", {}).get("v6e", math.inf)
        has = sum(chips for it, chips in chips_by_holder.items() if self._team(it) == team)
        if has > cap:
            self._world.violated(f"team {team} has {has} chips, and a cap of {cap}")

    def _check_preemption(self, sender, pool, holder, old, notice, specs):
        world, jobs, claimant = self._world, self._sharing.jobs, notice["claimant"]
        world.tally["preemptions"] += 1
        world.referee.evicted(pool)
        if not any("preemption" in spec for spec in specs(old["set"])):
            world.violated(f"{holder} was preempted in a set without preemption")
        if (pool, notice["deadline"]) not in self._notices:
            world.violated(f"{holder} was preempted with no notice")
        if self._epoch + now() < notice["deadline"]:
            world.violated(f"{holder} was preempted before its deadline")
        if claimant not in jobs:  # It is a set, or a pod.
            return
        (team, priority), (other, higher) = jobs[holder], jobs[claimant]
        own_sets = self._sets[claimant]
        rank = min((it.get("priority", 0), priority) for it in specs(old["set"]))
        outranking = {
            name
            for name in own_sets
            for it in specs(name)
            if (it.get("priority", 0), higher) > rank
        }
        if team == other and not outranking:
            world.violated(f"{claimant} took from {holder}, which could take it back")
        if team != other:
            guarantee = self._sharing.teams.get(team, {}).get("guaranteed", {}).get("v6e", 0)
            first = max(
                (i for i, (at, _) in enumerate(self._use) if at <= sender.all_seen), default=0
            )
            most = max(use[team] for _, use in self._use[first:])
            if most <= guarantee or (other == "default" and not outranking - {old["set"]}):
                world.violated(f"team {team} was preempted within its guarantee, or for a borrower")

    def ask_written(self, ask):
        self._sets[holder_of(ask)].add(state_of(ask).get("set"))

    def _note_use(self):
        use = Counter()
        for name, lease in self._world.kube.objects["leases"].items():
            if name.startswith("pool-") and (holder := lease["spec"].get("holderIdentity")):
                use[self._team(holder)] += state_of(lease).get("chips", 16)
        self._use.append((now(), use))

    def _is_backing_off(self, sender, set_name):
        notes = self._world.kube.objects["configmaps"].get("notes")
        failures = json.loads(notes["data"]["state.json"]).get("failures", ()) if notes else ()
        entries = (it for it in failures if it["set"] == set_name and "us-east5-" in it["entry"])
        return any(it["retry_at"] > self._epoch + sender.all_seen for it in entries)

    def _team(self, holder):
        return self._sharing.jobs.get(holder, ["default"])[0]
