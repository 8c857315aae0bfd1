"""The `tpu-pools` command."""
