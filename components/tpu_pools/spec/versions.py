"""Comparing versions such as 1.34.1-gke.1829001."""

import re


def is_older(version: str, than: str) -> bool:
    """Compare by the numbers alone, so nothing is older than an alias such as `latest`."""
    have, need = ([int(n) for n in re.findall(r"[0-9]+", each)] for each in (version, than))
    return have < need


def minor_of(version: str) -> str:
    return ".".join(version.split(".")[:2])
