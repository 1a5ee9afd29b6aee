"""Hashes that tell whether code or weights are the same as when a score was made.

They cover bytecode as well as files: a function typed at a prompt has no file, a script's file
differs between the call of `evaluate` and that of `resume`, and a module that is already loaded
may be older than its file.
"""

import dis
import functools
import hashlib
import importlib.util
import inspect
import json
import re
import sys
import sysconfig
import zlib
from bisect import bisect_left
from collections import ChainMap, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from decimal import Decimal
from fractions import Fraction
from importlib.machinery import PathFinder
from importlib.metadata import distribution
from itertools import chain, count, islice
from pathlib import Path
from types import CodeType, FunctionType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np

from rollbook.records.run import RewardVersion
from rollbook.redaction import redact_settings

_SIMPLE = (str, int, float, type(None))
_SCALARS = (*_SIMPLE, bytes, np.generic, Decimal, Fraction, range)
_IMMUTABLE = (*_SIMPLE, tuple, frozenset, re.Pattern)
_COLLECTIONS = (dict, list, tuple, set, frozenset)
_LONGEST_PATH, _DEEPEST = 3, 30
_MOST_ITEMS = 1000
"""A longer list or dictionary is data, which would take seconds to go through."""
_SCRIPT = "__main__"
# Parsing would take seconds in a large checkout. A match in a comment costs nothing.
_IMPORT = re.compile(
    r"""(?:from +([\w.]+) +)?import +(\([^)]*|[\w., \\]+(?:(?<=\\)\n[\w., \\]+)*|\*)"""
    r"""|(?:import_module|__import__)\(\s*["']([\w.]+)"""
)
_LOCATION = re.compile(r"(?:/|\w+://).+")
_MUTATIONS = {
    *("STORE_SUBSCR", "DELETE_SUBSCR", "append", "extend", "insert", "add", "update"),
    *("setdefault", "pop", "popitem", "remove", "discard", "clear"),
}
_METHOD_HOLDERS = {
    staticmethod: "__func__",
    classmethod: "__func__",
    property: "fget",
    functools.cached_property: "func",
}
_WITHOUT_EFFECT = ("NOP", "EXTENDED_ARG")
_MODEL_FILE = re.compile(
    r".*\.safetensors|.*model.*\.bin|(|adapter_|generation_)config\.json"
    r"|(tokenizer|chat_template|vocab|merges|special_tokens_map|added_tokens).*"
)

_found_state: dict[str, set[str]] = {}
"""By the hash of a reward's code: the values that this process saw change during a run."""


def code_hash(target: Any, *, with_constants: bool = False) -> str | None:
    """Of a function or a class, what it calls, and every file of the user's that these import.

    It is None for Rollbook's own code. A module's constants count through its file, and only
    `with_constants` by their values, which may differ in each process. Compare by `is_same`.
    """
    code = _UserCode(target, with_constants)
    if not code.modules:
        return None
    own = "class" if inspect.isclass(target) else fingerprint(target)
    files = _with_imports(filter(None, map(_file_of, code.modules - {_SCRIPT})), code.package)
    bytecode = sorted(ascii(_constant(one)) for one in code.functions)
    parts = [own, _hash(bytecode), _hash([code.values(), sorted(map(_crc, files))])]
    return " ".join([*parts, "script"] if code.package == _SCRIPT else parts)


def reward_version(reward: Any) -> RewardVersion:
    """Hashes of its code with the code that it calls, and of each value that they read.

    Unlike `code_hash`, they ignore docstrings, layout and the rest of their files, where a policy
    may be edited between two runs. They also ignore paths and addresses, which can differ in each
    process. A built-in reward, or a reward model of Transformers, has only its name.
    """
    python = sys.implementation.cache_tag
    if (model := getattr(reward, "name_or_path", None)) is not None:
        return RewardVersion(python, Path(str(model)).name, {})
    if not (code := _UserCode(reward, with_constants=True)).modules:
        return RewardVersion(python, str(getattr(reward, "__name__", "")), {})
    operations = _hash(sorted(ascii(_operations(one)) for one in code.functions))
    version = RewardVersion(python, operations, code.values(ignored=_LOCATION))
    return version.without(_found_state.get(operations, ()))


