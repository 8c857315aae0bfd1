"""The whole local cloud: the emulator, the control plane and a Pulumi backend, as one."""

import json
import os
import shutil
import sys
import tempfile
from collections.abc import Iterable
from contextlib import ExitStack, closing
from dataclasses import replace
from pathlib import Path
from typing import Self, get_args

import filelock

from tpu_sandbox import toolchain
from tpu_sandbox.errors import SandboxError
from tpu_sandbox.gke.gate import Role
from tpu_sandbox.gke.live import Gke
from tpu_sandbox.gke.server import TOKEN_REVIEW_PATH, GkeServer
from tpu_sandbox.gke.settings import ClusterSettings, Timings
from tpu_sandbox.kube import admission, audit, provisioning
from tpu_sandbox.kube.agent import NodeAgent
from tpu_sandbox.kube.api import Api, wait_for
from tpu_sandbox.kube.cluster import Kube
from tpu_sandbox.kube.control_plane import ControlPlane
from tpu_sandbox.kube.kubelet import Kubelet
from tpu_sandbox.kube.relay import Relay
from tpu_sandbox.tokens import Tokens


class Sandbox:
    """A local cloud on 127.0.0.1: a GKE emulator and a real Kubernetes control plane.

    Use it as `with Sandbox() as sandbox:`. Every start is an empty cloud, and the servers stop when
    this process ends, even if it is killed.

        port         The port of GKE's API; 0 for any.
        timings      How long GKE's operations take.
        directory    Where to keep state and logs; by default a temporary directory.
        cluster      PROJECT/LOCATION/NAME.
        cache_lag    The most seconds that the API server's cache takes to learn that it is current.
                     The pytest fixture uses 1, which takes less CPU.
        controllers  Run kube-controller-manager, so that Jobs and Deployments make their pods.

    Once started, it has:

        gke          The emulator and its switches; see `help(sandbox.gke)`.
        kube         An admin's client of the cluster; see `help(sandbox.kube)`.
        env          PATH, a Pulumi file backend, and a Google token that is admin of both APIs.
        kubeconfig   The path of an admin's kubeconfig.
        directory    Where the state and logs are.
    """

    gke: Gke
    kube: Kube
    directory: Path
    kubeconfig: Path
    env: dict[str, str]

    def __init__(
        self,
        port: int = 0,
        timings: Timings | None = None,
        directory: str | Path | None = None,
        cluster: str = "acme-ml/us-east5/training",
        cache_lag: float = 0.1,
        *,
        controllers: bool = False,
    ) -> None:
        self._cache_lag, self._controllers = cache_lag, controllers
        self._settings = ClusterSettings.named(cluster)
        self._port = port
        self._timings = timings
        self._chosen_directory = directory
        self._tokens = Tokens()
        self._running: ExitStack | None = None

    def __enter__(self) -> Self:
        return self.start()

    def __exit__(self, *_: object) -> None:
        self.stop()

    @property
    def cluster(self) -> dict[str, str]:
        """The stack config's `cluster` for this sandbox."""
        cluster = self.gke.cluster
        return {
            "project": cluster.project,
            "location": cluster.location,
            "name": cluster.name,
            "gkeApiEndpoint": self._url,
            "computeApiEndpoint": self._url,
        }

    def start(self) -> Self:
        if self._running:
            raise SandboxError("This sandbox is already running.")
        with ExitStack() as stack:
            server = stack.enter_context(GkeServer(self._tokens, self._port))
            self._url = server.url
            self.directory = self._claim_directory(stack)
            self.env = self._environment()
            self._empty_backend()
            self._start_cloud(stack, server)
            self._running = stack.pop_all()
        return self

    def stop(self) -> None:
        running, self._running = self._running, None
        if running:
            running.close()

    def reset(self) -> None:
        """Remove pools, faults, logs, tokens, Pulumi state and the Kubernetes objects created."""
        self._tokens.reset()
        self.gke.reset()
        self.kube.reset()
        self._empty_backend()

    def issue_token(self, user: str, groups: Iterable[str] = (), gke: Role = "admin") -> str:
        """Return another token for both APIs. Its rights in Kubernetes come from RBAC.

        In GKE a "viewer" cannot write, and "pools-only" cannot reach instance groups.
        """
        if gke not in get_args(Role):
            raise SandboxError(f"gke is {gke!r}; use 'admin', 'viewer' or 'pools-only'.")
        return self._tokens.issue(user, groups, gke)

    def expire_token(self, token: str, *, wait: bool = True) -> None:
        """Make GKE answer 401 to the token. With `wait`, return once Kubernetes does too.

        That can take 10 s: the API server caches a good token so long, and has no flag for it.
        """
        self._tokens.expire(token)
        if wait:
            wait_for("the token to expire", lambda: self.kube.status("/api", token) == 401)

    def _start_cloud(self, stack: ExitStack, server: GkeServer) -> None:
        plane = ControlPlane(self.directory / "control-plane", self._cache_lag, self._controllers)
        stack.callback(plane.stop)
        relay = stack.enter_context(closing(Relay(plane.port)))
        address = f"127.0.0.1:{relay.port}"
        api = stack.enter_context(
            closing(Api(plane.url, plane.authority, plane.token(audit.AGENT)))
        )
        kubelet = Kubelet(api)
        agent = NodeAgent(api, kubelet, lambda: self.gke.quirks)
        self.kube = stack.enter_context(closing(Kube(plane, relay, agent)))
        settings = replace(self._settings, endpoint=address, ca_certificate=plane.authority_base64)
        self.gke = stack.enter_context(closing(Gke(self._timings, settings, agent)))
        server.start(self.gke)
        stack.callback(server.stop)

        plane.start(api, server.url + TOKEN_REVIEW_PATH)
        kubelet.start()
        stack.callback(kubelet.stop, hang_up=plane.stop)
        agent.start()
        stack.callback(agent.stop)
        provisioning.install(api)
        admission.install(api, self._tokens.default)
        plane.start_controllers()
        agent.flush()
        relay.open()

        self.kubeconfig = self.directory / "kubeconfig"
        self.kubeconfig.touch(mode=0o600)
        kubeconfig = plane.kubeconfig(f"https://{address}", self._tokens.default)
        self.kubeconfig.write_text(json.dumps(kubeconfig, indent=2))

    def _claim_directory(self, stack: ExitStack) -> Path:
        if self._chosen_directory is None:
            temporary = tempfile.TemporaryDirectory(
                prefix="tpu-sandbox-", ignore_cleanup_errors=True
            )
            return Path(stack.enter_context(temporary))
        directory = Path(self._chosen_directory).expanduser().resolve()
        try:
            directory.mkdir(parents=True, exist_ok=True)
            lock = filelock.FileLock(directory / "sandbox.lock", timeout=0, thread_local=False)
            stack.enter_context(lock)
        except filelock.Timeout:
            raise SandboxError(
                f"Another sandbox uses {directory}. Choose another directory."
            ) from None
        except OSError as error:
            raise SandboxError(
                f"Cannot use {directory}: {error.strerror}. Choose another."
            ) from None
        return directory

    @property
    def _backend(self) -> Path:
        return self.directory / "pulumi-state"

    def _empty_backend(self) -> None:
        shutil.rmtree(self._backend, ignore_errors=True)
        self._backend.mkdir(exist_ok=True)

    def _environment(self) -> dict[str, str]:
        direct = os.environ.get("NO_PROXY") or os.environ.get("no_proxy")
        return {
            "PATH": toolchain.search_path(),
            "PULUMI_BACKEND_URL": f"file://{self._backend}",
            "PULUMI_HOME": str(self.directory / "pulumi-home"),
            "PULUMI_CONFIG_PASSPHRASE": "sandbox",
            "PULUMI_PYTHON_CMD": sys.executable,
            "PULUMI_SKIP_UPDATE_CHECK": "true",
            "PULUMI_DISABLE_AUTOMATIC_PLUGIN_ACQUISITION": "true",
            "GOOGLE_OAUTH_ACCESS_TOKEN": self._tokens.default,
            "PIP_DISABLE_PIP_VERSION_CHECK": "1",  # Pulumi runs `pip list`.
            "NO_GCE_CHECK": "true",
            "NO_PROXY": f"{direct},127.0.0.1" if direct else "127.0.0.1",
        }
