"""Whether a corpus that was prepared before its tokenizer was corrected holds the right ids."""

from typing import Any

import numpy as np

from torchshards.common.errors import DataError
from torchshards.storage.reading import Json, read_array
from torchshards.text.tokenizers.base import Tokenizer
from torchshards.tokens.formats import prepared
from torchshards.tokens.formats.base import WIDTHS

_BLOCK_TOKENS = 1 << 22


def still_valid(tokenizer: Tokenizer, recipe: dict[str, Any], manifest: Json) -> dict[str, Any]:
    """The entries of a corpus's recipe that differ from `recipe`'s but gave the same tokens.

    With these in place of its own, `prepare` takes the corpus as finished, and can append to it.
    """
    saved = manifest.child("recipe").raw
    kept = {}
    if not recipe.get("bos") and not saved.get("bos"):  # then BOS is in no document
        kept["bos_id"] = saved.get("bos_id")
    if saved.get("tokenizer") != recipe["tokenizer"]:
        earlier, wrong_ids = tokenizer._earlier_fingerprint() or (None, set())
        # min_tokens may have dropped a document that control ids made too short.
        can_tell = saved.get("tokenizer") == earlier and not saved.get("min_tokens")
        if earlier is None or not can_tell or _text_may_hold(wrong_ids, manifest):
            return {}
        kept["tokenizer"] = earlier
    return kept


def _text_may_hold(ids: set[int], manifest: Json) -> bool:
    """Whether these ids occur other than as the BOS and EOS that were put around each document."""
    saved, dtype = manifest.child("recipe").raw, manifest.dtype("dtype")
    is_added = {"bos_id": saved.get("bos", False), "eos_id": saved.get("eos", True)}
    per_document = sum(saved.get(key) in ids for key, added in is_added.items() if added)
    for shard in manifest.children("shards") if ids else ():
        path, size = prepared.file_of(shard.child("tokens")), shard.count("num_tokens")
        expected, found = per_document * shard.count("num_documents"), 0
        for start in range(0, size, _BLOCK_TOKENS):
            count = min(_BLOCK_TOKENS, size - start)
            try:
                tokens = read_array(path, dtype, count, start * WIDTHS[dtype])
            except DataError:  # it cannot be vouched for, so it is tokenised again
                return True
            if (found := found + int(np.isin(tokens, list(ids)).sum())) > expected:
                return True
        if found != expected:
            return True
    return False
