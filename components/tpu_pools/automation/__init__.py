"""Declaring fleets from scripts, through Pulumi's Automation API."""

from tpu_pools.automation.results import Event, SetResult, StackResult
from tpu_pools.automation.stack import FleetStack, InlineFleetStack
from tpu_pools.report.plan_data import Action, Change, Setting, Totals, Violation

__all__ = [
    "Action",
    "Change",
    "Event",
    "FleetStack",
    "InlineFleetStack",
    "SetResult",
    "Setting",
    "StackResult",
    "Totals",
    "Violation",
]
