"""Type aliases that the whole sandbox shares."""

from typing import Any

Json = dict[str, Any]
