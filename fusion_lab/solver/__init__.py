"""Solving a design with VMEC++: once, in a worker process, behind a shared cache."""
