"""The speed table of docs/performance.md: one module a row."""
