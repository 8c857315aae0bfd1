"""Talking to GKE and Compute: node pools, operations, reservations, and their kinds of error."""
