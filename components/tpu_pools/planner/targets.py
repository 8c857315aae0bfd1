"""How many pools each set should have: its policy's answer, within its pins and its bounds."""

from dataclasses import dataclass, replace

from tpu_pools.model.asks import Share
from tpu_pools.model.plan import Target
from tpu_pools.model.reasons import PolicyMissing, PolicyRaised, Reason, Scaled
from tpu_pools.model.stored.pins import Pin
from tpu_pools.spec.pool_set import PoolSet
from tpu_pools.spec.scaling import Load, UnloadedPolicy


@dataclass
class SetSizer:
    """Applies one set's scaling policy. If that fails, the set is skipped and others carry on."""

    spec: PoolSet
    pin: Pin
    size: int
    failure: Reason | None = None

    @property
    def ceiling(self) -> int:
        return self.pin.most(*self.spec.scaling.bounds)

    def pools(self, load: Load) -> int:
        policy = self.spec.scaling
        if isinstance(policy, UnloadedPolicy):
            self.failure = PolicyMissing(policy.name)
        try:
            asked = 0 if self.failure else int(policy.ask(load))
        except Exception as error:  # A user's policy can raise anything.
            self.failure = PolicyRaised(policy.policy, repr(error))
        if self.failure:
            return self.size
        return min(max(asked, policy.bounds[0], self.pin.floor or 0), self.ceiling)

    def most(self, load: Load) -> int:
        """The most pools allowed now. A set that keeps up with demand may grow past unfit ones."""
        pools = self.pools(load)
        keeps_up = pools >= load.requested + load.held + load.pending
        follows = self.spec.scaling.follows_demand and not (self.spec.job or self.failure)
        return self.ceiling if follows and keeps_up else pools

    def target(self, share: Share, ungrouped_hosts: int) -> Target:
        policy, pin, pools = self.spec.scaling, self.pin, share.target
        low, high = policy.bounds
        basis = Scaled(
            policy=policy.policy,
            min=low,
            max=high,
            load=replace(share.load, time=0.0) if policy.follows_demand else None,
            loose_chips=ungrouped_hosts * self.spec.shape.chips_per_host,
            slice_chips=self.spec.shape.chips,
            floor=None if pin.floor is None else min(max(pin.floor, low), high),
            ceiling=None if pin.ceiling is None else self.ceiling,
        )
        return Target(pools, low, self.ceiling if policy.follows_demand else pools, basis)
