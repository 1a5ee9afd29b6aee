"""Importing files as runs, in three stages: `finding`, `matching` and `storing`."""
