"""How Pulumi's Kubernetes provider reaches the cluster that the provisioner does, as the same user.

The result is stored in the state, so it says how to get a token and holds none.
"""

import base64
import json

from tpu_pools.gke.auth import TOKEN_VARIABLE
from tpu_pools.gke.endpoint import control_plane
from tpu_pools.provisioner.cloud import Cloud
from tpu_pools.spec.cluster import Cluster, is_loopback

AUTH_PLUGIN = "gke-gcloud-auth-plugin"

_EXEC_VERSION = "client.authentication.k8s.io/v1beta1"
_CREDENTIAL = {"apiVersion": _EXEC_VERSION, "kind": "ExecCredential", "status": {"token": "%s"}}


async def kubeconfig(fleet: str, cluster: Cluster) -> str:
    """The path in `cluster.kubeconfig`, or else the text of one for the GKE cluster."""
    async with Cloud(fleet, cluster) as cloud:
        if cluster.kubeconfig:
            # These two refuse a kubeconfig that is for another cluster.
            await cloud.store()
            await cloud.traits()
            return cluster.kubeconfig
        plane = control_plane(await cloud.gke.describe(), cluster.control_plane)
    server = {"server": plane.url}
    if plane.ca:
        server["certificate-authority-data"] = base64.b64encode(plane.ca.encode()).decode()
    command = {"apiVersion": _EXEC_VERSION, "command": "sh", "args": ["-c", _script(plane.url)]}
    return json.dumps(
        {
            "apiVersion": "v1",
            "kind": "Config",
            "current-context": "gke",
            "contexts": [{"name": "gke", "context": {"cluster": "gke", "user": "gke"}}],
            "clusters": [{"name": "gke", "cluster": server}],
            "users": [{"name": "gke", "user": {"exec": command}}],
        }
    )


def _script(url: str) -> str:
    """Google's plugin does not read the variable, which outranks the application default."""
    otherwise = f"exec {AUTH_PLUGIN} --use_application_default_credentials"
    if is_loopback(url):
        otherwise = f"echo 'set {TOKEN_VARIABLE}' >&2; exit 1"
    given = f"printf '{json.dumps(_CREDENTIAL)}' ${TOKEN_VARIABLE}"
    return f'if [ -n "${TOKEN_VARIABLE}" ]; then {given}; else {otherwise}; fi'
