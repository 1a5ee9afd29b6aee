"""Users' code: loading it by `module:name` or `file.py:name`, and describing its failures."""

import hashlib
import importlib
import importlib.util
import inspect
import operator
import sys
import sysconfig
import traceback
from contextlib import suppress
from difflib import get_close_matches
from pathlib import Path
from types import ModuleType
from typing import Any

from pydantic import ValidationError

from rollbook.errors import InputError, RollbookError, first_line
from rollbook.records.episode import describe_invalid
from rollbook.redaction import redact

_LIBRARIES = (f"{Path(__file__).parents[1]}/", *map(sysconfig.get_path, ("stdlib", "purelib")), "<")


def load_object(reference: str, option: str) -> Any:
    """What the reference names. `option` is where the user gave it."""
    here = allow_imports_from(Path.cwd())
    module, _, name = normalize_reference(reference).rpartition(":")
    if (file := Path(reference.rpartition(":")[0])).suffix == ".py" and file.is_file():
        allow_imports_from(file.resolve().parent)  # for the modules beside it
    try:
        loaded = _run_file(file) if module.endswith(".py") else importlib.import_module(module)
        if module != "rollbook" and not hasattr(loaded, first := name.partition(".")[0]):
            similar = get_close_matches(first, dir(loaded), 1)
            fix = f"did you mean {similar[0]}?" if similar else "check the name"
            raise InputError(f"{option} {reference}: {module} has no {first!r}; {fix}")
        return operator.attrgetter(name)(loaded)
    except RollbookError:
        raise
    except (Exception, SystemExit) as error:
        top = module.partition(".")[0]
        if top == "rollbook" and ((here / top).is_dir() or (here / f"{top}.py").exists()):
            raise InputError(
                f"{option} {reference}: your module '{top}' has the name of Rollbook's own "
                "package, and only one can be loaded: rename yours"
            ) from error
        raise InputError(
            f"{option} {reference} could not be loaded ({type(error).__name__}: "
            f"{first_line(error)}): give module:name, with the module installed or in the "
            "working directory"
        ) from error


def load_callable(reference: str, option: str) -> Any:
    if not callable(found := load_object(reference, option)):
        raise InputError(f"{option} {reference} cannot be called: name a class or a function")
    return found


def normalize_reference(given: str) -> str:
    """`./envs/maze.py:Maze` as `envs.maze:Maze`, so that both spellings name one thing.

    A file that no import would find, such as `../maze.py` or `math.py`, keeps its path.
    """
    location, _, name = given.rpartition(":")
    module = location.removesuffix(".py").removeprefix("./").replace("/", ".")
    if location.endswith(".py") and Path(location).is_file() and not _imports(module, location):
        return given
    return f"{module}:{name}"


def allow_imports_from(folder: Path) -> Path:
    if str(folder) not in sys.path:
        sys.path.append(str(folder))  # last, so that a stray file cannot stand in for a library
    return folder


def qualified_name(target: object) -> str:
    named: Any = target if hasattr(target, "__qualname__") else type(target)
    return f"{named.__module__}:{named.__qualname__}"


def is_named(given: object) -> bool:
    """Whether another process could find it by its recorded name."""
    if isinstance(given, str):
        return True
    module, _, name = qualified_name(given).partition(":")
    with suppress(AttributeError, KeyError):
        return module != "__main__" and operator.attrgetter(name)(sys.modules[module]) is given
    return False


def source_hash(target: Any) -> str | None:
    """A hash of the file that defines a class or a function."""
    try:
        return hashlib.sha256(Path(inspect.getfile(target)).read_bytes()).hexdigest()[:16]
    except (OSError, TypeError):
        return None


def _imports(module: str, file: str) -> bool:
    allow_imports_from(Path.cwd())
    with suppress(Exception):  # finding a module imports its packages
        spec = importlib.util.find_spec(module)
        return bool(spec and spec.origin and Path(spec.origin).samefile(file))
    return False


def _run_file(file: Path) -> ModuleType:
    name = f"{file.stem}_{hashlib.sha256(bytes(file.resolve())).hexdigest()[:8]}"
    if name not in sys.modules:
        spec = importlib.util.spec_from_file_location(name, file)
        assert spec
        assert spec.loader
        sys.modules[name] = importlib.util.module_from_spec(spec)  # dataclasses look it up
        try:
            spec.loader.exec_module(sys.modules[name])
        except BaseException:
            del sys.modules[name]
            raise
    return sys.modules[name]


def describe_failure(error: BaseException) -> str:
    """One message for the episode, with the last line of the user's own code and no secrets."""
    if isinstance(error, RollbookError):
        return redact(str(error))
    if isinstance(error, ValidationError):
        return redact(describe_invalid(error))
    frames = traceback.extract_tb(error.__traceback__)
    own = [frame for frame in frames if not frame.filename.startswith(_LIBRARIES)]
    place = "".join(
        f" ({Path(at.filename).name}, line {at.lineno}, in {at.name})" for at in own[-1:]
    )
    return redact(f"{type(error).__name__}: {error}{place}")
