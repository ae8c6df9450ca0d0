# The values that a search tries for each knob of cuda_sm90_wide; docs/knobs.md explains them.
# Copy this file, edit it, and pass it with --space. `search --dry-run` shows what the rules leave of it.
version: 1
family: cuda_sm90_wide
knobs:
  block_m: [64, 128]
  held_panels: [1, 2, 3, 4]
  l2_hints: [false, true]
  rescale: [lazy, optimistic]
  pack_heads: [false, true]
  split_keys: [0, 1, 2]
  page_loads: [auto, tma, cp_async]
