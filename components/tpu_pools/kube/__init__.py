"""Talking to Kubernetes: the record, leases, requests, nodes and pods."""
