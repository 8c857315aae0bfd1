"""A fleet with a set for each team, declared with the components.

pulumi config set cluster acme-ml/us-east5/training
pulumi up
"""

import pulumi
import yaml

from tpu_pools import Demand, Fixed, PoolSet, TpuFleet

MOST_SLICES = {"speech": 4, "vision": 8}

sets = {
    team: PoolSet(
        accelerator="v6e-16",
        zone="us-east5-b",
        capacity=["spot", "on-demand"],
        scaling=Demand(min=0, max=most),
        resource_labels={"team": team},
    )
    for team, most in MOST_SLICES.items()
}
sets["serving"] = PoolSet(
    accelerator="v6e-8", zone="us-east5-b", capacity="on-demand", scaling=Fixed(2)
)

cluster = yaml.safe_load(pulumi.Config().require("cluster"))
fleet = TpuFleet("research", cluster=cluster, sets=sets)

pulumi.export("servingPools", fleet.sets["serving"].pools)
pulumi.export("nodeSelectors", {team: fleet.sets[team].node_selector for team in MOST_SLICES})
