name: tpu-pools
description: Fleets of GKE TPU node pools, one stack for each environment.
runtime:
  name: python
  options:
    virtualenv: .venv
stackConfigDir: stacks
