"""Makes a corpus's recipe and manifest. docs/formats.md describes the manifest's keys."""

import hashlib
from collections import Counter
from typing import Any

from torchshards.storage.json_files import JsonFile
from torchshards.text.encoder import COUNTS, UNTRAINED, Encoder
from torchshards.text.prepare.entries import (
    Recipe,
    TaskResult,
    count_documents,
    first_call_tasks,
    shards_of,
)
from torchshards.text.prepare.folder import file_entry
from torchshards.text.tokenizers.tokenizer import backend_of
from torchshards.tokens.formats import prepared

# Raise this when the same inputs and options would give other tokens, so that corpora are rebuilt.
_RECIPE_VERSION = 1


def make_recipe(encoder: Encoder, eos_id: int | None) -> Recipe:
    tokenizer = encoder.tokenizer
    return {
        "version": _RECIPE_VERSION,
        "tokenizer": tokenizer and backend_of(tokenizer).fingerprint(),
        "bos_id": tokenizer and tokenizer.bos_id,
        "eos_id": eos_id,
        "dtype": encoder.dtype,
        **encoder.options.identity(),
        **({"chat_template": encoder.template.fingerprint} if encoder.template else {}),
    }


def total_counts(tasks: list[TaskResult]) -> Counter[str]:
    """How many documents the tasks skipped or repaired, by the reason."""
    counts: Counter[str] = Counter()
    for task in tasks:
        counts.update(task["summary"])
    return counts


def make_manifest(
    encoder: Encoder,
    recipe: Recipe,
    tasks: list[TaskResult],
    *,
    files: dict[str, bytes],
    ignored_files: int,
    base: JsonFile | None,
) -> dict[str, Any]:
    """The content of manifest.json.

    Args:
        tasks: all of the corpus's tasks, including those of `base`.
        files: the content of the files other than shards, by their keys in `prepared.SUFFIXES`.
        ignored_files: how many files this call ignored.
        base: the manifest of the corpus that is being appended to, if there is one.
    """
    shards, counts, tokenizer = shards_of(tasks), total_counts(tasks), encoder.tokenizer
    earlier = prepared.contents_of(base) if base else None
    ignored_files += earlier.summary.get("ignored_files", 0) if earlier else 0
    entries = {
        stem: file_entry(stem, hashlib.sha256(data).hexdigest(), prepared.SUFFIXES[stem])
        for stem, data in files.items()
    }
    # The size must still cover the ids that were written before an append.
    least_vocab_size = earlier.tokenizer.vocab_size if earlier and earlier.tokenizer else 0
    has_masks = any("loss_mask" in shard for shard in shards)
    counted = (*COUNTS, UNTRAINED) if has_masks or counts[UNTRAINED] else COUNTS
    return {
        "format": prepared.FORMAT,
        "version": prepared.VERSION_WITH_MASKS if has_masks else prepared.VERSION,
        "dtype": encoder.dtype,
        "num_tokens": sum(shard["num_tokens"] for shard in shards),
        "num_documents": count_documents(shards),
        "bos_id": tokenizer and tokenizer.bos_id,
        "eos_id": recipe["eos_id"],
        "pad_id": tokenizer and tokenizer.pad_id,
        "tokenizer": tokenizer
        and {
            "name": tokenizer.name,
            "kind": backend_of(tokenizer).kind,
            "vocab_size": max(tokenizer.vocab_size, least_vocab_size),
            **({"file": entries["tokenizer"]} if "tokenizer" in entries else {}),
        },
        "summary": {key: counts[key] for key in counted} | {"ignored_files": ignored_files},
        "recipe": prepared.recipe_of(base) if base else recipe,
        "inputs": entries["inputs"],
        "shards": shards,
        "tasks": [{**task, "shards": len(task["shards"])} for task in tasks],
        "first_call_tasks": first_call_tasks(base) if base else len(tasks),
    }
