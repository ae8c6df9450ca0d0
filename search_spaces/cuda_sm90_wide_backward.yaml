# The values that `tunekit search --backward` tries for each knob of cuda_sm90_wide_backward; docs/knobs.md explains them.
# Copy this file, edit it, and pass it with --space. `search --dry-run` shows what the rules leave of it.
version: 1
family: cuda_sm90_wide_backward
knobs:
  span: [16, 32]
  buffer_mb: [16, 32, 64]
  buffers: [3, 4]