def note_state(reward: Any, before: RewardVersion) -> None:
    """Leave out of its later versions the values that have changed since `before`, while it ran.

    Its bytecode does not show every such value: a helper may fill its cache, or a tool its log.
    """
    changed = before.changed_values(reward_version(reward))
    _found_state.setdefault(before.code, set()).update(changed)


def is_same(stored: str | None, now: str | None) -> bool:
    """Whether two hashes agree as far as both are known. An older run has only the first part,
    and a script's function that is now imported has only its code in common."""
    before, after = (stored or "").split(), (now or "").split()
    count = 3 if len(before) == len(after) else 2
    return all(one == other for one, other in zip(before[:count], after, strict=False))


def files_hash(paths: Iterable[Path]) -> str | None:
    """Of programs, with what those in Python import, and of weights."""
    hashes = [
        sorted(map(_crc, _with_imports([path]))) if path.is_file() else weights_hash(str(path))
        for path in paths
    ]
    return _hash(hashes) if hashes else None


def weights_hash(name: str) -> str | None:
    """Of a checkpoint's folder or a Hub model's commit, and of an adapter's base model."""
    folder: Path | None = Path(name).expanduser()
    own: object
    if folder and folder.is_dir():
        own = [_crc(one) for one in sorted(folder.iterdir()) if _MODEL_FILE.fullmatch(one.name)]
    elif folder := _hub_snapshot(name):
        own = folder.name
    else:
        return None
    base = None
    with suppress(OSError, ValueError, KeyError):
        base = json.loads((folder / "adapter_config.json").read_bytes())["base_model_name_or_path"]
    is_other = base and Path(base).resolve() != folder.resolve()
    return _hash([own, weights_hash(str(base)) if is_other else None])


def fingerprint(function: Callable[..., Any]) -> str:
    """A hash of its code, and of the numbers and strings bound to it, except secrets.

    What the code itself assigns to, such as a count of calls, is state and is left out.
    """
    return _hash(_describe(function, depth=4))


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
    code, values = function.__code__, _carried(function) | getattr(owner, "__dict__", {})
    state = {op.argval for op in dis.get_instructions(code) if op.opname.startswith("STORE_")}
    fixed = {name: value for name, value in values.items() if name not in state}
    return [type(owner).__qualname__, _constant(code), _bound_values(fixed, depth)]


def _carried(function: FunctionType) -> dict[str, Any]:
    """Its default arguments and the variables of its closure."""
    code = function.__code__
    names = reversed(code.co_varnames[: code.co_argcount])
    values = dict(zip(names, reversed(function.__defaults__ or ()), strict=False))
    values |= function.__kwdefaults__ or {}
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # not assigned yet
            values[name] = cell.cell_contents
    return values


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


def _operations(code: CodeType) -> list[Any]:
    """What the code does. Unlike its bytes, that does not depend on docstrings or line breaks."""
    steps = [step for step in dis.get_instructions(code) if step.opname not in _WITHOUT_EFFECT]
    offsets = [step.offset for step in steps]

    def argument(step: dis.Instruction) -> Any:
        if step.opcode in dis.hasjrel:
            return bisect_left(offsets, step.argval)
        if step.opcode in dis.hasconst:  # `argval` does not have the names of keyword arguments
            value = code.co_consts[step.arg or 0]
            return _operations(value) if isinstance(value, CodeType) else _constant(value)
        return step.argval if step.opcode in dis.hasname else step.arg

    return [(step.opname, argument(step)) for step in steps]


