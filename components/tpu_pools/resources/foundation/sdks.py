"""Which providers' SDKs a foundation needs. They are an optional extra."""

from importlib import import_module
from importlib.util import find_spec
from typing import Any

from tpu_pools.errors import SpecError
from tpu_pools.spec.foundation import FoundationSpec

GOOGLE, KUBERNETES = "pulumi_gcp", "pulumi_kubernetes"
# Not `tpu-pools[foundation]`: pip could look for that on PyPI, where the name is not ours.
INSTALL = "pip install 'pulumi-gcp>=10,<11' 'pulumi-kubernetes>=4.34,<5'"


def needed(parts: FoundationSpec) -> list[str]:
    users = {
        GOOGLE: (parts.cluster, parts.node_service_account, parts.workload_policies),
        KUBERNETES: (parts.namespace, parts.roles, parts.kueue),
    }
    return [sdk for sdk, keys in users.items() if any((*keys, parts.autoscaler))]


def missing(*sdks: str) -> str:
    """The names of the SDKs that are not installed, joined by "and"."""
    return " and ".join(sdk.replace("_", "-") for sdk in sdks if find_spec(sdk) is None)


def require(*sdks: str) -> None:
    if absent := missing(*sdks):
        raise SpecError.at("foundation", f"needs {absent}; run {INSTALL}")


def load(sdk: str) -> Any:
    """Import an SDK where it is used, so that the components can be imported without it."""
    require(sdk)
    return import_module(sdk)
