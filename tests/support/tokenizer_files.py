"""Small tokenizer files, and real ones from the hub."""

import base64
import json
import os

import pytest

import torchshards as ts
from torchshards.text.tokenizers import hub

FLAGS = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized"], False)


def added(number, content, special=True, **flags):
    return {"id": number, "content": content, "special": special, **FLAGS, **flags}


def template(before=(), after=()):
    """A post-processor that puts these added tokens around every text."""

    def items(tokens):
        return [{"SpecialToken": {"id": token["content"], "type_id": 0}} for token in tokens]

    text, second = ({"Sequence": {"id": name, "type_id": 0}} for name in "AB")
    return {
        "type": "TemplateProcessing",
        "single": [*items(before), text, *items(after)],
        "pair": [text, second],
        "special_tokens": {
            t["content"]: {"id": t["content"], "ids": [t["id"]], "tokens": [t["content"]]}
            for t in [*before, *after]
        },
    }


def bpe(pieces, merges=(), **more):
    vocabulary = {piece: number for number, piece in enumerate(pieces)}
    return {"type": "BPE", "vocab": vocabulary, "merges": list(merges), **more}


def write_tokenizer(folder, model, added_tokens=(), *, config=None, tokens_map=None, **settings):
    folder.mkdir(exist_ok=True)
    steps = dict.fromkeys(["normalizer", "pre_tokenizer", "post_processor", "decoder"])
    definition = {"version": "1.0", "added_tokens": list(added_tokens), **steps, **settings}
    contents = {
        "tokenizer.json": definition | {"model": model},
        "tokenizer_config.json": config and {"tokenizer_class": "PreTrainedTokenizerFast"} | config,
        "special_tokens_map.json": tokens_map,
    }
    for name, content in contents.items():
        if content:
            (folder / name).write_text(json.dumps(content))
    return folder


def write_ranks(path, longer_pieces=()):
    pieces = [*(bytes([byte]) for byte in range(256)), *longer_pieces]
    lines = (b"%s %d\n" % (base64.b64encode(piece), rank) for rank, piece in enumerate(pieces))
    path.write_bytes(b"".join(lines))
    return path


def hub_file(name, filename="tokenizer.json"):
    try:
        return hub.require(name, filename)
    except ts.DataError as error:
        if os.environ.get("CI"):
            raise
        pytest.skip(f"{name} is not available: {error}")


def by_transformers(source):
    """The reference, or None under tokenizers 1.x, which transformers refuses."""
    import tokenizers

    if not tokenizers.__version__.startswith("0."):
        return None
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained(source)
