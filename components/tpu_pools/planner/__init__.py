"""What a round should do, as a pure function of a snapshot. Start at `pipeline`."""
