"""A replay as the past of a fleet, for the page that `report` writes."""

from collections import Counter
from dataclasses import replace

from tpu_pools.accounting.observation import capacity_of
from tpu_pools.model.stored.journal import LEASED
from tpu_pools.model.stored.ledger import DAY, NOBODY, Sums, date_of
from tpu_pools.planner.budgets import reserved
from tpu_pools.replay.outcome import Outcome
from tpu_pools.report.page.past import Past
from tpu_pools.report.usage import usage_rows
from tpu_pools.spec.fleet import FleetSpec
from tpu_pools.spec.prices import chip_price


def as_past(fleet: FleetSpec, outcome: Outcome) -> Past:
    events, sizes = outcome.events, Counter[str]()
    start = min(it.time - (it.waited or 0) for it in events if it.kind == LEASED)
    end, title = max(start + 1, events[-1].time), f"A replay on fleet {fleet.fleet}"
    for key, offer, _, _ in reserved(fleet):
        sizes[capacity_of(key)] += offer.chips or 0
    past = Past(title=title, start=start, end=end, events=events, sizes=+sizes, costs=())
    prices: dict[tuple[str, str], float] = {}
    for name, spec in fleet.sets.items():
        for offer in fleet.offers(name):
            price = chip_price(spec.shape, offer.type, offer.zone, fleet.prices)
            prices.setdefault((name, capacity_of(offer.budget, offer.type)), price)
    sums = []
    for span in past.used:
        seconds, price = span.chip_seconds, prices[span.first.set or "", span.first.capacity or ""]
        sums.append(Sums("", "", span.first.team or "", seconds, seconds * price / 3600))
    # What jobs did not use of the replay's cost is idle, unused reserved chips included.
    on_reserved = (it for it in past.running if it.first.capacity in past.sizes)
    unused = sizes.total() * (end - start) - sum(it.chip_seconds for it in on_reserved)
    idle = max(0.0, outcome.cost - sum(it.cost for it in sums))
    sums.append(Sums("", "", NOBODY, outcome.idle_chip_hours * 3600 + unused, idle))
    first_day, last_day = int(start // DAY), int(end // DAY)
    period = date_of(first_day), date_of(last_day)
    return replace(past, costs=usage_rows(fleet.fleet, {last_day: sums}, *period, ["team"]))
