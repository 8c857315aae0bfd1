"""`tpu-pools verify`: trying the riskiest assumptions on a real cluster, with one small pool."""
