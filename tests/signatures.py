"""The public Python names, read from the source, since importing some of them loads PyTorch."""

import ast
import copy
import re
from functools import cache

from tests.conftest import ROOT

# Where a result's store is, and the hooks that a trainer calls.
_NOT_PROMISED = re.compile(r"_.*|home|model_config|on_(train|epoch|step|log|save|evaluate).*")
_FOR_DEVELOPERS = ("architecture", "contributing")


def python_names():
    """Each exported name with its parameters, and what the manual names of its results."""
    stub = ast.parse((ROOT / "tracking/rollbook/__init__.pyi").read_text())
    results = []
    for name, module in sorted((node.names[0].name, node.module) for node in stub.body):
        module, node = _find(f"rollbook.{module}", name)
        if isinstance(node, ast.FunctionDef):
            yield _signature(node)
            results.append((f"{name}()", module, node))
        else:
            yield f"class {name}"
            yield from sorted({f"  {_member(one)}" for _, one in _members(module, node)})
    yield "\n# Python: what the manual names of their results"
    seen = set(_exported())
    for path, module, node in results:  # which grows
        kind = getattr(node, "returns", None) or getattr(node, "annotation", None)
        for name in re.findall(r"\w+", _text(kind)):
            found = _find(module, name)
            if found and isinstance(found[1], ast.ClassDef) and name not in seen:
                seen.add(name)
                named = {
                    _name(m): (at, m) for at, m in _members(*found) if _name(m) in _in_manual()
                }
                results += [(f"{path}.{key}", *member) for key, member in sorted(named.items())]
                if named:
                    yield f"{path}: {', '.join(sorted(named))}"


@cache
def _exported():
    return re.findall(r" as (\w+)", (ROOT / "tracking/rollbook/__init__.pyi").read_text())


@cache
def _in_manual():
    """The names that follow a dot in its code, or stand alone between backticks."""
    pages = [ROOT / "README.md", *(ROOT / "docs").rglob("*.md")]
    text = "".join(page.read_text() for page in pages if page.stem not in _FOR_DEVELOPERS)
    return {*re.findall(r"[\w)\]`]\.(\w+)", text), *re.findall(r"`(\w+)(?:\([^`]*\))?`", text)}


@cache
def _tree(module):
    path = ROOT.joinpath("tracking", *module.split("."))
    return ast.parse(
        (path / "__init__.py" if path.is_dir() else path.with_suffix(".py")).read_text()
    )


@cache
def _find(module, name):
    """Where a function or class of ours is defined, through any imports."""
    for node in _tree(module).body:
        if isinstance(node, ast.FunctionDef | ast.ClassDef) and node.name == name:
            return module, node
    for node in ast.walk(_tree(module)):
        is_ours = isinstance(node, ast.ImportFrom) and node.module.startswith("rollbook")
        if is_ours and name in [alias.name for alias in node.names]:
            return _find(node.module, name)
    return None


def _members(module, node):
    for base in node.bases:
        if found := _find(module, ast.unparse(base)):
            yield from _members(*found)
    for member in node.body:
        if _name(member) == "__init__":
            stored = [one for one in ast.walk(member) if isinstance(one, ast.Attribute)]
            found = [
                one for one in stored if (type(one.ctx), _text(one.value)) == (ast.Store, "self")
            ]
        else:
            found = [member] if _name(member) else []
        yield from ((module, one) for one in found if not _NOT_PROMISED.fullmatch(_name(one)))


def _name(node):
    match node:
        case ast.FunctionDef(name=name) | ast.Attribute(attr=name):
            return name
        case ast.AnnAssign(target=ast.Name(id=name)) | ast.Assign(targets=[ast.Name(id=name)]):
            return name
    return None


def _member(node):
    """A property reads as a field does, so either may become the other."""
    is_method = isinstance(node, ast.FunctionDef)
    if is_method and not any("property" in ast.unparse(one) for one in node.decorator_list):
        return _signature(node)
    return _name(node)


def _signature(node):
    """Without types, whose names are not promised."""
    parameters = copy.deepcopy(node.args)
    for one in ast.walk(parameters):
        if isinstance(one, ast.arg):
            one.annotation = None
    return f"{node.name}({ast.unparse(parameters)})"


def _text(annotation):
    if isinstance(annotation, ast.Constant):
        return str(annotation.value)
    return ast.unparse(annotation) if annotation else ""
