"""Declaring fleets from scripts, through Pulumi's Automation API."""
