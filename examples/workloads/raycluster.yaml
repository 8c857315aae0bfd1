# One slice for each replica. A multi-host group needs GKE's Ray TPU webhook, or a KubeRay that
# labels each replica's pods.
apiVersion: ray.io/v1
kind: RayCluster
metadata:
  name: tune
spec:
  headGroupSpec:
    rayStartParams: {}
    template:
      spec:
        containers:
          - {name: ray-head, image: my-image}
  workerGroupSpecs:
    - groupName: tpu
      replicas: 1
      minReplicas: 0
      maxReplicas: 8
      numOfHosts: 4
      rayStartParams: {}
      template:
        spec:
          nodeSelector:
            cloud.google.com/gke-tpu-accelerator: tpu-v6e-slice
            cloud.google.com/gke-tpu-topology: 4x4
          containers:
            - {name: ray-worker, image: my-image, resources: {limits: {google.com/tpu: 4}}}
