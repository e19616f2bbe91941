"""Imports run one way, and only what is listed here is public."""

import ast
import inspect
from graphlib import TopologicalSorter
from itertools import takewhile

import pytest

import torchshards as ts

from support import DATA, ROOT, run_python

PACKAGE = ROOT / "torchshards"
# As in docs/architecture.md. A layer imports only from itself and those before it.
LAYERS = [
    "_C _cuda errors arguments extras machine fingerprint state_checksum headers __version__",
    "storage",
    "formats",
    "shards cuts corpus opening verify",
    "order timeline skips mixing state passes loops inspection",
    "fields arrays rows dataset_epoch mix",
    "records series",
    "ranks device loader samples measure ops attention",
    "tokenizers text",
    "cli __main__",
]
LAYER_OF = {name: number for number, layer in enumerate(LAYERS) for name in layer.split()}
# Corpus.windows() and its like return Rows, which need torch, so they import it when called.
EXCEPTIONS = {("corpus", "rows")}


def module_name(path):
    return ".".join(path.relative_to(PACKAGE).with_suffix("").parts).removesuffix(".__init__")


MODULES = {
    module_name(path): path for path in PACKAGE.rglob("*.py") if path != PACKAGE / "__init__.py"
}


def imports_in(node):
    """Those that run, wherever they stand."""
    if isinstance(node, ast.If) and ast.unparse(node.test) == "TYPE_CHECKING":
        return
    if isinstance(node, ast.Import):
        assert not any(alias.name.startswith("torchshards") for alias in node.names)
    if isinstance(node, ast.ImportFrom):
        assert not node.level
        package, _, module = node.module.partition(".")
        for alias in node.names if package == "torchshards" else ():
            inner = f"{module}.{alias.name}".lstrip(".")
            yield inner if inner in MODULES or not module else module
    for child in ast.iter_child_nodes(node):
        yield from imports_in(child)


def test_imports_run_one_way():
    graph = {
        name: {
            used
            for used in imports_in(ast.parse(path.read_text()))
            if (name, used) not in EXCEPTIONS
        }
        for name, path in MODULES.items()
    }
    upwards = [
        (name, used)
        for name, imported in graph.items()
        for used in imported
        if LAYER_OF[used.partition(".")[0]] > LAYER_OF[name.partition(".")[0]]
    ]
    assert not upwards and "formats.base" in graph["corpus"]
    TopologicalSorter(graph).prepare()  # raises at a cycle


def test_what_needs_no_tensors_imports_no_torch():
    names = [name for name in MODULES if LAYER_OF[name.partition(".")[0]] <= LAYER_OF["state"]]
    code = """
        import importlib, sys
        for name in sys.argv[1:]:
            importlib.import_module(f"torchshards.{name}")
        print("torch" in sys.modules)
    """
    assert run_python(code, *names, "cli") == "False\n"


# Whatever is added here has to keep working for good.
PUBLIC = {
    "ArrayRows": "",
    "BatchSampler": "",
    "CompactVocabulary": "bos_id compact_to_gpt2 decode encode eos_id id_to_piece pad_id save",
    "Corpus": "document document_lengths dtype files fingerprint head num_documents num_tokens "
    "packed padded split summary tokens windows",
    "DataError": "",
    "Description": "eos_first eos_id pad_id tokenizer vocab_size",
    "Loader": "batch_size close load_state_dict progress rank rows seek skip state_dict step "
    "threads world_size",
    "Mix": "from_toml set_epoch sources weights",
    "RecordCache": "convert get get_many get_or_compute keys num_shards put rows",
    "Rows": "corpus fill num_tokens pad_id",
    "Samples": "close load_state_dict progress state_dict take",
    "Series": "fingerprint padded",
    "TextStream": "load_state_dict set_epoch state_dict",
    "TokenFile": "checksum ends run_offsets",
    "Tokenizer": "bos_id decode encode eos_id pad_id",
}
FUNCTIONS = """
    block_mask build_vocabulary document_mask_mod from_texts from_tokens gather include_paths
    load_tokenizer open open_series padding_free_kwargs prepare stream varlen_kwargs write_series
"""
PUBLIC |= dict.fromkeys(FUNCTIONS.split())


def test_the_public_names_are_these():
    assert sorted(ts.__all__) == sorted(PUBLIC) == sorted(set(dir(ts)) - {"__version__"})


@pytest.mark.parametrize("name", PUBLIC)
def test_nothing_is_public_by_accident(name):
    found = getattr(ts, name)
    assert inspect.getdoc(found)
    if inspect.isclass(found):
        ours = [base for base in found.__mro__ if base.__module__.startswith("torchshards")]
        members = {member for base in ours for member in vars(base) if not member.startswith("_")}
        assert " ".join(sorted(members)) == PUBLIC[name]


def signatures():
    """Each public callable's parameters, written as in a `def` but without annotations."""
    found = {}
    for name, members in PUBLIC.items():
        owner = getattr(ts, name)
        named = {f"{name}.{m}": getattr(owner, m) for m in (members or "").split()} | {name: owner}
        for label, function in named.items():
            if callable(function) and function is not ts.DataError:
                signature = inspect.signature(function)
                bare = [p.replace(annotation=p.empty) for p in signature.parameters.values()]
                found[label] = str(inspect.Signature(bare))[1:-1]
    return found


def test_released_calls_keep_their_meaning():
    """Parameters may be added. Add what is newly public to the file, and take nothing away."""
    now = signatures()
    lines = (DATA / "frozen/signatures.txt").read_text().splitlines()
    released = dict(line.removesuffix(")").split("(", 1) for line in lines)
    assert released.keys() == now.keys()
    for label, parameters in released.items():
        old, new = (text.split(", ") if text else [] for text in (parameters, now[label]))
        positional = list(takewhile(lambda parameter: parameter[0] != "*", old))
        assert new[: len(positional)] == positional and set(old) <= set(new), label
        assert all("=" in added or added[0] == "*" for added in set(new) - set(old)), label
