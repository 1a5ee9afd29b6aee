"""Matplotlib figures, drawn without pyplot so that no global state is touched."""
