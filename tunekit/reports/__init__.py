"""Data frames, tables and reports derived from trial logs."""