class _UserCode:
    """The user's functions, classes and values that can be reached from one, as loaded now."""

    def __init__(self, target: Any, with_constants: bool) -> None:
        inner = inspect.unwrap(getattr(target, "func", target))
        self.package = str(getattr(inner, "__module__", "")).partition(".")[0]
        self.modules: set[str] = set()
        self.functions: list[CodeType] = []
        self._with_constants = with_constants
        self._roots: list[tuple[str, Any]] = [("", target)] if with_constants else []
        """The globals and the classes' attributes whose values count."""
        self._state: set[str] = set()
        """The globals and attributes that the code changes, such as a cache or a count of calls."""
        self._named: list[tuple[str, Any]] = []
        """What is visited last, when it is known whether its name is that of state."""
        waiting, seen = [target], {}
        while waiting or self._named:
            if not waiting:
                name, item = self._named.pop()
                waiting = [item]
                if name in self._state:  # whose values differ from run to run, unlike its code
                    waiting = [*filter(callable, [item, *(one for _, one in self._parts(item))])]
            elif not issubclass(type(item := waiting.pop()), _SIMPLE) and id(item) not in seen:
                seen[id(item)] = item
                waiting += self._visit(item)

    def values(self, ignored: re.Pattern[str] | None = None) -> dict[str, str | None]:
        """A hash of each value that the code reads, by a name such as `config.scale`.

        Secrets and the `ignored` texts do not count.
        """
        known: dict[int, tuple[Any, str]] = {}

        def shown(name: str, value: Any, depth: int) -> Any:
            if issubclass(kind := type(value), str):
                is_ignored = ignored and ignored.fullmatch(value)
                return "" if is_ignored else redact_settings({name: value})
            if issubclass(kind, _SCALARS):
                return value
            if id(value) not in known and depth:
                known[id(value)] = value, ""  # for a value that contains itself
                parts = [(key, shown(key, one, depth - 1)) for key, one in self._parts(value)]
                known[id(value)] = value, _hash(parts)
            return known.get(id(value), (None, ""))[1]

        found = defaultdict(set)

        def add(path: tuple[str, ...], value: Any) -> None:
            if len(path) > _LONGEST_PATH or issubclass(type(value), (*_SCALARS, *_COLLECTIONS)):
                found[".".join(filter(None, path))].add(ascii(shown(path[-1], value, _DEEPEST)))
            else:
                for key, part in self._parts(value):
                    add((*path, key), part)

        for name, value in sorted(self._without_state(self._roots), key=lambda root: root[0]):
            add((name,), value)
        return {name: _hash(sorted(own)) for name, own in sorted(found.items())}

    def _parts(self, item: Any) -> Iterator[tuple[str, Any]]:
        """The values that an object holds, each with a name. Most libraries' objects hold none."""
        kind = type(item)  # and not `isinstance`, which would wake a lazy proxy
        if issubclass(kind, dict):
            pairs = list(islice(dict.items(item), _MOST_ITEMS))
            yield from ((str(key) if _is_scalar(key) else "", one) for key, one in pairs)
        elif issubclass(kind, list | tuple):
            yield from (("", one) for one in islice(item, _MOST_ITEMS))
        elif issubclass(kind, set | frozenset):
            yield "", _hash(sorted(map(ascii, filter(_is_scalar, list(item)))))
        elif kind is re.Pattern:
            yield "", ascii((item.pattern, item.flags))
        elif kind is np.ndarray and not item.dtype.hasobject:
            yield "", zlib.crc32(item.tobytes())
        elif kind.__name__ in ("DataFrame", "Series") and kind.__module__.startswith("pandas"):
            yield "", zlib.crc32(ascii(item.head(_MOST_ITEMS).to_csv()).encode())
        elif issubclass(kind, functools.partial):
            code = getattr(item.func, "__code__", None)
            names = chain(code.co_varnames[: code.co_argcount] if code else (), map(str, count()))
            yield "", item.func
            yield from _unchanged(dict(zip(names, item.args, strict=False)) | item.keywords, code)
        elif inspect.ismethod(item):
            yield from (("", item.__func__), ("", item.__self__))
        elif kind is FunctionType:
            yield from (("", item.__name__), ("", vars(item).get("__wrapped__")))
            if self._is_users(item.__globals__.get("__name__", "")):
                yield from _unchanged(_carried(item), item.__code__)
        elif callable(item) and not self._is_users(str(kind.__module__)):
            yield "", inspect.getattr_static(item, "__wrapped__", None)  # of `functools.cache`
        else:
            yield from self._without_state(self._attributes(item).items())

    def _attributes(self, item: Any) -> dict[str, Any]:
        if not (type(item) is SimpleNamespace or self._is_users(str(type(item).__module__))):
            return {}
        state: Any = object.__getstate__(item)  # with the slots, as a second dictionary
        return dict(ChainMap(*filter(None, state if type(state) is tuple else [state])))

    def _without_state(self, named: Iterable[tuple[str, Any]]) -> list[tuple[str, Any]]:
        return [one for one in named if one[0] not in self._state and not one[0].startswith("__")]

    def _visit(self, item: Any) -> Iterator[Any]:
        """Take in one object, and yield those that it leads to."""
        kind = type(item)
        if issubclass(kind, ModuleType):
            self._is_users(item.__name__)
        elif issubclass(kind, type):
            if self._is_users(str(item.__module__)):
                self._add_roots(vars(item), item.__module__)
                yield from item.__bases__
        elif kind in _METHOD_HOLDERS:
            yield getattr(item, _METHOD_HOLDERS[kind])
        elif self._is_users(str(kind.__module__)):
            yield kind
            self._named += [*self._attributes(item).items(), *self._parts(item)]
        else:
            yield from (one for _, one in self._parts(item))
            if kind is FunctionType:
                yield from filter(callable, _carried(item).values())
                if self._is_users(item.__globals__.get("__name__", "")):
                    self._visit_function(item)

    def _visit_function(self, function: FunctionType) -> None:
        self.functions.append(function.__code__)
        steps = list(_instructions(function.__code__))
        self._state |= {step.argval for step in steps if step.opname == "STORE_GLOBAL"}
        if function.__name__ not in ("__init__", "__post_init__"):
            self._state |= {step.argval for step in steps if step.opname == "STORE_ATTR"}
            self._state |= _mutated_names(steps, dis.hasname)
        names = {step.argval for step in steps if step.opcode in dis.hasname}
        for step in (step for step in steps if step.opname == "IMPORT_NAME" and step.argval):
            for name in (step.argval, *(f"{step.argval}.{name}" for name in names)):
                if _file_of(name):
                    self._is_users(name)
        namespaces, seen = [function.__globals__], set()
        while namespaces:
            if (module := (namespace := namespaces.pop()).get("__name__", "")) in seen:
                continue
            seen.add(module)
            used = {name: namespace[name] for name in sorted(names) if name in namespace}
            self._add_roots(used, module)
            modules = (one for one in used.values() if issubclass(type(one), ModuleType))
            namespaces += [vars(one) for one in modules if self._is_users(one.__name__)]

    def _add_roots(self, values: Mapping[str, Any], module: str) -> None:
        self._named += values.items()
        if self._with_constants:
            self._roots += values.items()
        elif module == _SCRIPT:
            self._roots += [one for one in values.items() if issubclass(type(one[1]), _IMMUTABLE)]

    def _is_users(self, module: str) -> bool:
        """If it is, the module is noted too."""
        file = getattr(sys.modules.get(module), "__file__", None)
        if module not in sys.modules:
            file = _file_of(module)
        if is_users := module == _SCRIPT or _is_users_file(module, file, self.package):
            self.modules.add(module)
        return is_users


