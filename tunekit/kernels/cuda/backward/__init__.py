"""The parts of the backward pass that suit any architecture."""
