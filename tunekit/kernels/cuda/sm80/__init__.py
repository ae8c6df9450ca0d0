"""The families for Ampere and later."""
