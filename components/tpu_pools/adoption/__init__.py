"""Sets that would adopt a cluster's existing TPU pools, for `tpu-pools init --from-cluster`."""
