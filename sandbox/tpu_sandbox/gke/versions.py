"""GKE's versions, such as 1.34.3-gke.1000000, and the names that stand for one."""

import re

from tpu_sandbox.gke.replies import invalid

_FULL = re.compile(r"(\d{1,4})\.(\d{1,4})\.(\d{1,4})-gke\.(\d{1,10})")


def is_version(text: str) -> bool:
    return bool(_FULL.fullmatch(text))


def order(version: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d{1,10}", version)]


def next_patch(version: str) -> str:
    major, minor, patch, *_ = *order(version), 0, 0
    return f"{major}.{minor}.{patch + 1}-gke.1000000"


def resolve(wanted: str, control_plane: str) -> str:
    """The version that a pool gets if it asks for `wanted`."""
    if wanted in ("-", "latest") or control_plane.startswith((f"{wanted}.", f"{wanted}-")):
        return control_plane
    return wanted


def check(version: str, control_plane: str) -> None:
    if order(version) > order(control_plane):
        raise invalid(f'Node version "{version}" is newer than master version "{control_plane}".')
