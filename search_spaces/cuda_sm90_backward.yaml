# The values that `tunekit search --backward` tries for each knob of cuda_sm90_backward; docs/knobs.md explains them.
# Copy this file, edit it, and pass it with --space. `search --dry-run` shows what the rules leave of it.
version: 1
family: cuda_sm90_backward
knobs:
  block_m: [64, 128]
  block_n: [64, 128, 192]
  blocks_per_sm: [1, 2, 3]
  schedule: [batched, overlapped, frugal, two_passes]
  pipelined: [false, true]
  ping_pong: [false, true]
  stages: [1, 2, 3, 4]
  kv_stages: [1, 2]
  ds_stages: [1, 2]
  dq_lag: [false, true]
  dq_columns: [64, 128]
  dq_sum: [ordered, unordered]
  dq_staged: [false, true]
  dq_group: [false, true]
  kv_in_registers: [false, true]
  eager: [false, true]
  fold_heads: [0, 1, 2, 4]
  split_queries: [0]
  stagger: [0, 2, 8]
