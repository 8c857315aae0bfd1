"""Which GKE cluster a fleet is on, and how to reach it."""

import re
from collections.abc import Iterator
from importlib.util import find_spec
from ipaddress import ip_address
from typing import TYPE_CHECKING, Annotated
from urllib.parse import urlsplit

from pydantic import BeforeValidator, Field, WithJsonSchema, model_validator

from tpu_pools.errors import Problem, needs
from tpu_pools.spec.deferred import UNKNOWN, Deferred, is_deferred, or_unknown
from tpu_pools.spec.fields import deferrable
from tpu_pools.spec.model import Spec
from tpu_pools.spec.values import dns_name, matching, one_of, show, text

PROJECT = r"[a-z0-9](?:[a-z0-9.:-]{0,98}[a-z0-9])?"
_REGION = r"[a-z]{2,20}-[a-z]{2,20}[0-9]{1,2}"
_ZONE_SUFFIX = r"-(?:ai[0-9]+)?[a-z]"
CONTROL_PLANES = ("auto", "dns", "private", "public")
_PATHS = (
    r"projects/([^/]+)/(?:locations|zones)/([^/]+)/clusters/([^/]+)",
    "([^/]+)/([^/]+)/([^/]+)",
)

project_id = matching(PROJECT, "a project ID", "write one such as acme-ml")
read_zone = matching(_REGION + _ZONE_SUFFIX, "a zone", "write one such as us-east5-b", lower=True)
_location = matching(
    f"{_REGION}(?:{_ZONE_SUFFIX})?",
    "a region or a zone",
    "write one such as us-east5 or us-east5-b",
    lower=True,
)
read_control_plane = one_of("a control plane address", CONTROL_PLANES)
_nonblank = matching(r"(?s).+", "usable", "give a value or leave the key out")

AS_CONTROL_PLANE = WithJsonSchema({"enum": list(CONTROL_PLANES)})
Zone = Annotated[str, BeforeValidator(read_zone)]


def region_of(location: str) -> str:
    """The region of a zone, or the region itself."""
    return UNKNOWN if is_deferred(location) else "-".join(location.split("-")[:2])


def is_loopback(url: str) -> bool:
    """Whether the URL's host is this machine, judged without a name lookup."""
    try:
        parts = urlsplit(url)
        # Parsers disagree on where a host starts after user info, so any is distrusted.
        host = "" if "@" in parts.netloc else parts.hostname or ""
        return host == "localhost" or ip_address(host).is_loopback
    except ValueError:
        return False


def _endpoint(value: object) -> str:
    url = text(value).strip().lower().removesuffix("/")
    parts = re.fullmatch(r"https?://(?:[a-z0-9.-]+|\[[0-9a-f:]+\])(?::([0-9]{1,5}))?", url)
    if not parts or int(parts[1] or 0) > 65535:
        raise ValueError(
            f"{show(value)} is not an endpoint; give only scheme, host and port,"
            " as in https://container.googleapis.com"
        )
    if url.startswith("http:") and not is_loopback(url):
        raise ValueError(f"{show(value)} would send a token unencrypted; use https, or loopback")
    return url


_Endpoint = Annotated[str, deferrable(_endpoint)]
_Setting = Annotated[str, deferrable(_nonblank)]


class Cluster(Spec):
    """A GKE cluster. In a Pulumi program any field may be an Output."""

    positional = ("project", "location", "name")

    project: Annotated[str, deferrable(project_id)] = Field(description="The project ID.")
    location: Annotated[str, deferrable(_location)] = Field(
        description="The region, or the zone of a zonal cluster."
    )
    name: Annotated[str, deferrable(dns_name("a cluster name", 40))] = Field(
        description="The cluster's name."
    )
    control_plane: Annotated[str, deferrable(read_control_plane), AS_CONTROL_PLANE] = Field(
        default="auto",
        description="Which Kubernetes address to use: `auto`, `dns`, `private` or `public`.",
    )
    kubeconfig: _Setting | None = Field(
        default=None,
        repr=False,
        description="A kubeconfig to use instead of that address. `KUBECONFIG` is never read.",
    )
    context: _Setting | None = Field(default=None, description="The context in that kubeconfig.")
    gke_api_endpoint: _Endpoint | None = Field(
        default=None,
        description="Another address for the GKE API: scheme, host and port. Plain HTTP only on"
        " loopback.",
    )
    compute_api_endpoint: _Endpoint | None = Field(
        default=None, description="Another address for the Compute API, in the same form."
    )

    if TYPE_CHECKING:

        def __init__(
            self,
            project: str | Deferred,
            location: str | Deferred,
            name: str | Deferred,
            *,
            control_plane: str | Deferred = "auto",
            kubeconfig: str | Deferred | None = None,
            context: str | Deferred | None = None,
            gke_api_endpoint: str | Deferred | None = None,
            compute_api_endpoint: str | Deferred | None = None,
        ) -> None: ...

    @property
    def region(self) -> str:
        return region_of(self.location)

    @property
    def zone(self) -> str | None:
        """A zonal cluster's zone. None on a regional one, and UNKNOWN while the location is."""
        if is_deferred(self.location):
            return UNKNOWN
        return None if self.location == self.region else self.location

    @property
    def path(self) -> str:
        parts = map(or_unknown, (self.project, self.location, self.name))
        return "projects/{}/locations/{}/clusters/{}".format(*parts)

    @model_validator(mode="before")
    @classmethod
    def _short_form(cls, data: object) -> object:
        if not isinstance(data, str):
            return data
        for pattern in _PATHS:
            if parts := re.fullmatch(pattern, data.strip()):
                return dict(zip(cls.positional, parts.groups(), strict=True))
        raise ValueError(f"{show(data)} does not name a cluster; write PROJECT/LOCATION/NAME")

    def _check(self, stored: bool) -> Iterator[Problem]:
        if not stored and self.kubeconfig is not None and find_spec("lightkube") is None:
            yield Problem("kubeconfig", needs("lightkube", "kubeconfig"))
        if self.context is not None and self.kubeconfig is None:
            yield Problem(
                "context",
                f"{show(self.context)} needs a kubeconfig, as KUBECONFIG is never read; add one",
            )
