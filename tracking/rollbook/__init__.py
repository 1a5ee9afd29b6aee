"""Rollbook: an experiment tracker for language models that act in RL environments.

The public names are listed in `__init__.pyi`. Each is imported when it is first used, so that an
environment does not wait for the store to load.
"""

from importlib.util import find_spec

import lazy_loader

__getattr__, _, _names = lazy_loader.attach_stub(__name__, __file__)
# These two load PyTorch, or fail without it.
__all__ = [name for name in _names if name not in ("grpo_inputs", "track")]


def __dir__() -> list[str]:
    """Only what can be loaded, since `help` and `inspect` fetch every name."""
    return list(_names if find_spec("trl") else __all__)
