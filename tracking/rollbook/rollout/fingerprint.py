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
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from importlib.machinery import PathFinder
from importlib.metadata import distribution
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any

from rollbook.records.values import plain
from rollbook.redaction import redact_settings

_Show = Callable[[CodeType], Any]
_SIMPLE = (str, int, float, type(None))
_SCRIPT = "__main__"
# Parsing would take seconds in a large checkout. A match in a comment costs nothing.
_IMPORT = re.compile(
    r"""(?:from +([\w.]+) +)?import +(\([^)]*|[\w., \\]+(?:(?<=\\)\n[\w., \\]+)*|\*)"""
    r"""|(?:import_module|__import__)\(\s*["']([\w.]+)"""
)
_LOCATION = re.compile(r"'(?:/|\w+://)[^']+'")
_MUTATIONS = {
    *("STORE_SUBSCR", "DELETE_SUBSCR", "append", "extend", "insert", "add", "update"),
    *("setdefault", "pop", "popitem", "remove", "discard", "clear"),
}
_WITHOUT_EFFECT = ("NOP", "EXTENDED_ARG")
_MODEL_FILE = re.compile(
    r".*\.safetensors|.*model.*\.bin|(|adapter_|generation_)config\.json"
    r"|(tokenizer|chat_template|vocab|merges|special_tokens_map|added_tokens).*"
)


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
    parts = [own, _hash(bytecode), _hash([code.fixed_values(), sorted(map(_crc, files))])]
    return " ".join([*parts, "script"] if code.package == _SCRIPT else parts)


def reward_hashes(rewards: Mapping[str, Any]) -> dict[str, list[str]]:
    """For each reward: Python's version, and a hash of what decides its scores."""
    python = sys.implementation.cache_tag
    return {name: [python, _reward_hash(reward)] for name, reward in rewards.items()}


def _reward_hash(reward: Any) -> str:
    """A hash of its code, the code that it calls, and the constants that they read.

    Unlike `code_hash`, it ignores docstrings, layout and the rest of their files, where a policy
    may be edited between two runs. It also ignores paths and addresses, which can differ in each
    process. A built-in reward has only its name.
    """
    if not (code := _UserCode(reward, with_constants=True)).modules:
        return str(getattr(reward, "__name__", ""))
    values = ascii([_describe(reward, _operations, depth=4), code.fixed_values()])
    operations = sorted(ascii(_operations(one)) for one in code.functions)
    return _hash([operations, _LOCATION.sub("", values)])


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
    return _hash(_describe(function, _constant, depth=4))


def _describe(function: Any, show: _Show, depth: int) -> list[Any]:
    if isinstance(function, functools.partial):
        given = {str(index): value for index, value in enumerate(function.args)}
        bound = _bound_values(given | function.keywords, show, depth)
        return [_describe(function.func, show, depth), bound]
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
    return [type(owner).__qualname__, show(code), _bound_values(fixed, show, depth)]


def _bound_values(values: dict[str, Any], show: _Show, depth: int) -> list[Any]:
    simple = redact_settings({k: v for k, v in values.items() if isinstance(v, _SIMPLE)})
    wrapped = {
        name: _describe(value, show, depth - 1)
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
    """The user's functions and classes that can be reached from one, as they are loaded now."""

    def __init__(self, target: Any, with_constants: bool) -> None:
        inner = inspect.unwrap(getattr(target, "func", target))
        self.package = str(getattr(inner, "__module__", "")).partition(".")[0]
        self.modules: set[str] = set()
        self.functions: list[CodeType] = []
        self._constants: set[tuple[str, str]] = set()
        self._state: set[str] = set()
        """The names that the code assigns to, such as a count of calls."""
        self._mutated: set[str] = set()
        """The lists and dictionaries that it changes, such as a cache."""
        self._with_constants = with_constants
        waiting, seen = [target], {}
        while waiting:
            if id(item := waiting.pop()) not in seen:
                seen[id(item)] = item
                waiting += self._visit(item)

    def fixed_values(self) -> list[tuple[str, str]]:
        changing = self._state | self._mutated
        return sorted(one for one in self._constants if one[0] not in changing)

    def _visit(self, item: Any) -> Iterator[Any]:
        """Take in one object, and yield those that it leads to."""
        kind = type(item)  # and not `isinstance`, which would wake a lazy proxy
        if issubclass(kind, functools.partial):
            yield from (item.func, *item.args, *item.keywords.values())
        elif kind in (list, tuple, dict):
            yield from filter(callable, item.values() if kind is dict else item)
        elif kind is FunctionType:
            yield from (item.__defaults__, item.__kwdefaults__, vars(item).get("__wrapped__"))
            for cell in item.__closure__ or ():
                with suppress(ValueError):  # not assigned yet
                    yield cell.cell_contents
            if self._is_users(item.__globals__.get("__name__", "")):
                yield from self._visit_function(item)
        elif issubclass(kind, ModuleType):
            self._is_users(item.__name__)
        elif issubclass(kind, type):
            if self._is_users(str(item.__module__)):
                self._add_constants(vars(item), item.__module__)
                yield from (*item.__bases__, *vars(item).values())
        elif inspect.ismethod(item):
            yield from (item.__func__, item.__self__)
        elif kind in (staticmethod, classmethod, property):
            yield item.fget if kind is property else item.__func__
        elif self._is_users(str(kind.__module__)):
            attributes = getattr(item, "__dict__", {})
            self._add_constants(attributes, "")
            yield from (kind, dict(attributes))
        elif callable(item):  # as `functools.cache` makes
            yield inspect.getattr_static(item, "__wrapped__", None)

    def _visit_function(self, function: FunctionType) -> Iterator[Any]:
        self.functions.append(function.__code__)
        steps = list(_instructions(function.__code__))
        stores = ("STORE_GLOBAL", "STORE_ATTR")[: 1 if function.__name__ == "__init__" else 2]
        self._state |= {step.argval for step in steps if step.opname in stores}
        self._mutated |= _mutated_names(steps)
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
            used = {name: namespace[name] for name in names - self._state if name in namespace}
            self._add_constants(used, module)
            yield from used.values()
            modules = (one for one in used.values() if issubclass(type(one), ModuleType))
            namespaces += [vars(one) for one in modules if self._is_users(one.__name__)]

    def _add_constants(self, values: Mapping[str, Any], module: str) -> None:
        if not (self._with_constants or module == _SCRIPT):
            return
        for name, value in values.items():
            # A list or a dictionary is more often a log or a cache, unless it is named otherwise.
            is_table = type(value) in (list, dict, set) and name.isupper() and self._with_constants
            is_fixed = type(value) in (*_SIMPLE, bool, tuple, frozenset, re.Pattern)
            if (is_table or is_fixed) and not name.startswith("__"):
                shown = (value.pattern, value.flags) if type(value) is re.Pattern else value
                setting = {name: plain(shown, lambda _: None)}
                if type(value) in (str, dict):  # so that a new API key changes nothing
                    setting = redact_settings(setting)
                self._constants.add((name, ascii(setting)))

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


def _mutated_names(steps: Sequence[dis.Instruction]) -> set[str]:
    """The names that begin an expression such as `LOG.append` or the target of `SEEN[key] = 1`."""

    def start(step: dis.Instruction) -> object:
        return step.positions and (step.positions.lineno, step.positions.col_offset)

    named = [step for step in steps if step.opcode in dis.hasname]
    changes = [step for step in steps if step.opname in _MUTATIONS]
    changes += [step for step in named if step.argval in _MUTATIONS]
    starts = set(map(start, changes))
    return {step.argval for step in named if start(step) in starts}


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
