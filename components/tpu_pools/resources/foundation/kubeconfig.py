"""How Pulumi's Kubernetes provider reaches the cluster that the provisioner does, as the same user.

The result is stored in the state, so it says how to get a token and holds none.
"""

import base64
import json
from collections.abc import Mapping

from tpu_pools.gke.auth import stack_credentials
from tpu_pools.gke.endpoint import control_plane
from tpu_pools.gke.sign_in import TOKEN_VARIABLE, SignIn
from tpu_pools.provisioner.cloud import Cloud
from tpu_pools.resources import google_config
from tpu_pools.resources.foundation import token
from tpu_pools.spec.cluster import Cluster, is_loopback

AUTH_PLUGIN = "gke-gcloud-auth-plugin"

# The same Python as the dynamic provider's. Its path would differ from machine to machine.
_OUR_PLUGIN = (
    "python=${PULUMI_RUNTIME_VIRTUALENV:+$PULUMI_RUNTIME_VIRTUALENV/bin/python}; "
    f'exec "${{python:-${{PULUMI_PYTHON_CMD:-python3}}}}" -m {token.__name__} "$@"'
)


async def kubeconfig(fleet: str, cluster: Cluster) -> str:
    """The path in `cluster.kubeconfig`, or else the text of one for the GKE cluster."""
    config = google_config.of_program()
    async with Cloud(fleet, cluster, stack_credentials(config, cluster)) as cloud:
        if cluster.kubeconfig:
            # These two refuse a kubeconfig that is for another cluster.
            await cloud.store()
            await cloud.traits()
            return cluster.kubeconfig
        plane = control_plane(await cloud.gke.describe(), cluster.control_plane)
    server = {"server": plane.url}
    if plane.ca:
        server["certificate-authority-data"] = base64.b64encode(plane.ca.encode()).decode()
    script = [_script(plane.url)]
    if not google_plugin_suffices(config):
        where = json.dumps(cluster.to_wire())
        script = [_OUR_PLUGIN, "sh", where, google_config.stack_with_keys() or ""]
    command = {"apiVersion": token.EXEC_VERSION, "command": "sh", "args": ["-c", *script]}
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


def google_plugin_suffices(config: Mapping[str, str]) -> bool:
    """Whether Google's plugin would sign in as the same user. It ignores the `gcp:` settings."""
    given = SignIn.read(config)
    return not (config or given.key or given.account)


def _script(url: str) -> str:
    """Shell that prefers the token variable, which Google's plugin ignores, to that plugin."""
    otherwise = f"exec {AUTH_PLUGIN} --use_application_default_credentials"
    if is_loopback(url):
        otherwise = f"echo 'set {TOKEN_VARIABLE}' >&2; exit 1"
    given = f"printf '{token.credential('%s')}' ${TOKEN_VARIABLE}"
    return f'if [ -n "${TOKEN_VARIABLE}" ]; then {given}; else {otherwise}; fi'
