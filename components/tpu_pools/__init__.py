"""Fleets of GKE TPU node pools, for Pulumi and for scheduler scripts.

`__init__.pyi` lists the public names.
"""

import warnings

from tpu_pools.exports import lazy_exports

__getattr__, __dir__, __all__ = lazy_exports(__name__, __file__)

# Google's libraries announce each Python version's end of life on import, in every command.
warnings.filterwarnings("ignore", "You are using a", FutureWarning, r"google\.")
