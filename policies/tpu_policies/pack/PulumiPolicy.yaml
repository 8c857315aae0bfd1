description: Reservation, spot, topology and cost rules for GKE TPU node pools.
version: 0.1.0
# No virtualenv: the pack runs with the Python that has tpu-pools installed.
runtime:
  name: python
  options:
    toolchain: pip # Or Pulumi would follow any uv.lock above this folder to another Python.
