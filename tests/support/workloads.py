"""Pods as each controller makes them. Tests play the part of those that the sandbox lacks."""

from tests.support.waiting import eventually

PODS = "/api/v1/namespaces/default/pods"
POOL = "cloud.google.com/gke-nodepool"
_JOB_SET, _LEADERS = "jobset.sigs.k8s.io/", "leaderworkerset.sigs.k8s.io/"


def shape(topology, accelerator="tpu-v6e-slice"):
    return {
        "cloud.google.com/gke-tpu-accelerator": accelerator,
        "cloud.google.com/gke-tpu-topology": topology,
    }


def container(chips=4, **limits):
    limits |= {"google.com/tpu": chips} if chips else {}
    return {"name": "main", "image": "job", "resources": {"limits": limits}}


def pod(name, selector, labels=None, owner=None, **spec):
    metadata = {"name": name, "labels": labels}
    if owner:
        kind, called = owner
        reference = {"apiVersion": "batch/v1", "kind": kind, "name": called, "uid": called}
        metadata["ownerReferences"] = [reference]
    return {
        "metadata": metadata,
        "spec": {"nodeSelector": selector, "containers": [container()]} | spec,
    }


def of_job_set(job_set, job, index, host, selector, **spec):
    child = f"{job_set}-{job}-{index}"
    labels = {
        _JOB_SET + "jobset-name": job_set,
        _JOB_SET + "replicatedjob-name": job,
        _JOB_SET + "job-index": str(index),
        _JOB_SET + "job-key": child,
        "batch.kubernetes.io/job-name": child,
    }
    return pod(f"{child}-{host}", selector, labels, ("Job", child), **spec)


def of_leader_worker_set(name, group, worker, selector):
    """With `exclusive-topology` on the node pool."""
    key = _LEADERS + "group-key"
    labels = {
        _LEADERS + "name": name,
        _LEADERS + "group-index": str(group),
        _LEADERS + "worker-index": str(worker),
        key: f"{name}-{group}",
    }
    spec = {} if worker else {"affinity": exclusive(key, labels[key])}
    return pod(f"{name}-{group}-{worker}", selector, labels, ("StatefulSet", name), **spec)


def exclusive(key, value):
    def term(*expressions):
        selector = {"matchExpressions": [{"key": key} | each for each in expressions]}
        return {
            "requiredDuringSchedulingIgnoredDuringExecution": [
                {"labelSelector": selector, "topologyKey": POOL}
            ]
        }

    return {
        "podAffinity": term({"operator": "In", "values": [value]}),
        "podAntiAffinity": term({"operator": "Exists"}, {"operator": "NotIn", "values": [value]}),
    }


def submit(sandbox, *pods):
    for each in pods:
        sandbox.kube.create(PODS, each)


def pools_once_placed(sandbox):
    """Each pod's pool, as soon as the scheduler has placed them all."""

    def placed():
        pods = sandbox.kube.list(PODS)
        return all("nodeName" in each["spec"] for each in pods) and pods

    pods = eventually(placed)
    pools = {it["metadata"]["name"]: it["metadata"]["labels"][POOL] for it in sandbox.kube.nodes()}
    return {it["metadata"]["name"]: pools[it["spec"]["nodeName"]] for it in pods}
