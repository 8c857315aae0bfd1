"""Starts etcd, kube-apiserver, kube-scheduler and kube-controller-manager on loopback."""

import base64
import json
import secrets
import shutil
from pathlib import Path

from tpu_sandbox import toolchain
from tpu_sandbox.kube import audit
from tpu_sandbox.kube.api import Api, wait_for
from tpu_sandbox.kube.certificates import issue_certificates
from tpu_sandbox.kube.processes import Child, reserve_port
from tpu_sandbox.kube.uncached import UNCACHED
from tpu_sandbox.types import Json

_MANAGER = "kube-controller-manager"
_CONTROLLERS = (
    "job,deployment,replicaset,statefulset,garbagecollector,ttl-after-finished,podgc,namespace,"
    "disruption,taint-eviction-controller"
)
"""All but the node lifecycle controller, which would need heartbeats from the nodes."""


class ControlPlane:
    def __init__(self, directory: Path, cache_lag: float, controllers: bool) -> None:
        self._directory, self._cache_lag, self._controllers = directory, cache_lag, controllers
        self._certificates = issue_certificates()
        self._tokens = {user: secrets.token_hex(16) for user in audit.OWN_USERS}
        self._children: dict[str, Child] = {}
        self._commands: dict[str, list[str]] = {}
        self.port = reserve_port()
        self.url = f"https://127.0.0.1:{self.port}"
        self.authority = self._certificates.authority
        self.authority_base64 = base64.b64encode(self.authority.encode()).decode()
        self.audit_log = directory / "audit.log"

    def token(self, user: str) -> str:
        return self._tokens[user]

    def kubeconfig(self, server: str, token: str | None) -> Json:
        cluster = {"server": server, "certificate-authority-data": self.authority_base64}
        return {
            "apiVersion": "v1",
            "kind": "Config",
            "current-context": "sandbox",
            "contexts": [{"name": "sandbox", "context": {"cluster": "sandbox", "user": "sandbox"}}],
            "clusters": [{"name": "sandbox", "cluster": cluster}],
            "users": [{"name": "sandbox", "user": {"token": token} if token else {}}],
        }

    def start(self, api: Api, token_review_url: str) -> None:
        programs = toolchain.kubernetes_bin()
        shutil.rmtree(self._directory, ignore_errors=True)
        self._directory.mkdir(mode=0o700)
        etcd, peer = (f"http://127.0.0.1:{reserve_port()}" for _ in range(2))
        flags = {
            "etcd": self._etcd_flags(etcd, peer),
            "kube-apiserver": self._api_server_flags(etcd, token_review_url),
            "kube-scheduler": self._scheduler_flags(),
            _MANAGER: self._manager_flags(),
        }
        self._commands = {
            name: [str(programs / name), *(f"--{flag}={value}" for flag, value in own.items())]
            for name, own in flags.items()
        }
        self._spawn("etcd")
        self.start_api_server(api)
        self._spawn("kube-scheduler")

    def start_controllers(self) -> None:
        """Call this last: the garbage collector looks for new kinds only twice a minute."""
        if self._controllers:
            self._spawn(_MANAGER)

    def start_api_server(self, api: Api) -> None:
        self._spawn("kube-apiserver")

        def ready() -> bool:
            for child in self._children.values():
                child.check()
            return api.status("/readyz") == api.status("/api/v1/namespaces/default") == 200

        wait_for(f"kube-apiserver, whose log is in {self._directory}", ready)

    def stop_api_server(self) -> None:
        self._children.pop("kube-apiserver").stop()

    def stop(self) -> None:
        while self._children:
            self._children.popitem()[1].stop()

    def _spawn(self, name: str) -> None:
        self._children[name] = Child(self._commands[name], self._directory / f"{name}.log")

    def _file(self, name: str, content: str | Json) -> Path:
        path = self._directory / name
        path.write_text(content if isinstance(content, str) else json.dumps(content))
        return path

    def _etcd_flags(self, client: str, peer: str) -> Json:
        return {
            "data-dir": self._directory / "etcd",
            "listen-client-urls": client,
            "advertise-client-urls": client,
            "listen-peer-urls": peer,
            "initial-advertise-peer-urls": peer,
            "initial-cluster": f"default={peer}",
            "unsafe-no-fsync": "true",
            # A lone member still waits for an election before it serves.
            "heartbeat-interval": 50,
            "election-timeout": 250,
            # A newer etcd, as on GKE, tells the API server's cache on demand that it is current.
            "experimental-watch-progress-notify-interval": f"{self._cache_lag}s",
        }

    def _api_server_flags(self, etcd: str, token_review_url: str) -> Json:
        key = self._file("server.key", self._certificates.server_key)
        users = "".join(f"{token},{u},{u},system:masters\n" for u, token in self._tokens.items())
        webhook = self._file("webhook.json", self.kubeconfig(token_review_url, None))
        return {
            "etcd-servers": etcd,
            "bind-address": "127.0.0.1",
            "advertise-address": "127.0.0.1",
            "secure-port": self.port,
            "endpoint-reconciler-type": "none",
            "service-cluster-ip-range": "10.96.0.0/24",
            "cert-dir": self._directory,
            "tls-cert-file": self._file("server.crt", self._certificates.server),
            "tls-private-key-file": key,
            "service-account-issuer": self.url,
            "service-account-key-file": key,
            "service-account-signing-key-file": key,
            "token-auth-file": self._file("tokens.csv", users),
            "authentication-token-webhook-config-file": webhook,
            "authentication-token-webhook-version": "v1",
            "authentication-token-webhook-cache-ttl": "0s",
            "authorization-mode": "RBAC",
            # Both rely on controllers that don't run here: one to make each namespace's service
            # account, and one to take the not-ready taint off a new Node.
            "disable-admission-plugins": "ServiceAccount,TaintNodesByCondition",
            # As on GKE, a pod that asks for chips is given the toleration of their taint.
            "enable-admission-plugins": "ExtendedResourceToleration",
            "watch-cache-sizes": ",".join(f"{kind}#0" for kind in UNCACHED),
            "profiling": "false",
            "audit-policy-file": self._file("audit-policy.json", audit.POLICY),
            "audit-log-path": self.audit_log,
            "audit-log-maxsize": 1_000_000,
        }

    def _scheduler_flags(self) -> Json:
        kubeconfig = self.kubeconfig(self.url, self.token(audit.SCHEDULER))
        config = {
            "apiVersion": "kubescheduler.config.k8s.io/v1",
            "kind": "KubeSchedulerConfiguration",
            "leaderElection": {"leaderElect": False},
            "podMaxBackoffSeconds": 1,
            "clientConnection": {
                "kubeconfig": str(self._file("scheduler-kubeconfig.json", kubeconfig)),
                "qps": 1000,
                "burst": 1000,
            },
        }
        return {"config": self._file("scheduler.json", config), "secure-port": 0}

    def _manager_flags(self) -> Json:
        kubeconfig = self.kubeconfig(self.url, self.token(audit.CONTROLLERS))
        return {
            "kubeconfig": self._file("manager-kubeconfig.json", kubeconfig),
            "controllers": _CONTROLLERS,
            "leader-elect": "false",
            "secure-port": 0,
            "kube-api-qps": 1000,
            "kube-api-burst": 1000,
        }
