"""Importing files as runs, in the order `finding`, `staging`, `matching` and `storing`."""
