"""Checking that a function passed to `resume` is the one that the run started with.

It hashes bytecode, not source: a function typed at a prompt has no source, and a lambda's source
is its whole line, which differs between the call of `evaluate` and that of `resume`.
"""

import dis
import functools
import hashlib
import inspect
from collections.abc import Callable
from contextlib import suppress
from types import CodeType
from typing import Any

from rollbook.redaction import redact_settings

_SIMPLE = (str, int, float, type(None))


def fingerprint(function: Callable[..., Any]) -> str:
    """A hash of its code, and of the numbers and strings bound to it, except secrets.

    What the code itself assigns to, such as a count of calls, is state and is left out.
    """
    return hashlib.sha256(ascii(_describe(function, depth=4)).encode()).hexdigest()[:16]


def _describe(function: Any, depth: int) -> list[Any]:
    if isinstance(function, functools.partial):
        given = {str(index): value for index, value in enumerate(function.args)}
        return [_describe(function.func, depth), _bound_values(given | function.keywords, depth)]
    owner = None
    if inspect.ismethod(function):
        owner, function = function.__self__, function.__func__
    elif not inspect.isfunction(function):
        owner, function = function, type(function).__call__
    if not inspect.isfunction(function):  # written in C
        return [type(owner).__qualname__]
    code = function.__code__
    names = reversed(code.co_varnames[: code.co_argcount])
    values = dict(zip(names, reversed(function.__defaults__ or ()), strict=False))
    values |= function.__kwdefaults__ or {}
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # not assigned yet
            values[name] = cell.cell_contents
    values |= getattr(owner, "__dict__", {})
    state = {op.argval for op in dis.get_instructions(code) if op.opname.startswith("STORE_")}
    fixed = {name: value for name, value in values.items() if name not in state}
    return [type(owner).__qualname__, _constant(code), _bound_values(fixed, depth)]


def _bound_values(values: dict[str, Any], depth: int) -> list[Any]:
    simple = redact_settings({k: v for k, v in values.items() if isinstance(v, _SIMPLE)})
    wrapped = {
        name: _describe(value, depth - 1)
        for name, value in values.items()
        if depth and (inspect.isroutine(value) or isinstance(value, functools.partial))
    }
    return sorted((simple | wrapped).items())


def _constant(value: Any) -> Any:
    """Without what differs from one process to the next: line numbers, and the order of sets."""
    if isinstance(value, CodeType):
        return [value.co_code, value.co_names, [_constant(item) for item in value.co_consts]]
    return sorted(map(ascii, value)) if isinstance(value, frozenset) else value
