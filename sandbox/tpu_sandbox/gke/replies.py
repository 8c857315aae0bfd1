"""Requests, replies, and the envelope in which Google's APIs refuse a request."""

from typing import NamedTuple

from tpu_sandbox.types import Json


class Request(NamedTuple):
    """One API request. `status` is 0 before it is answered, and if its connection was dropped."""

    time: float
    method: str
    path: str
    status: int
    body: Json | None
    pool: str | None

    @property
    def is_write(self) -> bool:
        return self.method != "GET" and not self.path.endswith("/listManagedInstances")


class Reply(NamedTuple):
    """An HTTP status and its JSON. The JSON is shared with the model: don't change it."""

    status: int
    body: Json


DROPPED = Reply(0, {})

_KINDS = {
    "INVALID_ARGUMENT": (400, "badRequest"),
    "FAILED_PRECONDITION": (400, "failedPrecondition"),
    "UNAUTHENTICATED": (401, "authError"),
    "PERMISSION_DENIED": (403, "forbidden"),
    "NOT_FOUND": (404, "notFound"),
    "ALREADY_EXISTS": (409, "alreadyExists"),
    "ABORTED": (409, "aborted"),
    "RESOURCE_EXHAUSTED": (429, "rateLimitExceeded"),
    "UNAVAILABLE": (503, "backendError"),
}


class Refusal(Exception):
    """A request that is answered with an error, and changes nothing."""

    def __init__(self, status: str, message: str, cause: str | None = None) -> None:
        super().__init__(message)
        code, reason = _KINDS[status]
        error: Json = {
            "code": code,
            "message": message,
            "status": status,
            "errors": [{"domain": "global", "reason": reason, "message": message}],
        }
        if cause:
            kind = "type.googleapis.com/google.rpc.ErrorInfo"
            error["details"] = [
                {"@type": kind, "domain": "container.googleapis.com", "reason": cause}
            ]
        self.reply = Reply(code, {"error": error})


def invalid(message: str) -> Refusal:
    return Refusal("INVALID_ARGUMENT", message)


def not_found(what: str) -> Refusal:
    return Refusal("NOT_FOUND", f"Not found: {what}.")


def unavailable() -> Refusal:
    return Refusal("UNAVAILABLE", "The service is currently unavailable.")


def rate_limited(kind: str) -> Refusal:
    return Refusal(
        "RESOURCE_EXHAUSTED",
        f"Quota exceeded for quota metric '{kind} requests' and limit "
        f"'{kind} requests per minute' of service 'container.googleapis.com'.",
        "RATE_LIMIT_EXCEEDED",
    )


def listing(key: str, items: list[Json]) -> Json:
    """Google leaves an empty list out of a reply."""
    return {key: items} if items else {}
