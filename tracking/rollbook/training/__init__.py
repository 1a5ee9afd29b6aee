"""Tracking any trainer, an adapter for each that people use, and `rollbook train`."""
