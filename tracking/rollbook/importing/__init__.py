"""Importing files as runs. `importer` calls `finding`, `staging`, `recognition` and `writing`."""
