"""A `filter` of prepare is hashed through the pickles of the objects that it uses.

The hash is stored with the corpus. If one of the names here changed, a repeated append with such a
filter would no longer be recognised. They are those of the first release.
"""

import io
import pickle
from types import FunctionType

import pytest

import torchshards as ts

from support import DATA

FROZEN = DATA / "frozen"


class OwnTokenizer:
    vocab_size = 9

    def encode(self, text):
        return []


def names_in_pickle(value):
    """Of our classes, functions and attributes, and the keys of options, in the pickle's order."""
    names = []

    class Recorder(pickle.Pickler):
        def persistent_id(self, item):
            if isinstance(item, type | FunctionType) and item.__module__.startswith("torchshards"):
                names.append(item.__qualname__)
            elif type(item) is dict:
                names.extend(item)

    Recorder(io.BytesIO()).dump(value)
    return " ".join(dict.fromkeys(names))


CASES = {
    "byte tokenizer": (lambda: ts.load_tokenizer("bytes"), "ByteTokenizer vocab_size"),
    "user's tokenizer": (
        lambda: ts.load_tokenizer(OwnTokenizer()),
        "UserTokenizer _wrapped name vocab_size bos_id eos_id pad_id _state",
    ),
    "compact vocabulary": (
        lambda: ts.load_tokenizer(FROZEN / "corpus-v1-compact"),
        "CompactVocabulary _table _source _load_gpt2 vocab_size name _pieces bos_id eos_id "
        "pad_id load_gpt2",
    ),
    "rows of a corpus": (
        lambda: ts.open(FROZEN / "corpus-v1").head(9).padded(8),
        "Rows Cut _restore Corpus._subset open dtype eos_id eos_first use_index column metadata "
        "vocab_size format storage_options cache_dir cache_size overflow min_length "
        "trim_to_multiple prompt",
    ),
    "corpus in memory": (lambda: ts.from_tokens([[1]]), "_restore in_memory eos_id"),
    "record cache": (
        lambda: ts.RecordCache(FROZEN / "records-v1", readonly=True),
        "_reopen compression durable readonly",
    ),
    "series": (lambda: ts.open_series(FROZEN / "series"), "_restore"),
}


@pytest.mark.parametrize(("make", "names"), CASES.values(), ids=CASES)
def test_an_object_pickles_the_names_that_it_did_at_first(make, names):
    assert names_in_pickle(make()) == names
