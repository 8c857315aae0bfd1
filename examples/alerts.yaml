# Prometheus alert rules for one fleet. They expect its autoscalers to be scraped as job="tpu-pools".
groups:
  - name: tpu-pools
    rules:
      - alert: TpuPoolsAutoscalerDown
        expr: absent(sum(increase(tpu_pools_rounds_total{job="tpu-pools", result!="error"}[5m])) > 0)
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: No autoscaler has finished a round, so no set follows demand. See its log.
      - alert: TpuPoolsRepairGuardTripped
        expr: max(tpu_pools_outage{job="tpu-pools"}) > 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: Many pools are unready together, and none is replaced. Check the network.
      - alert: TpuPoolsMinimumUnmet
        expr: >-
          max by (set) (tpu_pools_ready_pools{job="tpu-pools"})
          < max by (set) (tpu_pools_min_pools{job="tpu-pools"})
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: Set {{ $labels.set }} is below its minimum. Run tpu-pools why {{ $labels.set }}.
      - alert: TpuPoolsLongWait
        expr: max by (set) (tpu_pools_oldest_wait_seconds{job="tpu-pools"}) > 1800
        labels: {severity: warning}
        annotations:
          summary: A job or a pod has waited over 30 minutes for set {{ $labels.set }}.
      - alert: TpuPoolsSpotKeepsDying
        expr: >-
          sum by (set) (increase(tpu_pools_failures_total{job="tpu-pools", cause="spot-preempted"}[1h]))
          >= 3
        labels: {severity: warning}
        annotations:
          summary: Set {{ $labels.set }} keeps losing spot pools. Try another zone or capacity.
      - alert: TpuPoolsIdleCost
        # Set the threshold to suit your fleet.
        expr: max(tpu_pools_idle_dollars_per_hour{job="tpu-pools"}) > 100
        for: 1h
        labels: {severity: warning}
        annotations:
          summary: Idle chips have cost over 100 USD an hour for an hour. Run tpu-pools status.
