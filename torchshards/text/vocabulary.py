"""Builds a compact vocabulary from sample text."""

from typing import Any

from torchshards.common import arguments
from torchshards.common.errors import DataError
from torchshards.text.encoder import Encoder, bundles, warn_of_repairs
from torchshards.text.read.inputs import chunks_of, resolve
from torchshards.text.read.options import TextOptions
from torchshards.text.tokenizers.compact import LARGEST, SMALLEST, CompactVocabulary, from_samples
from torchshards.text.tokenizers.huggingface import load_gpt2
from torchshards.text.workers import Workers


def build_vocabulary(
    inputs: Any, size: int, *, max_documents: int = 50_000, **text_options: Any
) -> CompactVocabulary:
    """A tokenizer of `size` ids, for the text of `inputs`.

    It has 4 reserved ids, the 256 bytes, and the GPT-2 tokens that are most frequent in the first
    `max_documents` documents. Any text round-trips, through the bytes. `inputs` and `text_options`
    are as for `prepare`.
    """
    size = arguments.integer("size", size, SMALLEST, LARGEST)
    limit = arguments.integer("max_documents", max_documents, 1)
    options = TextOptions.of(text_options | {"bos": False, "eos": False})
    found, gpt2 = resolve(inputs, options), load_gpt2()
    workers = Workers(Encoder.of(gpt2, options), 1)
    workers.start()
    chunks = (chunk for entry in found.entries for chunk in chunks_of(entry, options))
    results = list(workers.encode(bundles(chunks), limit))
    warn_of_repairs(found.name, sum(counts["repaired"] for _, counts in results))
    samples = [documents.encoded.tokens for documents, _ in results]
    if not any(map(len, samples)):
        raise DataError(f"{found.name}: gave no documents. Check text_field= and any filter.")
    return from_samples(samples, size, gpt2)
