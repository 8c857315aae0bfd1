"""Pulumi: the components, and the dynamic provider behind them."""
