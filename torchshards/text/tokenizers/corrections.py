"""Decides whether a corpus from the first release holds the ids that it would be given today.

The first release let some tokenizers turn text such as "</s>" into a special id. Those tokenizers
now have another fingerprint, but a corpus that met no such text is still right.
"""

from typing import Any

import numpy as np

from torchshards.common.errors import DataError
from torchshards.storage import json_files
from torchshards.storage.reading import read_array
from torchshards.text.tokenizers.tokenizer import Tokenizer, backend_of
from torchshards.tokens.formats import prepared
from torchshards.tokens.formats.base import WIDTHS

_TOKENS_PER_READ = 1 << 22


def still_valid(
    tokenizer: Tokenizer, recipe: dict[str, Any], manifest: json_files.JsonFile
) -> dict[str, Any]:
    """The entries of a corpus's recipe that differ from `recipe`'s but gave the same tokens.

    With these in place of its own, `prepare` takes the corpus as finished, and can append to it.
    """
    saved = prepared.recipe_of(manifest)
    kept = {}
    if not recipe.get("bos") and not saved.get("bos"):  # BOS is then in no document.
        kept["bos_id"] = saved.get("bos_id")
    if saved.get("tokenizer") != recipe["tokenizer"]:
        correction = backend_of(tokenizer).correction()
        if correction is None or saved.get("tokenizer") != correction.former_fingerprint:
            return {}
        # min_tokens may have dropped a document that a wrong special id made too short.
        if saved.get("min_tokens") or _may_occur_in_text(correction.special_ids, manifest):
            return {}
        kept["tokenizer"] = correction.former_fingerprint
    return kept


def _may_occur_in_text(ids: set[int], manifest: json_files.JsonFile) -> bool:
    """Whether these ids occur other than as the BOS and EOS that were put around each document."""
    saved, contents = prepared.recipe_of(manifest), prepared.contents_of(manifest)
    is_added = {"bos_id": saved.get("bos", False), "eos_id": saved.get("eos", True)}
    per_document = sum(saved.get(key) in ids for key, added in is_added.items() if added)
    for shard in contents.shards if ids else ():
        path, size = prepared.path_of(manifest, shard["tokens"]), shard["num_tokens"]
        expected, found = per_document * shard["num_documents"], 0
        for start in range(0, size, _TOKENS_PER_READ):
            count = min(_TOKENS_PER_READ, size - start)
            try:
                tokens = read_array(path, contents.dtype, count, start * WIDTHS[contents.dtype])
            except DataError:  # A shard that cannot be checked is tokenised again.
                return True
            if (found := found + int(np.isin(tokens, list(ids)).sum())) > expected:
                return True
        if found != expected:
            return True
    return False
