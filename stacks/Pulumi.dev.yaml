# yaml-language-server: $schema=./stack.schema.json
# Development: small slices on spot, and nothing running while nobody asks.
config:
  tpu-pools:fleet: dev
  tpu-pools:cluster: {project: acme-ml-dev, location: us-east5, name: training}
  tpu-pools:timeout: 30m
  tpu-pools:sets:
    notebooks:
      accelerator: v6e-4
      zone: us-east5-b
      capacity: spot
      scaling: {policy: demand, min: 0, max: 8}
      ttlAfterFinished: 30m
      resourceLabels: &billing {env: dev, team: research}
    experiments:
      accelerator: v6e-16
      capacity:
        - {type: spot, zone: us-east5-b}
        - {type: spot, zone: us-east5-a}
      scaling: {policy: demand, min: 0, max: 4}
      ttlAfterFinished: 10m
      resourceLabels: *billing
