"""Who may have which pool. It rests on Kubernetes alone; start at `holds` and `granting`."""
