"""Which bytes of text the ids of a corpus stand for."""

from typing import Any
from weakref import WeakKeyDictionary

from torchshards.text.tokenizers.base import NOT_TEXT, NoSpellingError
from torchshards.text.tokenizers.load import load_tokenizer, stored_tokenizer
from torchshards.text.tokenizers.tokenizer import Tokenizer, backend_of
from torchshards.tokens.formats import prepared
from torchshards.tokens.shards import Shards
from torchshards.tokens.view import CorpusView

_last_used: WeakKeyDictionary[Shards, tuple[Any, Tokenizer, list[bytes]]] = WeakKeyDictionary()


def tokenizer_and_pieces(view: CorpusView, given: Any) -> tuple[Tokenizer, list[bytes]]:
    """They take longer to load than a small corpus takes to search, so the last are kept."""
    if view.shards not in _last_used or _last_used[view.shards][0] != given:
        tokenizer = _stored_tokenizer(view) if given is None else load_tokenizer(given)
        _last_used[view.shards] = given, tokenizer, backend_of(tokenizer).pieces()
    return _last_used[view.shards][1:]


def byte_counts(view: CorpusView, given: Any) -> list[int]:
    """The bytes of each id. A special token has none. It is empty if there is no tokenizer."""
    try:
        _, pieces = tokenizer_and_pieces(view, given)
    except NoSpellingError:
        if given is not None:
            raise
        return []
    return [0 if piece == NOT_TEXT else len(piece) for piece in pieces]


def _stored_tokenizer(view: CorpusView) -> Tokenizer:
    manifest = (path := view.details[0].manifest) and prepared.load_manifest(path)
    if manifest and manifest.content.get("tokenizer"):
        return stored_tokenizer(manifest)
    if view.descriptions[0].format == "memory" and view.tokenizer_name:
        return load_tokenizer(view.tokenizer_name)
    raise NoSpellingError(
        f"{view.name}: has no stored tokenizer, which finding text needs. Pass tokenizer=, or "
        "look for ids."
    )
