"""Imports run one way, and no module uses another's underscore names. There is no exemption."""

import ast
import re
from graphlib import CycleError, TopologicalSorter

import pytest

from support import ROOT, run_python

PACKAGE = ROOT / "torchshards"
# As in docs/architecture.md. A layer imports only from itself and those before it.
LAYERS = [
    *("_C", "_cuda", "__version__", "common", "storage", "source", "dataset"),
    *("tokens.formats", "text.tokenizers"),  # A corpus finds text with its stored tokenizer.
    *("tokens", "records", "series", "order", "loading", "text", "integrations", "cli", "__main__"),
]
NATIVE_LAYERS = [
    "include",
    "base",
    "order",
    "io",
    "pipeline",
    "tokens",
    "records",
    "series",
    "python",
]


def module_name(path):
    return ".".join(path.relative_to(PACKAGE).with_suffix("").parts).removesuffix(".__init__")


MODULES = {
    module_name(path): ast.parse(path.read_text())
    for path in PACKAGE.rglob("*.py")
    if path != PACKAGE / "__init__.py"
}


def imports_in(tree):
    """All of them, including those inside functions and those that only type checkers see."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            assert not any(alias.name.startswith("torchshards") for alias in node.names)
        if isinstance(node, ast.ImportFrom):
            assert not node.level
            package, _, module = node.module.partition(".")
            for alias in node.names if package == "torchshards" else ():
                inner = f"{module}.{alias.name}".lstrip(".")
                yield inner if inner in MODULES or not module else module


def includes_in(path):
    for name in re.findall(r'^#include "(.+)"', path.read_text(), re.MULTILINE):
        yield f"include/{name}" if name.startswith("torchshards/") else name


def faults_in(graph, layers):
    def layer_of(name):
        parts = re.split(r"[./]", name)
        return layers.index(inner if (inner := ".".join(parts[:2])) in layers else parts[0])

    faults = [
        f"{name} imports {used}"
        for name, imported in graph.items()
        for used in imported
        if layer_of(used) > layer_of(name)
    ]
    try:
        TopologicalSorter(graph).prepare()
    except CycleError as error:
        faults.append(f"a cycle: {error.args[1]}")
    return faults


def test_python_imports_run_one_way():
    graph = {name: set(imports_in(tree)) for name, tree in MODULES.items()}
    assert "source" in graph["order.shuffles"] and faults_in(graph, LAYERS) == []


def test_native_includes_run_one_way():
    folder = ROOT / "csrc"
    files = [path for path in folder.rglob("*") if path.is_file()]
    graph = {str(path.relative_to(folder)): set(includes_in(path)) for path in files}
    assert "pipeline/step.h" in graph["pipeline/collator.h"]
    assert faults_in(graph, NATIVE_LAYERS) == []


@pytest.mark.parametrize(
    "graph", [{"common.a": {"order.b"}}, {"order.a": {"order.b"}, "order.b": {"order.a"}}]
)
def test_an_upward_import_or_a_cycle_is_noticed(graph):
    assert len(faults_in(graph, LAYERS)) == 1


def underscore_names_defined_in(tree):
    # A bare annotation, as in a Protocol, only describes what another module defines.
    annotations = [node for node in ast.walk(tree) if isinstance(node, ast.AnnAssign)]
    described = [node.target for node in annotations if node.value is None]
    for node in ast.walk(tree):
        if node in described:
            continue
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            yield node.name
        elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            yield node.id
        elif is_attribute_of_self(node) and isinstance(node.ctx, ast.Store):
            yield node.attr


def is_attribute_of_self(node):
    return isinstance(node, ast.Attribute) and ast.unparse(node.value) in ("self", "cls", "super()")


def foreign_underscore_uses(tree, others):
    """Names that this module takes from `others`, the names that the package defines."""
    foreign = {name for name in others if re.fullmatch(r"_[^_].*", name)}
    own = set(underscore_names_defined_in(tree))
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute) and not is_attribute_of_self(node):
            if node.attr in foreign - own:
                yield f"line {node.lineno}: {ast.unparse(node)}"
        elif isinstance(node, ast.ImportFrom) and node.module.startswith("torchshards."):
            yield from (f"line {node.lineno}: {a.name}" for a in node.names if a.name in foreign)


def test_no_module_uses_the_underscore_names_of_another():
    defined = {name for tree in MODULES.values() for name in underscore_names_defined_in(tree)}
    uses = [
        f"{name}, {use}"
        for name, tree in MODULES.items()
        for use in foreign_underscore_uses(tree, defined)
    ]
    assert not uses, "\n".join(uses)
    planted = ast.parse("from torchshards.dataset import _size\nrows._source")
    assert len(list(foreign_underscore_uses(planted, defined))) == 2


def test_what_needs_no_tensors_imports_no_torch():
    needs_torch = ("common.ranks", "tokens.rows", "tokens.expansion")
    names = [
        name
        for name in MODULES
        if name.partition(".")[0] in ("common", "storage", "source", "tokens", "order")
        and name not in needs_torch
    ]
    code = """
        import importlib, sys
        for name in sys.argv[1:]:
            importlib.import_module(f"torchshards.{name}")
        print("torch" in sys.modules)
    """
    assert run_python(code, *names, "cli") == "False\n"
