"""The checks of `tpu-pools doctor`: whether a stack's `up` can work. None changes anything."""
