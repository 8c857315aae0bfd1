"""`tpu-pools demo`: the command, its story, and the terminal that shows it."""
