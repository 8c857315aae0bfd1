"""What surrounds the pools: identities, roles, quota, the autoscaler, and perhaps the cluster.

Only `google` and `kubernetes` import a provider's SDK. What they declare is worked out as plain
data by the other modules.
"""
