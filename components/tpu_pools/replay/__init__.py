"""Replaying a list of jobs through the real planner, on virtual time and with no cluster."""
