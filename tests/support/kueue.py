"""Kueue's side of a ProvisioningRequest: the objects that it makes, and a stage that has them."""

import asyncio
from asyncio import sleep

from tests.simulation.referee import FENCE
from tests.support.specs import FLEET
from tests.support.workloads import container, shape

CLASS = f"tpu-pools-{FLEET}"
KUEUE, AUTOSCALING = "kueue.x-k8s.io/v1beta2", "autoscaling.x-k8s.io/v1"
ON = {"provisioningRequests": True}
TOLERATIONS = [
    {"key": key, "operator": "Exists", "effect": "NoSchedule"}
    for key in ("google.com/tpu", FENCE, "tpu-pools/lease-only")
]
"""Those of a generation's flavor."""


def pod_spec(topology="2x4", chips=4, **spec):
    usual = {"nodeSelector": shape(topology), "tolerations": TOLERATIONS, "restartPolicy": "Never"}
    return usual | {"containers": [container(chips and str(chips))]} | spec


def workload(job, priority=0, namespace="default"):
    owner = {"apiVersion": "jobset.x-k8s.io/v1alpha2", "kind": "JobSet", "name": job, "uid": job}
    metadata = {"name": f"jobset-{job}", "namespace": namespace, "ownerReferences": [owner]}
    head = {"apiVersion": KUEUE, "kind": "Workload"}
    return head | {"metadata": metadata, "spec": {"priority": priority}}


def request(name, pod_sets, owner=None, namespace="default", of_class=CLASS):
    """The request, after its templates. Each pod set is a count and a pod's spec."""
    names = [f"ppt-{name}-{index}" for index in range(len(pod_sets))]
    for template, (_, spec) in zip(names, pod_sets, strict=True):
        metadata = {"name": template, "namespace": namespace}
        head = {"apiVersion": "v1", "kind": "PodTemplate", "metadata": metadata}
        yield head | {"template": {"spec": spec}}
    metadata = {"name": name, "namespace": namespace}
    if owner:
        about = {key: owner["metadata"][key] for key in ("name", "uid")}
        metadata["ownerReferences"] = [{"apiVersion": KUEUE, "kind": "Workload", **about}]
    listed = zip(names, pod_sets, strict=True)
    spec = {
        "provisioningClassName": of_class,
        "podSets": [{"count": it[0], "podTemplateRef": {"name": name}} for name, it in listed],
    }
    head = {"apiVersion": AUTOSCALING, "kind": "ProvisioningRequest"}
    yield head | {"metadata": metadata, "spec": spec}


def condition(found, kind):
    """Its status and message, or None."""
    conditions = found.get("status", {}).get("conditions", ())
    return next(((it["status"], it["message"]) for it in conditions if it["type"] == kind), None)


class Job:
    """A job that Kueue has reserved quota for, on a `Stage`. Its slices have two hosts."""

    def __init__(self, stage, name, slices=1, *, pod_sets=None, priority=0, **keys):
        self._stage, self._kube, self.name = stage, stage.kube, name
        self._pod_sets = [(2 * slices, pod_spec())] if pod_sets is None else pod_sets
        self.namespace, self.fence, self._attempts = keys.get("namespace", "default"), None, 0
        self.workload, self.holder = None, f"provisioningrequest {self.namespace}/{name}-1"
        if keys.pop("has_workload", True):
            self.workload = self._kube.put("workloads", workload(name, priority, self.namespace))
            self.holder = f"workload {self.namespace}/jobset-{name}"
        self._keys = keys
        self.ask_again()

    def ask_again(self):
        self._attempts += 1
        self.request = f"{self.name}-{self._attempts}"
        for each in request(self.request, self._pod_sets, self.workload, **self._keys):
            self._kube.put(f"{each['kind'].lower()}s", each)

    def condition(self, kind="Provisioned"):
        return condition(self._kube.objects["provisioningrequests"].get(self.request, {}), kind)

    @property
    def is_provisioned(self):
        return (self.condition() or ("",))[0] == "True"

    @property
    def pools(self):
        return sorted(pool for pool, it in self._stage.holders().items() if it == self.holder)

    @property
    def pods(self):
        return [name for name in self._kube.objects["pods"] if name.startswith(f"{self.name}.")]

    async def admitted(self, within=45):
        """As soon as it is provisioned, its pods land wherever its selector leads them."""
        async with asyncio.timeout(within):
            while not self.is_provisioned:  # noqa: ASYNC110 (it polls)
                await sleep(0.1)
        status = self._kube.objects["provisioningrequests"][self.request]["status"]
        self.fence = status["provisioningClassDetails"]["Holder"]
        self.start_pods()
        return self

    def open_nodes(self):
        """Those on which the scheduler could put its pods."""
        return [
            name
            for name, node in self._kube.objects["nodes"].items()
            if node["metadata"]["labels"].get(FENCE) == self.fence
            if all(
                it["key"] == FENCE or it["effect"] != "NoSchedule"
                for it in self._stage.world.marks_on(name)
            )
        ]

    def start_pods(self):
        for node in self.open_nodes():
            spec = pod_spec(nodeName=node, nodeSelector=shape("2x4") | {FENCE: self.fence})
            pod = self._stage.submit(f"{self.name}.{node}", namespace=self.namespace, **spec)
            self._kube.put("pods", pod | {"status": {"phase": "Running"}})

    def stop_pods(self):
        for name in self.pods:
            self._kube.drop("pods", name)

    def mark(self, kind, status="True", message=""):
        said = {"status": status, "message": message}
        conditions = [{"type": kind, "lastTransitionTime": self._stage.world.timestamp(), **said}]
        self._kube.put("workloads", self.workload | {"status": {"conditions": conditions}})

    def delete_request(self):
        """The garbage collector takes its templates."""
        self._kube.drop("provisioningrequests", self.request)
        for index in range(len(self._pod_sets)):
            self._kube.drop("podtemplates", f"ppt-{self.request}-{index}")

    def end(self, how="Finished"):
        """Kueue deletes the request before the pods have gone."""
        if how == "gone":
            self._kube.drop("workloads", self.workload["metadata"]["name"])
        else:
            self.mark(how)
        self.delete_request()
