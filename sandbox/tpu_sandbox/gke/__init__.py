"""An emulator of the parts of GKE and Compute Engine that TPU node pools touch."""
