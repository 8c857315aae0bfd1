"""Holds, fences and recovery, decided from Kubernetes alone. Start at `holds`."""
