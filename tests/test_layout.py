"""The rules that docs/architecture.md states, and that every public name has an example."""

import ast
import graphlib
import importlib
import inspect
import re
from pathlib import Path

import pytest

import mireg

PACKAGE = Path(mireg.__file__).parent
FILES = sorted(PACKAGE.rglob("*.py"))
# Each part may import those before it.
ORDER = """
    _utils rates layers attaching noisy_labels penalties inference estimators metrics bounds plot adapters __init__
""".split()  # noqa: SIM905


def imported_files(file):
    """Those of the package, including imports inside functions and for type checking."""
    for node in ast.walk(ast.parse(file.read_text(encoding="utf-8"))):
        if isinstance(node, ast.ImportFrom) and node.level:
            source = file.parents[node.level - 1].joinpath(*(node.module or "").split("."))
            for alias in node.names:
                named = source / alias.name
                candidates = named.with_suffix(".py"), named / "__init__.py", source / "__init__.py"
                yield next(filter(Path.exists, candidates), source.with_suffix(".py"))


def level(file):
    return ORDER.index(Path(file.relative_to(PACKAGE).parts[0]).stem)


def test_imports_run_one_way():
    imports = {file: set(imported_files(file)) for file in FILES}
    assert [(file, other) for file, others in imports.items() for other in others if level(other) > level(file)] == []
    assert len(list(graphlib.TopologicalSorter(imports).static_order())) == len(FILES)  # A circle would raise.


def test_private_torch_apis_are_in_one_file():
    private = re.compile(r"torch\._|\._(version|base|sequence_nr|input_metadata|saved_\w+|modules|forward_\w*hooks)\b")
    assert [file.name for file in FILES if private.search(file.read_text(encoding="utf-8"))] == ["internals.py"]


@pytest.mark.parametrize(
    "path", ["", ".bounds", ".plot", ".adapters.lightning", ".adapters.transformers", ".adapters.peft"]
)
def test_every_public_name_has_an_example(path):
    module = importlib.import_module(f"mireg{path}")
    public = {name: getattr(module, name) for name in module.__all__}
    assert [name for name, each in public.items() if not inspect.ismodule(each) and ">>>" not in each.__doc__] == []
