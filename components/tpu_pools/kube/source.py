"""A collection of objects, the part of each that we use, and how to read it afresh."""

import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, Generic, NamedTuple, Self, TypeVar

import msgspec

from tpu_pools.errors import Unavailable
from tpu_pools.kube.api import Json, KubeApi, Page
from tpu_pools.kube.decoding import decoded
from tpu_pools.together import together

log = logging.getLogger("tpu_pools")
Item = TypeVar("Item")
_FEW_PARTS, _OBJECTS_PER_PART = 16, 10
_SHORT_SCAN = 1000


class Identity(NamedTuple):
    """An object's cache key, resource version and labels."""

    key: str
    version: str
    labels: Mapping[str, str]


@dataclass(frozen=True)
class Source(Generic[Item]):
    """What to list or watch, and how to turn each object into an item."""

    path: str
    shape: type[Any]
    """What an object is decoded to. Fields that it lacks cost next to nothing."""
    read: Callable[[Any], tuple[Identity, Item | None]]
    """Makes the item, or None of an object that means nothing to us."""
    significant: Callable[[Item], object] = lambda item: item
    """The part of an item whose change is worth waking up for."""
    labels: tuple[tuple[str, tuple[str, ...]], ...] = ()
    """The label selector: each key with the values that it may have, or with none for any."""
    name: str | None = None
    """The name to select, for a source of one object."""
    salvage: Callable[[Json], tuple[Identity, Item | None]] | None = None
    """Makes a stand-in for an object that cannot be read. Without this, it is left out."""

    def decode(self, text: bytes | msgspec.Raw) -> tuple[Identity, Item | None]:
        try:
            return self.read(decoded(text, self.shape))
        except Exception as error:  # Whatever one object holds, the others have to be read.
            metadata = (raw := decoded(text, Json))["metadata"]
            bare = Identity(metadata["name"], metadata["resourceVersion"], {})
            identity, item = self.salvage(raw) if self.salvage else (bare, None)
            log.warning("cannot read all of %s in %s: %.200s", identity.key, self.path, error)
            return identity, item

    def where(self, key: str, *values: str) -> Self:
        return replace(self, labels=(*self.labels, (key, values)))

    def selects(self, key: str, labels: Mapping[str, str]) -> bool:
        if self.name not in (None, key):
            return False
        return all(labels.get(k) in values if values else k in labels for k, values in self.labels)

    @property
    def selectors(self) -> dict[str, str]:
        terms = (f"{key} in ({','.join(values)})" if values else key for key, values in self.labels)
        found = {"labelSelector": ",".join(terms)} if self.labels else {}
        return found | ({"fieldSelector": f"metadata.name={self.name}"} if self.name else {})

    def items(self, page: Page) -> Iterator[Item]:
        return (item for _, item in map(self.decode, page.items or ()) if item is not None)


async def listed(api: KubeApi, source: Source[Item], **selectors: str) -> list[Item]:
    """A fresh, consistent list."""
    pages = api.pages(source.path, **source.selectors | selectors)
    return [item async for page in pages for item in source.items(page)]


async def listed_in_parts(
    api: KubeApi, source: Source[Item], parts: Sequence[Mapping[str, str]]
) -> list[Item]:
    """At least what each part selects, as it was at some time after this call began.

    A server may answer a consistent list by scanning the whole collection in etcd. So one cheap
    read learns the present version, and the server's cache answers once it has come that far.
    """
    if not parts:
        return []
    version, count = "", api.recent_count(source.path)
    if count is None or count * len(parts) > _SHORT_SCAN:
        version, count = await api.head(source.path)
    if len(parts) > max(_FEW_PARTS, count / _OBJECTS_PER_PART):
        return await listed(api, source)

    async def read(part: Mapping[str, str]) -> list[Item]:
        if count * len(parts) > _SHORT_SCAN:
            with suppress(Unavailable):
                page = await api.not_older_than(version, source.path, **part)
                return list(source.items(page))
        return await listed(api, source, **part)

    async with together() as group:
        reads = [group.create_task(read(part)) for part in parts]
    return [item for task in reads for item in task.result()]
