"""The allocator beside a search of every choice of victims, on small seeded cases."""

import itertools
import random
from collections import Counter
from dataclasses import replace

from tests.allocator.cases import NOW, Job, drawn
from tpu_pools.model.asks import Ask, Fit, Kind, Status
from tpu_pools.model.supply import Bucket, Occupant, Slice

SEEDS = range(800)


def choices(case):
    """How many slices each job loses: none, some of its extras, or all."""
    options = (
        [*range(job.slices - job.least + 1), job.slices] if job.preemptible else [0]
        for job in case.jobs
    )
    for counts in itertools.product(*options):
        yield {job: count for job, count in zip(case.jobs, counts, strict=True) if count}


def use_of(case, lost):
    chips = Counter()
    for job in case.jobs:
        chips[job.team] += (job.slices - lost.get(job, 0)) * case.sets[job.set].chips
    return chips


def is_enough(case, lost):
    [ask] = case.asks
    own = case.sets[ask.set]
    if use_of(case, lost)[ask.team] + ask.least * own.chips > case.caps.get(ask.team, 99):
        return False
    size = Counter(it.bucket.set for it in case.slices)
    free = Counter(it.bucket.set for it in case.slices if not it.occupant)
    free.update({name: sum(n for job, n in lost.items() if job.set == name) for name in case.sets})
    chips = case.chips - sum(it.bucket.chips for it in case.slices)
    for name in case.sets.keys() - {ask.set}:
        chips += min(free[name], size[name] - case.minimums[name]) * case.sets[name].chips
    return free[ask.set] + min(own.most - size[ask.set], chips // own.chips) >= ask.least


def is_lawful(case, lost):
    [ask], before, after = case.asks, use_of(case, {}), use_of(case, lost)
    own = case.sets[ask.set]
    borrows = before[ask.team] + ask.least * own.chips > case.guarantees.get(ask.team, 0)
    for job, count in lost.items():
        other = case.sets[job.set]
        is_lower = (other.priority, job.priority) < (own.priority, ask.priority)
        again = other.chips * (job.least if count == job.slices else 1)
        would_borrow = after[job.team] + again > case.guarantees.get(job.team, 0)
        yields = would_borrow and (not borrows or (is_lower and job.set != ask.set))
        if not (is_lower if job.team == ask.team else yields):
            return False
    return True


def keeps_guarantees(case, lost):
    others = {job.team for job in lost} - {case.asks[0].team}
    return all(use_of(case, lost)[team] >= case.guarantees.get(team, 0) for team in others)


def preempted(case):
    result = case.assign()
    lost = {job: sum(name in result.victims for name in case.of(job)) for job in case.jobs}
    return result.outcomes[case.asks[0].key], {job: n for job, n in lost.items() if n}


def test_it_finds_lawful_victims_whenever_there_are_some():
    seen = Counter()
    for seed in SEEDS:
        outcome, lost = preempted(case := drawn(seed))
        found = [it for it in choices(case) if is_enough(case, it) and is_lawful(case, it)]
        assert (outcome.status is Status.WHOLE) == bool(found), seed
        assert lost in found if found else not lost, seed
        if any(keeps_guarantees(case, it) for it in found):
            assert keeps_guarantees(case, lost), seed
        seen["several" if len(lost) > 1 else "one" if lost else "none"] += 1
        seen["below a guarantee"] += not keeps_guarantees(case, lost)
        seen["in another set"] += any(job.set != case.asks[0].set for job in lost)
    assert min(seen.values()) >= 5, seen


def test_it_takes_no_victim_that_is_not_needed():
    for seed in SEEDS:
        _, lost = preempted(case := drawn(seed))
        for job, count in lost.items():
            fewer = min(count - 1, job.slices - job.least)
            assert not is_enough(case, lost | {job: fewer}), seed


def summary(result):
    outcomes = {
        key: (it.status, it.why, it.place, [each.name for each in (*it.slices, *it.extras)])
        for key, it in result.outcomes.items()
    }
    victims = {name: ask.key for name, ask in result.victims.items()}
    new = [each.bucket for each in result.new]
    return list(outcomes.items()), victims, new, result.shares, result.given_up, result.draining


def test_the_order_of_its_input_does_not_matter():
    for seed in SEEDS[:300]:
        case = drawn(seed, asks=4, zones="xy")
        assert summary(case.assign(random.Random(seed).shuffle)) == summary(case.assign()), seed


def test_nothing_is_given_twice_or_bought_past_a_limit_or_for_part_of_a_gang():
    for seed in SEEDS:
        case = drawn(seed, asks=4, zones="xy")
        result = case.assign()
        jobs = [it for it in result.outcomes.values() if it.ask.kind is Kind.JOB]
        given = [each for it in jobs for each in (*it.slices, *it.extras)]
        assert len(set(given)) == len(given), seed
        assert not any(it.name in result.given_up for it in given), seed
        assert all(it.name in result.victims for it in given if it.occupant), seed
        for it in jobs:
            assert len({each.bucket.zone for each in it.slices}) <= 1, seed
            is_whole = len(it.slices) + len(it.ask.held) >= it.ask.least
            assert (it.status is Status.WHOLE) == is_whole, seed
            assert is_whole or set(result.new).isdisjoint(it.slices), seed

        surplus = {name for share in result.shares.values() for name in share.surplus}
        going = {*result.given_up, *(surplus & {it.name for it in case.slices if not it.occupant})}
        after = [*(it for it in case.slices if it.name not in going), *result.new]
        assert sum(it.bucket.chips for it in after if it.bucket.budget) <= case.chips, seed
        for name, size in ((it, sum(s.bucket.set == it for s in after)) for it in case.sets):
            assert case.minimums[name] <= size <= case.sets[name].most, seed


def test_it_goes_back_on_a_small_victim_that_would_shield_a_large_one():
    """Blue is 2 over its guarantee, so with its youngest job gone its gang does not borrow."""
    case, bucket = drawn(0), Bucket("a", "x", "x", "x", "res", 1)
    case.sets, case.minimums = {"a": replace(case.sets["a"], chips=1, most=6)}, {}
    case.jobs = [Job(it, "a", n, n, "blue", 0, True) for it, n in (("young", 2), ("gang", 4))]
    occupants = [Occupant("young", "blue", since=NOW - 1, preemptible=True)] * 2
    occupants += [Occupant("gang", "blue", since=NOW - 9, preemptible=True)] * 4
    case.slices = [Slice(f"s{i}", bucket, it, ready=True) for i, it in enumerate(occupants)]
    case.chips, case.guarantees, case.caps = 6, {"blue": 4, "red": 3}, {}
    case.asks = [Ask(Kind.JOB, "owner", (Fit("a"),), 3, team="red", since=NOW)]
    assert preempted(case)[1] == {case.jobs[1]: 4}
