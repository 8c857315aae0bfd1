"""A local cloud for TPU node pools: a GKE emulator, and a real Kubernetes control plane."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from tpu_sandbox.errors import SandboxError
    from tpu_sandbox.gke.model import GkeModel
    from tpu_sandbox.gke.replies import Reply, Request
    from tpu_sandbox.gke.settings import Quirks, Timings
    from tpu_sandbox.kube.api import KubeError
    from tpu_sandbox.sandbox import Sandbox

__all__ = [
    "GkeModel",
    "KubeError",
    "Quirks",
    "Reply",
    "Request",
    "Sandbox",
    "SandboxError",
    "Timings",
]

# pytest imports this package in every run, for its plugin, so names are loaded on first use.
_MODULES = {
    "GkeModel": "gke.model",
    "KubeError": "kube.api",
    "Quirks": "gke.settings",
    "Reply": "gke.replies",
    "Request": "gke.replies",
    "Sandbox": "sandbox",
    "SandboxError": "errors",
    "Timings": "gke.settings",
}


def __getattr__(name: str) -> object:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)
