"""The autoscaler's Kubernetes objects."""

from tpu_pools.resources.foundation import rbac
from tpu_pools.resources.foundation.identities import account_email
from tpu_pools.resources.foundation.plain import Manifest, derive, manifest
from tpu_pools.spec.cluster import Cluster
from tpu_pools.spec.foundation import Autoscaler
from tpu_pools.spec.names import namespace

NAME = "autoscaler"

_PORT = 9090
_USER = 65532
_LABELS = {"app.kubernetes.io/name": "tpu-pools", "app.kubernetes.io/component": NAME}


def autoscaler_objects(
    fleet: str, cluster: Cluster, settings: Autoscaler, features: rbac.Features
) -> list[Manifest]:
    email = account_email("scaler", fleet, cluster.project)
    account = manifest(fleet, "v1", "ServiceAccount", NAME, namespace(fleet))
    account["metadata"]["annotations"] = {"iam.gke.io/gcp-service-account": email}
    selector = {"matchLabels": _LABELS}
    deployment = {
        "replicas": settings.replicas,
        "selector": selector,
        "template": {"metadata": {"labels": _LABELS}, "spec": _pod(fleet, cluster, settings)},
    }
    budget = {"maxUnavailable": 1, "selector": selector}
    return [
        account,
        # The pod signs in with its Google token, so its ServiceAccount needs no role.
        *rbac.grant(fleet, NAME, [rbac.subject("User", email)], features),
        manifest(fleet, "policy/v1", "PodDisruptionBudget", NAME, namespace(fleet), spec=budget),
        manifest(fleet, "apps/v1", "Deployment", NAME, namespace(fleet), spec=deployment),
    ]


def _pod(fleet: str, cluster: Cluster, settings: Autoscaler) -> Manifest:
    return {
        "serviceAccountName": NAME,
        "automountServiceAccountToken": False,
        # Elsewhere the pod would get the node's identity.
        "nodeSelector": {"iam.gke.io/gke-metadata-server-enabled": "true"},
        # Long enough to finish a turn and let the writer Lease go.
        "terminationGracePeriodSeconds": 120,
        "topologySpreadConstraints": [
            {
                "maxSkew": 1,
                "topologyKey": "kubernetes.io/hostname",
                "whenUnsatisfiable": "ScheduleAnyway",
                "labelSelector": {"matchLabels": _LABELS},
            }
        ],
        "securityContext": {
            "runAsNonRoot": True,
            "runAsUser": _USER,
            "seccompProfile": {"type": "RuntimeDefault"},
        },
        "containers": [_container(fleet, cluster, settings)],
    }


def _container(fleet: str, cluster: Cluster, settings: Autoscaler) -> Manifest:
    options = {
        "--fleet": fleet,
        "--cluster": derive("{}/{}/{}".format, cluster.project, cluster.location, cluster.name),
        "--control-plane": settings.control_plane or cluster.control_plane,
        "--listen": f"0.0.0.0:{_PORT}",
    }
    return {
        "name": NAME,
        "image": settings.image,
        "command": ["tpu-pools", "autoscale"],
        "args": [word for option in options.items() for word in option],
        "ports": [{"name": "http", "containerPort": _PORT}],
        "readinessProbe": _probe("/readyz"),
        "livenessProbe": _probe("/healthz") | {"initialDelaySeconds": 30, "periodSeconds": 30},
        "resources": {"requests": {"cpu": "250m", "memory": "512Mi"}, "limits": {"memory": "2Gi"}},
        "securityContext": {
            "allowPrivilegeEscalation": False,
            "readOnlyRootFilesystem": True,
            "capabilities": {"drop": ["ALL"]},
        },
    }


def _probe(path: str) -> Manifest:
    return {"httpGet": {"path": path, "port": "http"}, "timeoutSeconds": 5}
