"""Parses and edits the content of a tokenizer.json."""

import json
import re
from collections.abc import Iterable
from typing import Any

from torchshards.common.arguments import MAX_TOKEN_ID
from torchshards.common.errors import DataError

_DEFAULT_FLAGS = {"single_word": False, "lstrip": False, "rstrip": False, "normalized": False}


def looks_like_markup(token: str) -> bool:
    """True for "</s>" and "[SEP]", but not for "!" or "###", which also occur in ordinary text."""
    return bool(re.fullmatch(r"<.*\w.*>|\[.*\w.*\]", token))


class Definition:
    """A parsed tokenizer.json.

    Attributes:
        original: the bytes that were parsed.
        settings: the JSON as a dict, with any edits. It is not converted to a schema, because the
            keys that are not read here must reach the `tokenizers` library as they are.
        model_ids: the ids of the model's own vocabulary, without the added tokens.
        added: the entries of "added_tokens", by their text.
        ids: the id that the `tokenizers` library gives each token, added ones included.
        prefix, suffix: the tokens that the post-processor puts around every text.
    """

    def __init__(self, name: str, data: bytes) -> None:
        self.original = data
        try:
            self._parse(data)
        except (ValueError, KeyError, TypeError, IndexError, AttributeError) as error:
            raise DataError(
                f"{name}: is not a tokenizer.json ({error!r:.200}). Check the path."
            ) from None

    def _parse(self, data: bytes) -> None:
        import orjson

        self.settings: dict[str, Any] = orjson.loads(data)
        vocabulary = self.settings["model"]["vocab"]
        # Older files have no model.type, but only a Unigram vocabulary is a list.
        self.is_unigram = isinstance(vocabulary, list)
        self.model_ids: dict[str, int] = (
            {entry[0]: number for number, entry in enumerate(vocabulary)}
            if self.is_unigram
            else vocabulary
        )
        self.ids = dict(self.model_ids)
        self._next_id = len(vocabulary)
        self.added: dict[str, dict[str, Any]] = {}
        for entry in self.settings.get("added_tokens") or []:
            self._register(entry)
        self.prefix, self.suffix = _tokens_around(self.settings.get("post_processor"))
        if not all(isinstance(token, str) for token in self.prefix + self.suffix):
            raise TypeError("the tokens of its post-processor must be strings")
        every_id = self._every_id()
        if set(map(type, every_id)) != {int} or min(every_id) < 0 or max(every_id) > MAX_TOKEN_ID:
            raise ValueError(f"its ids must be integers from 0 to {MAX_TOKEN_ID}")

    def _register(self, entry: dict[str, Any]) -> None:
        """Like the library, this numbers added tokens in order and ignores the ids they state."""
        token = entry["content"]
        self.added[token] = entry
        if token and token not in self.ids:
            self.ids[token], self._next_id = self._next_id, self._next_id + 1

    def _every_id(self) -> list[int]:
        return [*self.ids.values(), *(entry["id"] for entry in self.added.values())]

    @property
    def vocab_size(self) -> int:
        return max(self._every_id()) + 1

    @property
    def specials(self) -> list[str]:
        return [token for token, entry in self.added.items() if token and entry.get("special")]

    @property
    def is_byte_level(self) -> bool:
        return '"ByteLevel"' in json.dumps(self.settings.get("pre_tokenizer"))

    def to_bytes(self) -> bytes:
        """These bytes can become a tokenizer's fingerprint, so their formatting must not change."""
        import orjson

        return orjson.dumps(self.settings)

    def add(self, token: str, stated_id: int, flags: dict[str, Any]) -> None:
        entry = {"id": stated_id, "content": token}
        defaults = _DEFAULT_FLAGS | {"normalized": not flags.get("special"), "special": False}
        entry |= {key: bool(flags.get(key, default)) for key, default in defaults.items()}
        self.settings["added_tokens"] = [*(self.settings.get("added_tokens") or []), entry]
        self._register(entry)

    def specials_in_model(self) -> list[str]:
        """The special tokens in the model's own vocabulary that it might make out of text."""
        model = self.settings["model"]
        held = [token for token in self.specials if token in self.model_ids]
        if self.is_unigram:
            return held
        held = list(filter(looks_like_markup, held))
        if held and "merges" in model and not model.get("ignore_merges"):
            merged = {"".join(_parts(merge)) for merge in model["merges"]}
            return [token for token in held if token in merged]
        return [token for token in held if token != model.get("unk_token")]

    def hide(self, tokens: Iterable[str]) -> None:
        """Renames these tokens with Unicode noncharacters, so that no text gives their ids."""
        model = self.settings["model"]
        hidden = set(tokens)
        for token in hidden:
            number = self.model_ids[token]
            self.added[token]["content"] = unspellable = f"\U0010fffe{number}\U0010ffff"
            if self.is_unigram:
                model["vocab"][number][0] = unspellable
            else:
                model["vocab"][unspellable] = model["vocab"].pop(token)
            if model.get("unk_token") == token:
                model["unk_token"] = unspellable
        if hidden and "merges" in model:
            model["merges"] = [
                merge
                for merge in model["merges"]
                if hidden.isdisjoint([*_parts(merge), "".join(_parts(merge))])
            ]


def _parts(merge: str | list[str]) -> list[str]:
    return merge.split(" ") if isinstance(merge, str) else merge


def _tokens_around(processor: Any) -> tuple[list[str], list[str]]:
    """The tokens that a post-processor puts before and after every text."""
    prefix: list[str] = []
    suffix: list[str] = []
    waiting = [processor] if processor else []
    while waiting:
        step = waiting.pop(0)
        waiting[:0] = step.get("processors", [])
        if "cls" in step and "sep" in step:  # BertProcessing and RobertaProcessing
            prefix, suffix = [step["cls"][0], *prefix], [*suffix, step["sep"][0]]
        elif "single" in step:  # TemplateProcessing
            before: list[str] = []
            after: list[str] = []
            side = before
            for item in step["single"]:
                if "Sequence" in item:
                    side = after
                else:
                    side += step["special_tokens"][item["SpecialToken"]["id"]]["tokens"]
            prefix, suffix = before + prefix, suffix + after
    return prefix, suffix