def _instructions(code: CodeType) -> Iterator[dis.Instruction]:
    yield from dis.get_instructions(code)
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield from _instructions(inner)


def _is_scalar(value: Any) -> bool:
    return issubclass(type(value), _SCALARS) or (
        type(value) is tuple and all(map(_is_scalar, value))
    )


def _unchanged(values: dict[str, Any], code: CodeType | None) -> list[tuple[str, Any]]:
    """Those of a function's arguments and closure that it does not change."""
    steps = list(_instructions(code)) if code else []
    changed = _mutated_names(steps, [*dis.haslocal, *dis.hasfree])
    assigned = {step.argval for step in steps if step.opname == "STORE_DEREF"}
    changed |= assigned.intersection(code.co_freevars if code else ())
    return sorted(one for one in values.items() if one[0] not in changed)


def _mutated_names(steps: Sequence[dis.Instruction], opcodes: Sequence[int]) -> set[str]:
    """The names that begin an expression such as `LOG.append` or the target of `SEEN[key] = 1`.

    `opcodes` are those that load the wanted kind of name.
    """

    def start(step: dis.Instruction) -> object:
        return step.positions and (step.positions.lineno, step.positions.col_offset)

    named = [step for step in steps if step.opcode in dis.hasname]
    changes = [step for step in steps if step.opname in _MUTATIONS]
    changes += [step for step in named if step.argval in _MUTATIONS]
    starts = set(map(start, changes))
    return {step.argval for step in steps if step.opcode in opcodes and start(step) in starts}


