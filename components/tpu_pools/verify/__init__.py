"""The trial of `tpu-pools verify`: testing assumptions about GKE with one small, real pool."""
