"""Only what is listed here is public, and released calls keep their meaning."""

import inspect
import re
from itertools import takewhile

import pytest

import torchshards as ts

from support import DATA, ROOT

# Whatever is added here has to keep working for good.
PUBLIC = {
    "ArrayRows": "",
    "BatchSampler": "",
    "CompactVocabulary": "bos_id compact_to_gpt2 decode encode eos_id id_to_piece pad_id save",
    "Corpus": "column document document_lengths document_numbers dtype files find fingerprint "
    "head num_documents num_tokens packed padded select split summary tokens windows",
    "DataError": "",
    "Description": "eos_first eos_id pad_id tokenizer vocab_size",
    "EvalLoader": "reduce tally",
    "Loader": "accumulation batch_size close documents_at exclude is_accumulating load_state_dict "
    "progress rank rows seek skip state_dict step steps_of threads world_size",
    "Mix": "from_toml set_epoch sources weights",
    "RecordCache": "convert get get_many get_or_compute keys num_shards put put_many rows",
    "Rows": "attach corpus fill num_tokens pad_id",
    "Samples": "close load_state_dict progress state_dict take",
    "Series": "fingerprint lengths padded windows",
    "StreamMix": "batches load_state_dict state_dict",
    "TextStream": "batches load_state_dict set_epoch state_dict",
    "TokenFile": "checksum ends run_offsets",
    "Tokenizer": "bos_id decode encode eos_id pad_id",
}
FUNCTIONS = """
    block_mask build_vocabulary document_mask_mod fill_cache from_texts from_tokens gather
    include_paths load_tokenizer open open_series padding_free_kwargs prepare stream
    varlen_kwargs write_series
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


def test_the_reference_has_every_name_and_its_docstring_every_argument():
    listed = re.findall(r":: torchshards\.(\w+)$", (ROOT / "docs/api.md").read_text(), re.MULTILINE)
    assert sorted(listed) == sorted(PUBLIC)
    for name, members in PUBLIC.items():
        owner = getattr(ts, name)
        is_made_for_users = re.search(r"Get\s+one\s+from", owner.__doc__)
        found = [getattr(owner, member) for member in (members or "").split()]
        for each in found + ([] if is_made_for_users or name == "DataError" else [owner]):
            if callable(each) or isinstance(each, property):
                words = set(re.findall(r"\w+", inspect.getdoc(each) or ""))
                names = inspect.signature(each).parameters if callable(each) else ()
                assert words and {n for n in names if n != "self" and n[0] != "_"} <= words, each
