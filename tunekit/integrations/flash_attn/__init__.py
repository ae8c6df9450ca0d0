"""flash-attn's interface, which `tunekit.flash_attn` makes public."""
