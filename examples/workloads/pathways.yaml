# Two slices. The Pathways controller makes a JobSet of this, and writes the workers' selectors.
apiVersion: pathways-job.pathways.domain/v1
kind: PathwaysJob
metadata:
  name: distil
spec:
  pathwaysDir: gs://BUCKET/pathways
  workers:
    - {type: ct6e-standard-4t, topology: 4x4, numSlices: 2}
  controller:
    deploymentMode: default
    template:
      spec:
        containers:
          - {name: main, image: my-image}
