# yaml-language-server: $schema=./stack.schema.json
# Staging: production's generations and kinds of capacity, at a fraction of the size.
config:
  tpu-pools:fleet: staging
  tpu-pools:cluster: {project: acme-ml-staging, location: us-east5, name: training}
  tpu-pools:reservations:
    shared: {name: v5p-2027, project: acme-capacity, zone: us-east5-a, chips: 64}
  tpu-pools:foundation:
    namespace: true
    roles:
      provisioners: [user:deploy@acme-ml-staging.iam.gserviceaccount.com]
      jobs: [serviceAccount:training/scheduler]
      viewers: [group:ml-engineers@example.com]
  tpu-pools:sets:
    pretrain:
      accelerator: v5p-32
      capacity: {reservation: shared}
      scaling: {policy: elastic, min: 1, max: 4}
      priority: 10
      serviceAccount: &nodes tpu-nodes@acme-ml-staging.iam.gserviceaccount.com
      resourceLabels: {env: staging, team: pretraining}
    sweeps:
      accelerator: v6e-16
      zone: us-east5-b
      capacity: [spot, {type: on-demand, max: 1}]
      scaling: {policy: demand, min: 0, max: 4}
      ttlAfterFinished: 10m
      serviceAccount: *nodes
      resourceLabels: {env: staging, team: research}
