"""A real Kubernetes control plane, with simulated nodes."""
