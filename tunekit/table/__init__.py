"""The table of winners: its entries, its format and its lookup. Only `frame` needs more than the standard library."""

from tunekit.table.entry import SHIPPED_NAME, TORCH, Choice, Entry
from tunekit.table.files import TABLE_FILE, load_table, serving_table
from tunekit.table.format import dumps
from tunekit.table.lookup import Table

__all__ = ["SHIPPED_NAME", "TABLE_FILE", "TORCH", "Choice", "Entry", "Table", "dumps", "load_table", "serving_table"]
