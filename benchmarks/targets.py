"""Each target, and how its figure and its limit follow from the runs."""

from collections.abc import Callable
from dataclasses import dataclass

from benchmarks.meter import Figures
from benchmarks.results import Measured


@dataclass(frozen=True)
class Score:
    value: float
    limit: float
    unit: str = ""

    @property
    def verdict(self) -> str:
        over = self.value - self.limit
        if over <= 0:
            return "met"
        return (
            f"**missed** by {over / self.limit:.0%}"
            if over >= self.limit / 100 > 0
            else "**missed**"
        )


Rule = Callable[[Measured], Score]


@dataclass(frozen=True)
class Target:
    work: str
    target: str
    rule: Rule

    def score(self, measured: Measured) -> Score | None:
        """None until every run that it needs has been made."""
        try:
            return self.rule(measured)
        except KeyError:
            return None


def amount(value: float, unit: str = "") -> str:
    number = f"{value:,.0f}" if value >= 100 else f"{value:.3g}"
    return f"{number} {unit}".strip()


def _of_floor(run: Figures, times: float = 1, plus: float = 0) -> Score:
    return Score(run["seconds"], run["floor"] * times + plus, "s")


def _batch(run: str, work: str) -> list[Target]:
    def beside_peer(m: Measured) -> Score:
        peer = m["batch-terraform"]["apply, best"]
        return Score(m["batch"][run]["seconds"], peer["seconds"], "s")

    return [
        Target(work, "1.2 times the floor", lambda m: _of_floor(m["batch"][run], 1.2)),
        Target(work, "Terraform at its best", beside_peer),
    ]


def _requests_a_pool(m: Measured) -> Score:
    ups = (m["batch"][run] for run in ("up", "up as 16 sets"))
    return Score(max(up["requests"] / up["pools"] for up in ups), 1.5)


def _beside_trivial(m: Measured) -> Score:
    trivial = m["waves"]["no-op up of a trivial program"]
    return Score(m["waves"]["no-op up"]["seconds"], 2 * trivial["seconds"], "s")


def _largest_process(m: Measured) -> Score:
    return Score(max(run["largest"] for run in m["scale"].values()), 400, "MB")


def _growth(m: Measured) -> Score:
    tenth, whole = (m["scale"][f"{part}: rounds"] for part in ("tenth", "whole"))
    return Score(whole["snapshot"] + whole["plan"], 10 * (tenth["snapshot"] + tenth["plan"]), "s")


def _failed_holders(m: Measured) -> Score:
    run = m["acquire"]["competing"]
    return Score(run["unserved"] + run["clashes"], 0)


def _slowest_replay(m: Measured) -> Score:
    return Score(max(run["processor"] for run in m["traces"].values()), 180, "s")


def _most(benchmark: str, run: str, figure: str, limit: float, unit: str = "") -> Rule:
    return lambda m: Score(m[benchmark][run][figure], limit, unit)


def _twice(run: str, base: str, figure: str, unit: str) -> Rule:
    return lambda m: Score(m["load"][run][figure], 2 * m["load"][base][figure], unit)


