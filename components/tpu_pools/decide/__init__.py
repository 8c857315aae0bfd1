"""Every decision, as a pure function of a snapshot. Start at `planner.plan`."""
