"""A kubectl credential plugin that signs in as the pools do. Its arguments: CLUSTER [STACK]."""

import asyncio
import json
import sys

from tpu_pools.errors import TpuPoolsError
from tpu_pools.gke.auth import GoogleAuth, on_loopback, stack_credentials
from tpu_pools.resources import google_config
from tpu_pools.spec.cluster import Cluster

EXEC_VERSION = "client.authentication.k8s.io/v1beta1"


def credential(token: str) -> str:
    """An ExecCredential with no expiry: Kubernetes' client asks again after a 401."""
    status = {"token": token}
    return json.dumps({"apiVersion": EXEC_VERSION, "kind": "ExecCredential", "status": status})


def main(where: str, stack: str = "") -> None:
    cluster = Cluster.parse(json.loads(where))
    try:
        credentials = stack_credentials(google_config.from_pulumi(stack) if stack else {}, cluster)
        headers = asyncio.run(GoogleAuth(credentials, loopback=on_loopback(cluster)).headers())
    except TpuPoolsError as error:
        sys.exit(str(error))
    print(credential(headers["authorization"].removeprefix("Bearer ")))


if __name__ == "__main__":
    main(*sys.argv[1:])
