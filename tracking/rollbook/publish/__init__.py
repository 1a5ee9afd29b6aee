"""Publishing stored runs to MLflow.

`sync.py` is the entry point. It builds a `Publication` (`publication.py`) and sends it through a
`Publisher` to a subprocess, where `client.py` applies it. Only `client.py`, `database.py` and
`internals.py` import MLflow, so the caller's process never loads it.
"""
