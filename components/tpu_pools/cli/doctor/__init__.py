"""`tpu-pools doctor`: the command, and a module for each group of its checks."""
