# The values that a search tries for each knob of cuda_sm80; docs/knobs.md explains them.
# Copy this file, edit it, and pass it with --space. `search --dry-run` shows what the rules leave of it.
version: 1
family: cuda_sm80
knobs:
  block_m: [16, 32, 64, 128, 256]
  block_n: [16, 32, 64, 128]
  warps: [1, 2, 4, 8]
  stages: [1, 2, 3, 4]
  share_kv: [false, true]
  prefetch: [false, true]
  async_copy: [false, true]
  q_in_registers: [false, true]
  k_fragments: [two, all]
  stop_at_diagonal: [false, true]
  mask_edges_only: [false, true]
  longest_first: [false, true]
  rescale: [always, lazy, optimistic]
  pack_heads: [false, true]
  split_keys: [0, 1, 2]
  v_splits: [1, 2, 4]
  bias_stages: [0, 1]
  plan_bias: [shared, always, never]
