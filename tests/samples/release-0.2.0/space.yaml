# The values that a search tries for each knob of cuda_sm90; docs/knobs.md explains them.
# Copy this file, edit it, and pass it with --space. `search --dry-run` shows what the rules leave of it.
version: 1
family: cuda_sm90
knobs:
  block_m: [64, 128, 192, 256]
  block_n: [48, 64]
  blocks_per_sm: [1, 2, 3]
  stages: [1, 2, 3, 4]
  share_kv: [false, true]
  q_stages: [1, 2]
  overlap: [none, maximum, softmax]
  ping_pong: [false, true]
  q_in_registers: [false, true]
  sum_in_matmul: [false, true]
  tma_store: [false, true]
  l2_hints: [false, true]
  tile_order: [heads, longest, paired]
  early_launch: [false, true]
  rescale: [always, lazy, optimistic]
  pack_heads: [false, true]
  split_keys: [0, 1, 2, 3]
  v_splits: [1, 2, 4, 8]
  bias_stages: [0, 1, 2, 3]
  plan_bias: [shared, always, never]
  page_loads: [auto, tma, cp_async]
