"""Pending pods as demand: a pod counts for a set, and a pool for a pod, only if it can run there.

`groups` sorts the pods into those that land together, `fit` says where they could, `refusals` where
they turned out not to, and `asks` hands them to the allocator.
"""
