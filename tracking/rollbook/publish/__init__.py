"""Publishing stored runs to MLflow.

`sync.py` is the entry point. It builds a `Publication` (`runs.py`) and sends it through a
`Publisher` to a child process, where `client.py` applies it. Only `client.py`, `database.py` and
`internals.py` import MLflow, and only that process imports them.
"""
