"""Talking to Kubernetes: the fleet's stored objects, nodes, pods, and their caches."""
