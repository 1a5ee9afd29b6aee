"""Environments written for other frameworks, as ours."""
