# The values that `tunekit search --backward` tries for each knob of the triton_backward family. Copy, edit, and pass
# with --space.
version: 1
family: triton_backward
knobs:
  block_m: [16, 32, 64, 128]
  block_n: [16, 32, 64, 128]
  warps: [4, 8]
  dq: [separate, atomic]
  dq_block_m: [16, 32, 64, 128]
  dq_block_n: [16, 32, 64, 128]
  dq_warps: [4, 8]
  stages: [1, 2, 3]
  separate_loops: [true, false]
  slice_columns: [false, true]
  fold_heads: [0, 1, 2]
  split_queries: [0, 1, 2]
  order: [by_head, longest_first]
