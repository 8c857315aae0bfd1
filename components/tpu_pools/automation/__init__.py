"""Declaring fleets from scripts, through Pulumi's Automation API."""

from tpu_pools.automation.results import Event, SetResult, StackResult
from tpu_pools.automation.stack import FleetStack, InlineFleetStack

__all__ = ["Event", "FleetStack", "InlineFleetStack", "SetResult", "StackResult"]
