"""The kinds for which the API server keeps no watch cache.

Each cache costs CPU whenever etcd reports its progress, and only the fleet's kinds need one.
"""

_BY_GROUP = {
    "": (
        "endpoints limitranges namespaces persistentvolumeclaims persistentvolumes "
        "podtemplates replicationcontrollers resourcequotas secrets serviceaccounts services"
    ),
    "apiregistration.k8s.io": "apiservices",
    "apps": "controllerrevisions daemonsets deployments replicasets statefulsets",
    "autoscaling": "horizontalpodautoscalers",
    "batch": "cronjobs jobs",
    "certificates.k8s.io": "certificatesigningrequests",
    "networking.k8s.io": "ingressclasses ingresses ipaddresses networkpolicies servicecidrs",
    "policy": "poddisruptionbudgets",
    "rbac.authorization.k8s.io": "clusterrolebindings clusterroles rolebindings roles",
    "storage.k8s.io": (
        "csidrivers csinodes csistoragecapacities storageclasses volumeattachments "
        "volumeattributesclasses"
    ),
    "admissionregistration.k8s.io": (
        "mutatingwebhookconfigurations validatingadmissionpolicies "
        "validatingadmissionpolicybindings validatingwebhookconfigurations"
    ),
    "apiextensions.k8s.io": "customresourcedefinitions",
    "scheduling.k8s.io": "priorityclasses",
    "node.k8s.io": "runtimeclasses",
    "discovery.k8s.io": "endpointslices",
    "resource.k8s.io": "deviceclasses resourceclaims resourceclaimtemplates resourceslices",
    "flowcontrol.apiserver.k8s.io": "flowschemas prioritylevelconfigurations",
}
UNCACHED = [
    f"{kind}.{group}".rstrip(".") for group, kinds in _BY_GROUP.items() for kind in kinds.split()
]
