"""The URLs of the Compute API, and what each answers."""

from collections.abc import Mapping

from tpu_sandbox.gke.groups import Groups
from tpu_sandbox.gke.replies import Refusal, invalid, listing
from tpu_sandbox.gke.state import State
from tpu_sandbox.types import Json

Query = Mapping[str, str]


class ComputeApi:
    def __init__(self, state: State, groups: Groups) -> None:
        self._state, self._groups = state, groups

    def answer(
        self, method: str, project: str, rest: list[str], query: Query, body: Json | None
    ) -> Json:
        found: Json | None = None
        cluster = self._state.cluster
        match method, rest:
            case "GET", ["aggregated", "reservations"]:
                page = _page(self._reservations(project, None), query)
                zones: Json = {}
                for item in page.get("items", []):
                    scope = "zones/" + item["zone"].rpartition("/")[2]
                    zones.setdefault(scope, {"reservations": []})["reservations"].append(item)
                found = page | {"items": zones}
            case "GET", ["zones", zone, "reservations", name, "reservationBlocks", *tail]:
                found = self._blocks((project, zone, name), tail, query)
            case "GET", ["zones", zone, "reservations", *tail]:
                found = _select(self._reservations(project, zone), tail, query)
            case _, ["zones", zone, "instanceGroupManagers", *tail] if project == cluster.project:
                found = self._of_groups(method, zone, tail, query, body or {})
            case "GET", ["zones", _, "operations", name]:
                found = self._groups.operations.get(name)
            case "GET", ["regions", region, "resourcePolicies", *tail]:
                found = _select(self._state.policies.within(project, region), tail, query)
            case "POST", ["regions", region, "resourcePolicies"]:
                found = self._state.policies.create(project, region, body or {})
            case ("GET", ["regions", _, "operations", name]) | (
                "POST",
                ["regions", _, "operations", name, "wait"],
            ):
                found = self._state.policies.operations.get(name)
        if found is None:
            path = "/".join(["projects", project, *rest])
            raise Refusal("NOT_FOUND", f"The resource '{path}' was not found")
        return found

    def _of_groups(
        self, method: str, zone: str, rest: list[str], query: Query, body: Json
    ) -> Json | None:
        pools = [pool for pool in self._state.pools.values() if zone in pool.zones]
        groups = [pool.instance_group(self._state.cluster, zone) for pool in pools]
        if method == "GET" and len(rest) < 2:
            return _select(groups, rest, query)
        named = (pool for pool, it in zip(pools, groups, strict=True) if [it["name"]] == rest[:1])
        if (pool := next(named, None)) is None:
            return None
        match method, rest[1:]:
            case "POST", ["listManagedInstances"]:
                return _page(self._groups.listed(pool, zone), query, "managedInstances")
            case "GET", ["listErrors"]:
                return _page(self._groups.errors(pool, zone), query)
            case "POST", ["createInstances"]:
                return self._groups.create(pool, zone, body)
            case "POST", ["deleteInstances"]:
                return self._groups.delete(pool, zone, body)
        raise invalid(f"The sandbox does not emulate {method} {'/'.join(['GROUP', *rest[1:]])}.")

    def _reservations(self, project: str, zone: str | None) -> list[Json]:
        return [
            reservation.describe(self._state.slices().values(), self._state.cluster.project)
            for reservation in self._state.capacity.reservations.values()
            if reservation.project == project and zone in (None, reservation.zone)
        ]

    def _blocks(self, key: tuple[str, str, str], rest: list[str], query: Query) -> Json | None:
        reservation, pools = (
            self._state.capacity.reservations.get(key),
            self._state.slices().values(),
        )
        if reservation is None:
            return None
        match rest:
            case [block, "reservationSubBlocks", *rest]:
                if block not in reservation.blocks:
                    return None
                parts = reservation.blocks[block]
                items = [reservation.describe_block(pools, block, part) for part in parts]
            case _:
                items = [reservation.describe_block(pools, name) for name in reservation.blocks]
        found = _select(items, rest, query)
        # Unlike the rest of Compute, a get of a block wraps what it returns.
        return {"resource": found} if found and rest else found


def _select(items: list[Json], rest: list[str], query: Query) -> Json | None:
    """A page of a Compute collection, or the one item that the rest of the path names."""
    if not rest:
        return _page(items, query)
    return next((item for item in items if [item["name"]] == rest), None)


def _page(items: list[Json], query: Query, key: str = "items") -> Json:
    token, size = query.get("pageToken", "0"), query.get("maxResults", "500")
    if not (token.isdecimal() and size.isdecimal() and int(size) <= 500):
        raise invalid(f"Invalid value for pageToken ('{token}') or maxResults ('{size}').")
    end = int(token) + (int(size) or 500)
    more = {"nextPageToken": str(end)} if end < len(items) else {}
    return listing(key, items[int(token) : end]) | more
