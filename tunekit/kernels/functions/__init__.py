"""Users' score and mask functions as programs, and as kernel source."""
