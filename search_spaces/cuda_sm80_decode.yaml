# The values that a search tries for each knob of cuda_sm80_decode; docs/knobs.md explains them.
# Copy this file, edit it, and pass it with --space. `search --dry-run` shows what the rules leave of it.
version: 1
family: cuda_sm80_decode
knobs:
  warps: [2, 4, 8, 12, 16]
  block_n: [16, 32]
  stages: [1, 2, 3, 4]
  l2_hints: [false, true]
