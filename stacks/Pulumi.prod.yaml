# yaml-language-server: $schema=./stack.schema.json
# Production: two sets share a reservation by priority, and sweeps run on spot.
config:
  tpu-pools:fleet: prod
  tpu-pools:cluster: {project: acme-ml, location: us-east5, name: training}
  tpu-pools:reservations:
    big: {name: v5p-2027, project: acme-capacity, zone: us-east5-a, chips: 1024}
  tpu-pools:timeout: 1h
  tpu-pools:foundation:
    namespace: true
    roles:
      provisioners: [user:deploy@acme-ml.iam.gserviceaccount.com]
      jobs: [serviceAccount:training/scheduler]
      viewers: [group:ml-engineers@example.com]
    kueue: {clusterQueue: tpu}
  tpu-pools:sets:
    pretrain:
      accelerator: v5p-128
      capacity: {reservation: big}
      scaling: {policy: elastic, min: 8, max: 14}
      priority: 10
      leaseOnly: true
      ttlAfterFinished: 30m # Long enough for a restart from a checkpoint.
      deletionPolicy: prevent
      serviceAccount: &nodes tpu-nodes@acme-ml.iam.gserviceaccount.com
      resourceLabels: {env: prod, team: pretraining}
    finetune:
      accelerator: v5p-32
      capacity: {reservation: big}
      scaling: {policy: demand, min: 2, max: 16, spare: 1}
      priority: 5
      serviceAccount: *nodes
      resourceLabels: {env: prod, team: post-training}
    sweeps:
      accelerator: v6e-16
      zone: us-east5-b
      capacity: [spot, {type: on-demand, max: 2}]
      scaling: {policy: demand, min: 0, max: 32, spare: 1}
      ttlAfterFinished: 15m
      serviceAccount: *nodes
      resourceLabels: {env: prod, team: research}
