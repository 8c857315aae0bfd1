# yaml-language-server: $schema=./stack.schema.json
# The local cloud that `tpu-pools sandbox` starts. Nothing here reaches Google or costs money.
encryptionsalt: v1:WdU87csmlEE=:v1:sAUry9L3y9GvGLs7:HIaCSt3eT1B83vN885qAL5eB8VduEg==
config:
  tpu-pools:fleet: local
  tpu-pools:cluster:
    project: acme-ml
    location: us-east5
    name: training
    gkeApiEndpoint: http://127.0.0.1:8787
    computeApiEndpoint: http://127.0.0.1:8787
  tpu-pools:limits: {poll: 200ms, settle: 1s}
  tpu-pools:sets:
    train:
      accelerator: v5p-32
      zone: us-east5-a
      capacity: on-demand
      scaling: {policy: fixed, size: 2}
    sweeps:
      accelerator: v6e-16
      zone: us-east5-b
      capacity: [spot, {type: on-demand, max: 2}]
      scaling: {policy: demand, min: 0, max: 8}
      ttlAfterFinished: 30s
      preemption: {grace: 2s}
