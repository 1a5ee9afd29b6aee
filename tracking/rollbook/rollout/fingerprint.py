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
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from importlib.machinery import PathFinder
from importlib.metadata import distribution
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any

from rollbook.records.values import plain
from rollbook.redaction import redact_settings

_SIMPLE = (str, int, float, type(None))
_SCRIPT = "__main__"
# Parsing would take seconds in a large checkout. A match in a comment costs nothing.
_IMPORT = re.compile(
    r"""(?:from +([\w.]+) +)?import +(\([^)]*|[\w., \\]+(?:(?<=\\)\n[\w., \\]+)*|\*)"""
    r"""|(?:import_module|__import__)\(\s*["']([\w.]+)"""
)
_LOCATION = re.compile(r"'(?:/|\w+://)[^']+'")
_MODEL_FILE = re.compile(
    r".*\.safetensors|.*model.*\.bin|(|adapter_|generation_)config\.json"
    r"|(tokenizer|chat_template|vocab|merges|special_tokens_map|added_tokens).*"
)


def code_hash(target: Any, *, with_constants: bool = False) -> str | None:
    """Of a function or a class, what it calls, and every file of the user's that these import.

    It is None for Rollbook's own code. A module's constants count through its file, and only
    `with_constants` by their values, which may differ in each process. Compare by `is_same`.
    """
    code = _UserCode(target, with_constants, with_tables=with_constants)
    if not code.modules:
        return None
    own = "class" if inspect.isclass(target) else fingerprint(target)
    files = _with_imports(filter(None, map(_file_of, code.modules - {_SCRIPT})), code.package)
    constants = sorted(one for one in code.constants if one[0] not in code.state)
    parts = [own, _hash(sorted(code.bytecode)), _hash([constants, sorted(map(_crc, files))])]
    return " ".join([*parts, "script"] if code.package == _SCRIPT else parts)


def reward_hashes(rewards: Mapping[str, Any]) -> dict[str, list[str]]:
    """For each of the user's rewards: Python's version, and a hash of what decides its scores.

    That is its code, the code that it calls, and the numbers and strings that they read. Unlike
    `code_hash`, it ignores the rest of their files, where a policy may be edited between two runs.
    It also ignores what can differ in each process: paths, addresses, lists and dictionaries.
    """
    hashes = {}
    for name, reward in rewards.items():
        if (code := _UserCode(reward, with_constants=True, with_tables=False)).modules:
            constants = sorted(one for one in code.constants if one[0] not in code.state)
            values = _LOCATION.sub("", ascii([_describe(reward, depth=4), constants]))
            hashes[name] = [sys.implementation.cache_tag, _hash([sorted(code.bytecode), values])]
    return hashes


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


class _UserCode:
    """The user's functions and classes that can be reached from one, as they are loaded now."""

    def __init__(self, target: Any, with_constants: bool, with_tables: bool) -> None:
        inner = inspect.unwrap(getattr(target, "func", target))
        self.package = str(getattr(inner, "__module__", "")).partition(".")[0]
        self.modules: set[str] = set()
        self.bytecode: list[str] = []
        self.constants: set[tuple[str, str]] = set()
        self.state: set[str] = set()
        """The names that the code assigns to, such as a count of calls."""
        self._with_constants, self._with_tables = with_constants, with_tables
        waiting, seen = [target], {}
        while waiting:
            if id(item := waiting.pop()) not in seen:
                seen[id(item)] = item
                waiting += self._visit(item)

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
        self.bytecode.append(ascii(_constant(function.__code__)))
        steps = list(_instructions(function.__code__))
        stores = ("STORE_GLOBAL", "STORE_ATTR")[: 1 if function.__name__ == "__init__" else 2]
        self.state |= {step.argval for step in steps if step.opname in stores}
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
            used = {name: namespace[name] for name in names - self.state if name in namespace}
            self._add_constants(used, module)
            yield from used.values()
            modules = (one for one in used.values() if issubclass(type(one), ModuleType))
            namespaces += [vars(one) for one in modules if self._is_users(one.__name__)]

    def _add_constants(self, values: Mapping[str, Any], module: str) -> None:
        if not (self._with_constants or module == _SCRIPT):
            return
        for name, value in values.items():
            # A list or a dictionary is more often a log or a cache, unless it is named otherwise.
            is_table = type(value) in (list, dict, set) and name.isupper() and self._with_tables
            is_fixed = type(value) in (*_SIMPLE, bool, tuple, frozenset, re.Pattern)
            if (is_table or is_fixed) and not name.startswith("__"):
                shown = (value.pattern, value.flags) if type(value) is re.Pattern else value
                setting = {name: plain(shown, lambda _: None)}
                setting = redact_settings(setting) if type(value) is str else setting  # a new key
                self.constants.add((name, ascii(setting)))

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
