"""Declaring fleets from scripts, through Pulumi's Automation API."""

from tpu_pools.exports import lazy_exports

__getattr__, __dir__, __all__ = lazy_exports(__name__, __file__)
