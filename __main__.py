"""The Pulumi program. Each file in stacks/ declares one fleet."""

from tpu_pools import TpuFleet

TpuFleet.from_config()
