"""Sizing and leasing within a fleet's bounds, with no Pulumi."""