_IDLE = "Idle autoscaler, 2,000 nodes and 20,000 pods"
_LARGEST = "32,000 nodes and 160,000 pods, from a stand-in"
_FLEET = "2,000 pools, 20,000 pods"
TARGETS = [
    *_batch("up", "`up` of 64 pools as 1 set"),
    *_batch("up as 16 sets", "`up` of 64 pools as 16 sets"),
    *_batch("up with preview", "`up` of 64 pools, with its preview"),
    Target("GKE requests a pool, 1 set or 16", "1.5", _requests_a_pool),
    Target(
        "`destroy` of 64 pools",
        "10 s over the floor",
        lambda m: _of_floor(m["batch"]["destroy"], plus=10),
    ),
    Target(
        "`up` of 512 pools, 100 at a time",
        "1.15 times the floor",
        lambda m: _of_floor(m["waves"]["up"], 1.15),
    ),
    Target(
        "No-op `up` of 512 pools",
        "4 GKE requests",
        lambda m: Score(m["waves"]["no-op up"]["requests"], 4),
    ),
    Target("No-op `up` of 512 pools", "2 times a trivial program", _beside_trivial),
    Target(f"{_FLEET}: plan", "1 s", lambda m: Score(m["scale"]["whole: rounds"]["plan"], 1, "s")),
    Target(f"{_FLEET}: largest process", "400 MB", _largest_process),
    Target(f"{_FLEET}: snapshot and plan", "10 times a tenth of the fleet", _growth),
    Target(
        "`acquire` of a warm slice, fence included, p95",
        "250 ms",
        lambda m: Score(1000 * m["acquire"]["one at a time"]["p95"], 250, "ms"),
    ),
    Target("50 competing holders", "none unserved, no pool shared", _failed_holders),
    Target(
        "Request to create call, slowest",
        "2 s",
        lambda m: Score(m["autoscale"]["request to create"]["slowest"], 2, "s"),
    ),
    Target("50 competing holders", "6 s", _most("acquire", "competing", "seconds", 6, "s")),
    Target("50 competing holders", "5 requests each", _most("acquire", "competing", "each", 5)),
    Target(
        "The same, on one client",
        "4 s",
        _most("acquire", "competing on one client", "seconds", 4, "s"),
    ),
    Target("300 on one client", "25 s", _most("acquire", "six times as many", "seconds", 25, "s")),
    Target(
        "One hand-over, 5,000 waiters",
        "1 CPU s",
        _most("acquire", "one hand-over", "hand_over", 1, "s"),
    ),
    Target(
        "A grant when one of two autoscalers is killed",
        "15 s",
        _most("acquire", "a granter is killed", "slowest", 15, "s"),
    ),
    Target(
        "`up` of 64 pools that take 240 s",
        "5 s over the floor",
        lambda m: _of_floor(m["slow-batch"]["up"], plus=5),
    ),
    Target(_IDLE, "no list", _most("load", "idle autoscaler", "reads", 0)),
    Target(_IDLE, "10 MB a minute", _most("load", "idle autoscaler", "traffic", 10, "MB")),
    Target(_IDLE, "1 CPU s a minute", _most("load", "idle autoscaler", "cpu", 1, "s")),
    Target("One holder there", "no read", _most("load", "1 holder", "reads", 0)),
    Target("One holder there", "1 MB a minute", _most("load", "1 holder", "traffic", 1, "MB")),
    Target("One waiter there", "10 MB a minute", _most("load", "1 waiter", "traffic", 10, "MB")),
    Target(
        "100 waiters in one process, 192 nodes",
        "twice one waiter's bytes, renewals aside",
        _twice("100 waiters, few nodes", "1 waiter, few nodes", "without_renewals", "MB"),
    ),
    Target(
        "`decide` in a loop, 2,000 pods",
        "no read",
        _most("load", "decide, a tenth of the pods", "reads", 0),
    ),
    Target(
        "`acquire` of 16 hosts, 20,000 pods",
        "twice the time with none",
        _twice("16 hosts, all pods", "16 hosts, no pods", "p50", "s"),
    ),
    Target(
        _LARGEST, "2 s to act on a change", _most("largest", "request to create", "slowest", 2, "s")
    ),
    Target(_LARGEST, "1 GB", _most("largest", "request to create", "largest", 1000, "MB")),
    Target(
        "`history` of 2,000 pools and 100,000 events",
        "2 s",
        _most("scale", "history and usage", "history", 2, "s"),
    ),
    Target(
        "`usage` of 13 months there", "2 s", _most("scale", "history and usage", "usage", 2, "s")
    ),
    Target("`report` of a week there", "10 s", _most("scale", "report", "seconds", 10, "s")),
    Target("`report` of a week there", "10 MB", _most("scale", "report", "page", 10, "MB")),
    Target(
        "Planning 2,000 slices, 20,000 pods and 5,000 asks",
        "1 s",
        lambda m: Score(max(run["plan"] for run in m["planning"].values()), 1, "s"),
    ),
    Target("`simulate` of 3,221 jobs", "3 minutes of one core", _slowest_replay),
    Target("SIGKILL", "no pool leaked", lambda m: Score(m["kill"]["tpu-pools"]["leaked"], 0)),
    Target(
        "Lost replies",
        "no pool leaked",
        lambda m: Score(m["lost-reply"]["tpu-pools"]["leaked"], 0),
    ),
]
