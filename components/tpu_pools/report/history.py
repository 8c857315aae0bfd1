"""Events, in words and as data."""

from collections.abc import Iterable

from tpu_pools.model.stored.ledger import HistoryEvent
from tpu_pools.model.stored.pins import Bound
from tpu_pools.model.stored.record import Record
from tpu_pools.report.timeline import open_at
from tpu_pools.spec.values import clipped


def as_data(
    events: Iterable[HistoryEvent], earlier: Iterable[HistoryEvent], since: float, until: float
) -> dict[str, object]:
    """The output of `history --json`. `open` has the jobs running at `since`, for replays."""
    running = [it._asdict() for it in open_at(earlier, since)]
    return {"events": [it._asdict() for it in events], "open": running, "until": until}


def event_line(event: HistoryEvent) -> str:
    """The event in words, without its time."""
    subject = event.pool or (f"set {event.set}" if event.set else "the fleet")
    holder = f", holder {event.holder}" if event.holder else ""
    actor = f", by {event.actor}" if event.actor else ""
    return f"{subject} {event.kind}{holder}{actor}" + (f": {event.reason}" if event.reason else "")


def declaration(old: Record | None, new: Record) -> tuple[str | None, str]:
    """The set and the text of a `declared` event. The set is None unless just one changed."""
    if new.closing:
        return None, "the fleet is being destroyed"
    before = {name: it.to_wire() for name, it in old.spec.sets.items()} if old else {}
    after = {name: it.to_wire() for name, it in new.spec.sets.items()}
    changes = {
        "added": sorted(after.keys() - before.keys()),
        "changed": sorted(name for name in after if before.get(name) not in (None, after[name])),
        "removed": sorted(before.keys() - after.keys()),
    }
    touched = [name for names in changes.values() for name in names]
    text = "; ".join(f"{verb} {', '.join(names)}" for verb, names in changes.items() if names)
    return touched[0] if len(touched) == 1 else None, clipped(text, 300) or "no set changed"


def pin_words(bound: Bound, reason: str | None) -> str:
    text = f"at {bound.pools} or {'fewer' if bound.is_ceiling else 'more'}"
    return text + (f" for {bound.owner}" if bound.owner else "") + (f": {reason}" if reason else "")
