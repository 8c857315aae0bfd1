"""The ways in which an accepted call fails later, in GKE's words."""

from typing import Literal, NamedTuple

from google.rpc import code_pb2  # type: ignore[import-untyped, unused-ignore]

from tpu_sandbox.gke.settings import region_of
from tpu_sandbox.types import Json

Cause = Literal["stockout", "quota", "ip-space", "internal", "queued"]


class Failure(NamedTuple):
    code: str
    message: str
    condition: str | None = None
    leaves: str = "ERROR"
    """The pool's status afterwards."""
    waits: bool = False
    """Whether GKE keeps asking for the nodes."""

    def error(self) -> Json:
        return {"code": code_pb2.Code.Value(self.code), "message": self.message}

    def conditions(self) -> list[Json]:
        legacy = {"code": self.condition} if self.condition else {}
        return [{**legacy, "canonicalCode": self.code, "message": self.message}]


INTERNAL = Failure("INTERNAL", "Internal error.")


def caused_by(cause: Cause, pool: str, zone: str, hosts: int) -> Failure:
    instance = f"Instance 'gke-{pool}-0' creation failed"
    match cause:
        case "stockout":
            message = (
                "Google Compute Engine: Not all instances running in IGM after 35.2s. "
                f"Expected {hosts}, running 0, transitioning {hosts}. Current errors: "
                f"[GCE_STOCKOUT]: {instance}: The zone '{zone}' does not have enough resources "
                "available to fulfill the request."
            )
            return Failure("RESOURCE_EXHAUSTED", message, "GCE_STOCKOUT", waits=True)
        case "quota":
            message = (
                "Insufficient quota to satisfy the request: Not all instances running in IGM. "
                f"[GCE_QUOTA_EXCEEDED]: {instance}: Quota 'TPUS_PER_TPU_FAMILY' exceeded.  "
                f"Limit: 0.0 in region {region_of(zone)}."
            )
            return Failure("RESOURCE_EXHAUSTED", message, "GCE_QUOTA_EXCEEDED")
        case "ip-space":
            message = (
                "Requested resource is exhausted: Not all instances running in IGM after 35.2s. "
                f"Expected {hosts}, running 0, transitioning {hosts}. Current errors: "
                f"[IP_SPACE_EXHAUSTED]: {instance}: IP space of "
                f"'regions/{region_of(zone)}/subnetworks/default' is exhausted."
            )
            return Failure("RESOURCE_EXHAUSTED", message)
        case "queued":
            nodes = "1 node" if hosts == 1 else f"The nodes (managed by gke-{pool}-grp)"
            when = "" if hosts == 1 else " now"
            return _queued(f"{nodes} cannot be created{when} due to lack of capacity.")
        case "internal":
            return INTERNAL


def _queued(reason: str) -> Failure:
    message = f"{reason} They will be created asynchronously once capacity is available."
    return Failure("RESOURCE_EXHAUSTED", message, leaves="PROVISIONING", waits=True)


def reservation_full(pool: str) -> Failure:
    return _queued(
        f"TPU: the nodes (in pool {pool}) cannot be created now "
        "due to lack of capacity in your reservation."
    )


def no_room_to_surge(pool: str) -> Failure:
    return Failure(
        "RESOURCE_EXHAUSTED",
        "Reservation does not have enough resources for the request: "
        f'the surge upgrade of node pool "{pool}" needs nodes beyond those that it has.',
    )


def reservation_mismatch(name: str) -> Failure:
    message = f"Reservation '{name}' is incorrect for the requested resources."
    return Failure("INVALID_ARGUMENT", message)


def needs_workload_policy(machine_type: str) -> Failure:
    return Failure(
        "INVALID_ARGUMENT",
        f"Creation of a managed instance group with {machine_type} machine type with "
        "placement policy is not supported. Use workload policy instead.",
    )


def wrong_gang_size(asked: int, hosts: int) -> Failure:
    return Failure(
        "INVALID_ARGUMENT",
        f"Google Compute Engine: Requested invalid target size '{asked}' for a Managed Instance "
        f"Group in the gang mode of size '{hosts}'. Should be equal to the gang size.",
    )
