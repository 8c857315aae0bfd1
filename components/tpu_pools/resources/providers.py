"""The dynamic provider.

Pulumi stores these two classes in the state by their import path, so neither may move or gain
instance state. A program imports this module only to name them; their work is imported when the
provider's own process first needs it.
"""

import asyncio
import secrets
from typing import Any

from pulumi import dynamic

from tpu_pools.errors import FleetError
from tpu_pools.resources import google_config, host
from tpu_pools.resources.props import SIGN_IN, Props, differs, plain
from tpu_pools.spec.deferred import has_unknowns

_declared: list[list[Any]] = []
"""The fleets that the running program has declared. A `destroy` declares none."""


class _Provider(dynamic.ResourceProvider):
    serialize_as_secret_always = False

    def configure(self, req: dynamic.ConfigureRequest) -> None:
        host.exit_with_engine()
        google_config.from_engine.update(google_config.sign_in_keys(req.config.get))


class OwnerProvider(_Provider):
    """The Owner is in the state before any pool exists, so `destroy` always has it to delete."""

    inputs = ("fleet", "cluster", "timeout", "limits")

    @host.call
    def check(self, _olds: Props, _news: Props) -> dynamic.CheckResult:
        old, new = _identity(_olds), _identity(_news)
        if _olds and differs(old, new):
            raise FleetError(
                f"this stack manages fleet {_shown(old)}, and cannot become {_shown(new)}. "
                "Change it back, and use a new stack for the new fleet."
            )
        _declared.append(new)
        return dynamic.CheckResult(_news, [])

    def diff(self, _id: str, _olds: Props, _news: Props) -> dynamic.DiffResult:
        return dynamic.DiffResult(_has_changed(_olds, _news, *self.inputs, SIGN_IN))

    @host.call
    def create(self, props: Props) -> dynamic.CreateResult:
        from tpu_pools.resources import operations

        token = secrets.token_hex(16)
        asyncio.run(operations.inherit(self._fleet(props), token, props))
        return dynamic.CreateResult(props["fleet"], props | {"token": token})

    def update(self, _id: str, _olds: Props, _news: Props) -> dynamic.UpdateResult:
        return dynamic.UpdateResult(_news | {"token": _olds["token"]})

    @host.call
    def delete(self, _id: str, _props: Props) -> None:
        from tpu_pools.resources import operations

        still_declared = _identity(_props) in _declared
        asyncio.run(operations.destroy(self._fleet(_props), _props, still_declared=still_declared))

    def _fleet(self, props: Props) -> Props:
        return {key: plain(props[key]) for key in self.inputs if key in props}


class BatchProvider(_Provider):
    """The Batch's input is the whole spec, so a resource policy sees it before any change."""

    @host.call
    def check(self, _olds: Props, _news: Props) -> dynamic.CheckResult:
        from tpu_pools.resources import operations

        token = plain(_news.get("token"))
        known = None if has_unknowns(token) else token
        asyncio.run(operations.check(plain(_news["fleet"]), known, _news, _olds))
        return dynamic.CheckResult(_news, [])

    @host.call
    def diff(self, _id: str, _olds: Props, _news: Props) -> dynamic.DiffResult:
        from tpu_pools.resources import operations

        return dynamic.DiffResult(
            _has_changed(_olds, _news, "fleet", "token", SIGN_IN)
            or operations.has_drifted(plain(_news["fleet"]), plain(_olds.get("sets")))
        )

    @host.call
    def create(self, props: Props) -> dynamic.CreateResult:
        return dynamic.CreateResult(props["fleet"]["fleet"], _up(props))

    @host.call
    def update(self, _id: str, _olds: Props, _news: Props) -> dynamic.UpdateResult:
        return dynamic.UpdateResult(_up(_news))

    @host.call
    def read(self, id_: str, props: Props) -> dynamic.ReadResult:
        from tpu_pools.resources import operations

        sets = asyncio.run(operations.refresh(plain(props["fleet"]), props))
        return dynamic.ReadResult(id_, props if sets is None else props | {"sets": sets})

    @host.call
    def delete(self, _id: str, _props: Props) -> None:
        from tpu_pools.resources import operations

        if not _declared:
            asyncio.run(operations.restore_sets(plain(_props["fleet"]), _props))


def _up(props: Props) -> Props:
    from tpu_pools.resources import operations

    return props | {"sets": asyncio.run(operations.up(plain(props["fleet"]), props))}


def _has_changed(olds: Props, news: Props, *keys: str) -> bool:
    return any(differs(plain(olds.get(key)), plain(news.get(key))) for key in keys)


def _identity(props: Props) -> list[Any]:
    """The fleet's name, and its cluster's project, location and name."""
    cluster = props.get("cluster", {})
    return list(plain([props.get("fleet"), *map(cluster.get, ("project", "location", "name"))]))


def _shown(identity: list[Any]) -> str:
    fleet, *cluster = ("?" if has_unknowns(part) else part for part in identity)
    return f"{fleet} on {'/'.join(cluster)}"
