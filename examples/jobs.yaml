# For set_per_job.py and priority_queue.py. A real command would submit a JobSet and wait for it.
- name: ablation
  slices: 1
  priority: 0
  command: [printenv, TPU_POOLS]
- name: pretrain
  slices: 2
  priority: 10
  command: [printenv, TPU_POOLS]
- name: eval
  slices: 2
  priority: 5
  command: [printenv, TPU_POOLS]
