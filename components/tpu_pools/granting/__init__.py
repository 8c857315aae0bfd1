"""A grant pass's decisions, from Kubernetes alone: grants, fences and answers."""
