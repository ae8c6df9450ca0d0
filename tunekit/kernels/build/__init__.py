"""From a variant to its binary: rendering, the compilers and the disk cache."""
