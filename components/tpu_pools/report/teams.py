"""Each team's use of the fleet, beside its quota."""

from dataclasses import dataclass

from tpu_pools.model.quotas import Quotas


@dataclass(frozen=True, kw_only=True)
class TeamStatus:
    """In chips of one generation."""

    team: str
    generation: str
    used: int
    borrowed: int
    """The part of `used` that is beyond its guarantee."""
    guaranteed: int
    max: int | None


def team_statuses(quotas: Quotas) -> list[TeamStatus]:
    fleet = quotas.record.spec
    declared = {
        (name, it) for name, team in fleet.teams.items() for it in team.guaranteed | team.max
    }
    return [
        TeamStatus(
            team=account[0],
            generation=account[1],
            used=quotas.used[account],
            borrowed=max(0, quotas.used[account] - fleet.guarantee(*account)),
            guaranteed=fleet.guarantee(*account),
            max=fleet.cap(*account),
        )
        for account in sorted(declared | quotas.used.keys())
    ]
