"""Each part of the package imports only from those before it, and only one module names torch's private parts."""

import ast
import re
from importlib.util import resolve_name
from pathlib import Path

import pytest

PACKAGE = Path(__file__).parents[1] / "rotsym_ext"
ORDER = [
    {"_native", "arguments", "files", "lazy", "progress", "text"},
    {"outputs"},
    {"ops"},
    {"nn", "scattering", "data"},
    {"learn", "benchmarking"},
    {"studies"},
    {"cli"},
]
RANKS = {part: rank for rank, parts in enumerate(ORDER) for part in parts}
MODULES = [path.relative_to(PACKAGE) for path in sorted(PACKAGE.rglob("*.py")) if path != PACKAGE / "__init__.py"]


def nodes(module):
    return ast.walk(ast.parse((PACKAGE / module).read_text(encoding="utf-8")))


def imports(module):
    """Full names, those within functions too."""
    for node in nodes(module):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            base = resolve_name("." * node.level + (node.module or ""), ".".join([PACKAGE.name, *module.parts[:-1]]))
            yield from (f"{base}.{alias.name}" for alias in node.names)


@pytest.mark.parametrize("module", MODULES, ids=str)
def test_imports_follow_the_order(module):
    own = module.parts[0].removesuffix(".py")
    used = {name.split(".")[1] for name in imports(module) if name.startswith(f"{PACKAGE.name}.")}
    assert {part for part in used - {own} if RANKS[part] >= RANKS[own]} == set()


def test_private_torch_names_have_one_home():
    def is_private(name):
        first, *rest = name.split(".")
        return first == "torch" and "(" not in name and any(re.fullmatch(r"_(?!_).*", part) for part in rest)

    found = {
        (str(module), name)
        for module in MODULES
        for name in (
            *imports(module),
            *(ast.unparse(node) for node in nodes(module) if isinstance(node, ast.Attribute)),
        )
        if is_private(name) and module.name != "torch_internals.py"
    }
    assert found == set()
