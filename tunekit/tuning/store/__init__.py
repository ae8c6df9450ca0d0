"""Trial logs, and the table that is derived from them."""
