"""Rounds: read a snapshot, plan, and carry the plan out; and running them until a batch is done."""
