"""The public Python names, read from the source, since importing some of them loads PyTorch."""

import ast
import re
from functools import cache

from tests.conftest import ROOT

# Where a result's store is, and the hooks that a trainer calls.
_NOT_PROMISED = re.compile(r"_.*|home|model_config|on_(train|epoch|step|log|save|evaluate).*")


def python_names():
    """Each name with its signature or members, and then every class that those hand back."""
    stub = ast.parse((ROOT / "tracking/rollbook/__init__.pyi").read_text())
    modules = {node.names[0].name: node.module for node in stub.body}
    queue = [_find(f"rollbook.{modules[name]}", name) for name in sorted(modules)]
    exported, returned = list(queue), {}
    for module, node in queue:
        if isinstance(node, ast.FunctionDef):
            lines, members = [_signature(node)], [(module, node)]
        else:
            members = list(_members(module, node))
            lines = [f"class {node.name}", *sorted({f"  {_member(one)}" for _, one in members})]
        if (module, node) in exported:
            yield from lines
        else:
            returned[node.name] = lines
        for place, member in members:
            kind = getattr(member, "returns", None) or getattr(member, "annotation", None)
            for name in re.findall(r"\w+", _text(kind)):
                found = _find(place, name)
                if found and isinstance(found[1], ast.ClassDef) and found not in queue:
                    queue.append(found)
    yield "\n# Python: what those return"
    for name in sorted(returned):
        yield from returned[name]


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
    if isinstance(node, ast.AnnAssign):
        return f"{_name(node)}: {_text(node.annotation)}"
    if not isinstance(node, ast.FunctionDef):
        return _name(node)
    if any("property" in ast.unparse(one) for one in node.decorator_list):
        return f"{node.name}: {_text(node.returns)}"
    return _signature(node)


def _signature(node):
    return f"{node.name}({ast.unparse(node.args)}) -> {_text(node.returns)}"


def _text(annotation):
    if isinstance(annotation, ast.Constant):
        return str(annotation.value)
    return ast.unparse(annotation) if annotation else ""
