"""Sorting GKE's errors into the few kinds that a round treats differently.

The HTTP status is not enough: "busy" is a 400, a full reservation is a 429, and a lack of quota can
be a 403.
"""

import re

from tpu_pools.errors import CloudError, ClusterNotFound, PermissionDenied, Unavailable
from tpu_pools.model.stored.backoff import Cause, Failure

_INVALID_ARGUMENT = 3
_RESOURCE_EXHAUSTED = 8


def _any_of(*patterns: str) -> re.Pattern[str]:
    """A regex for error messages. They quote names, so each pattern has what no name can have."""
    return re.compile("|".join(patterns), re.IGNORECASE)


_BUSY = _any_of(
    "incompatible operation",
    "please wait and try again",
    "is currently being created, deleted, updated",
    "CLUSTER_ALREADY_HAS_OPERATION",
    "too many operations",
)
_THROTTLED = _any_of(
    "quota exceeded for quota metric", "rate limit", "(?-i:rateLimitExceeded|RATE_LIMIT_EXCEEDED)"
)
_NO_RIGHT = _any_of("does not have access to service account")
_NO_ADDRESSES = _any_of(
    "IP_SPACE_EXHAUSTED",
    r"IP space of \S+ is exhausted",
    "enough available IPs",
    "available private IP space",
)
_CAUSES = {
    Cause.RESERVATION: _any_of(
        "capacity in your reservation",
        "reservation does not have enough",
        r"reservation \S+ (not found|is incorrect)",
    ),
    Cause.QUOTA: _any_of(
        "QUOTA_EXCEEDED",
        "insufficient .*quota",
        r"quota '\S+' exceeded",
        "and is short",
        "byte size limit",
        _NO_ADDRESSES.pattern,
    ),
    Cause.STOCKOUT: _any_of(
        "GCE_STOCKOUT", "RESOURCE_POOL_EXHAUSTED", "lack of capacity", "resource is exhausted"
    ),
    Cause.INVALID: _any_of("invalid target size", "is not supported", "INVALID_ARGUMENT"),
}
_ADVICE = {
    _NO_ADDRESSES: (
        "The cluster is out of IP addresses, not of TPUs: add a pod range to it, widen its subnet,"
        " or lower maxPodsPerNode."
    ),
    _any_of("gang size"): "The set's workloadPolicy is for another topology; name one that fits.",
    _any_of("NO_RESERVATION"): "To leave that out, give the on-demand entry anyReservation: true.",
}


class Busy(Unavailable):
    """The cluster or the quota takes no more writes just now, so the rest need not be tried."""


class NoAnswer(Unavailable):
    """The call may or may not have been carried out, and may yet be until its deadline."""


class NotFound(CloudError):
    """Something other than the cluster does not exist."""


class Refused(CloudError):
    """GKE will give the same answer until something changes."""

    def __init__(self, failure: Failure) -> None:
        super().__init__(f"GKE refused the call: {failure.message}")
        self.failure = failure


def error_for(status: int, message: str, doing: str, reasons: str = "") -> CloudError:
    """The error for a reply that is not a success.

    `doing` completes "cannot ...", and `reasons` has the codes from the error's details.
    """
    text = f"cannot {doing}: {message} (HTTP {status})"
    if status >= 500 or status in (408, 499):
        return NoAnswer(text)
    if _BUSY.search(f"{message} {reasons}"):
        return Busy(text)
    # Before the rate limit, whose reason code a full reservation can carry too.
    if (cause := _cause(message)) and cause is not Cause.INVALID:
        return Refused(Failure(cause, _with_advice(message, message)))
    if _THROTTLED.search(f"{message} {reasons}"):
        return Unavailable(text)
    if status in (401, 403) or _NO_RIGHT.search(message):
        return PermissionDenied(text)
    if status == 404:
        about_cluster = re.search(r"/clusters/[^/\s]+\s*$", message)
        fix = "Check the cluster's project, location and name."
        return ClusterNotFound(f"{text}. {fix}") if about_cluster else NotFound(text)
    if status in (409, 429) or "resourceNotReady" in reasons or "is not ready" in message:
        return Unavailable(text)
    return Refused(Failure(Cause.INVALID, _with_advice(message, message)))


def failure_of(texts: list[str], codes: list[str], code: int | None = None) -> Failure:
    """Why a pool failed, from everything that it and its operation say."""
    by_code = {_INVALID_ARGUMENT: Cause.INVALID, _RESOURCE_EXHAUSTED: Cause.STOCKOUT}
    evidence = " ".join([*texts, *codes])
    cause = _cause(evidence) or by_code.get(code or 0, Cause.ERROR)
    message = " ".join(max(texts, key=len, default="GKE gave no reason").split())
    return Failure(cause, _with_advice(message, evidence))


def _with_advice(message: str, evidence: str) -> str:
    return " ".join([message, *(fix for sign, fix in _ADVICE.items() if sign.search(evidence))])


def _cause(text: str) -> Cause | None:
    return next((cause for cause, pattern in _CAUSES.items() if pattern.search(text)), None)
