# One slice each. Nothing keeps these pods together, so use them only if the set has one slice at a
# time, or its slices have one host each.
apiVersion: batch/v1
kind: Job
metadata:
  name: evaluate
spec:
  completionMode: Indexed
  parallelism: 4
  completions: 4
  template:
    metadata:
      annotations: {tpu-pools/ttl-after-finished: 10m}    # optional
    spec:
      restartPolicy: Never
      nodeSelector:
        cloud.google.com/gke-tpu-accelerator: tpu-v6e-slice
        cloud.google.com/gke-tpu-topology: 4x4
      containers:
        - {name: main, image: my-image, resources: {limits: {google.com/tpu: 4}}}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: embed
spec:
  replicas: 4
  selector:
    matchLabels: {app: embed}
  template:
    metadata:
      labels: {app: embed}
    spec:
      nodeSelector:
        cloud.google.com/gke-tpu-accelerator: tpu-v6e-slice
        cloud.google.com/gke-tpu-topology: 4x4
      containers:
        - {name: main, image: my-image, resources: {limits: {google.com/tpu: 4}}}
