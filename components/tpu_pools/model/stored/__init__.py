"""The objects that a fleet keeps in Kubernetes. Field names and defaults are the wire format."""