def _is_users_file(module: str, file: object, package: str) -> bool:
    """Installed libraries are left out, except the `package` that the user named."""
    top = module.partition(".")[0]
    if not file or top in _own_packages() or top == _SCRIPT:
        return False
    if re.search(r"[/\\](site|dist)-packages[/\\]", str(file)):
        return top == package
    return not str(file).startswith(sysconfig.get_path("stdlib"))


@functools.cache
def _own_packages() -> set[str]:
    """Rollbook's, with its environments: they declare a version, and change with each upgrade."""
    return {entry.module.partition(".")[0] for entry in distribution("rollbook").entry_points}


def _with_imports(files: Iterable[Path], package: str = "") -> set[Path]:
    """The files and, without running any, all of the user's that they import."""
    waiting, found = list(files), set()
    find = functools.cache(_file_of)
    while waiting:
        if (file := waiting.pop().resolve()) in found:
            continue
        found.add(file)
        for name in _imported_names(file):
            dots = len(name) - len(name := name.lstrip("."))
            beside = file.parents[min(max(dots - 1, 0), len(file.parents) - 1)]
            # A script also finds the modules beside it.
            imported = (None if dots else find(name)) or find(name, beside)
            if imported and (dots or _is_users_file(name, imported, package)):
                waiting.append(imported)
        if file.suffix == ".py" and (init := file.with_name("__init__.py")).is_file():
            waiting.append(init)
    return found


def _imported_names(file: Path) -> Iterator[str]:
    """Each that may be a module, since `from a import b` does not say whether `b` is one."""
    source = ""
    with suppress(OSError):
        source = file.read_text(errors="replace") if file.suffix == ".py" else ""
    for parent, listed, dynamic in _IMPORT.findall(source):
        names = re.findall(r"[\w.]+", re.sub(r"#.*|\bas +\w+", "", listed))
        prefix = parent if parent.endswith(".") or not parent else f"{parent}."
        yield from filter(None, [parent, dynamic, *(prefix + name for name in names)])


def _file_of(module: str, folder: Path | None = None) -> Path | None:
    """Where it would be imported from. `find_spec` alone would run its packages."""
    if not folder and (loaded := getattr(sys.modules.get(module), "__file__", None)):
        return Path(loaded)
    top, *rest = module.split(".")
    with suppress(ImportError, ValueError, KeyError):
        spec = PathFinder.find_spec(top, [str(folder)]) if folder else importlib.util.find_spec(top)
        for name in rest:
            places = list(spec.submodule_search_locations or ()) if spec else []
            spec = PathFinder.find_spec(name, places)
        return Path(spec.origin) if spec and spec.has_location and spec.origin else None
    return None


def _hub_snapshot(name: str) -> Path | None:
    with suppress(ImportError, ValueError):
        from huggingface_hub import try_to_load_from_cache

        for file in ("adapter_config.json", "config.json"):
            if isinstance(path := try_to_load_from_cache(name, file), str):
                return Path(path).parent
    return None


def _crc(file: Path) -> int:
    """Several times as fast as a cryptographic hash, which matters for weights."""
    crc = 0
    with suppress(OSError), file.open("rb") as stream:
        while chunk := stream.read(2**20):
            crc = zlib.crc32(chunk, crc)
    return crc


def _hash(value: Any) -> str:
    return hashlib.sha256(ascii(value).encode()).hexdigest()[:16]
