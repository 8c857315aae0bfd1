"""Which providers' SDKs a foundation needs. They are an optional extra."""

from importlib.util import find_spec

from tpu_pools.errors import SpecError
from tpu_pools.spec.foundation import FoundationSpec

GOOGLE, KUBERNETES = "pulumi_gcp", "pulumi_kubernetes"
INSTALL = "pip install 'tpu-pools[foundation]'"


def needed(parts: FoundationSpec) -> list[str]:
    users = {
        GOOGLE: (parts.cluster, parts.node_service_account, parts.workload_policies),
        KUBERNETES: (parts.namespace, parts.roles, parts.kueue),
    }
    return [sdk for sdk, each in users.items() if any((*each, parts.autoscaler))]


def missing(*sdks: str) -> str:
    """Those that are not installed, in words."""
    return " and ".join(sdk.replace("_", "-") for sdk in sdks if find_spec(sdk) is None)


def require(*sdks: str) -> None:
    if absent := missing(*sdks):
        raise SpecError.at("foundation", f"needs {absent}; run {INSTALL}")
