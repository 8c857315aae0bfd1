"""`python -m tpu_pools.cli`."""

from tpu_pools.cli import main

main()
