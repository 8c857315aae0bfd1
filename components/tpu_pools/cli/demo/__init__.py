"""`tpu-pools demo`: the command, its story, and the project that the story runs in."""
