"""Compact vocabularies: a few thousand of GPT-2's tokens, with single bytes for all other text."""

import json
import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, cast

import numpy as np
from numpy.typing import NDArray

from torchshards.common import arguments, fingerprint
from torchshards.common.errors import DataError
from torchshards.storage import json_files, paths
from torchshards.storage.atomic import write_atomically
from torchshards.text.tokenizers import huggingface
from torchshards.text.tokenizers.base import NOT_TEXT, Backend, Encoded
from torchshards.text.tokenizers.pieces import BYTE_OF_CHARACTER
from torchshards.text.tokenizers.tokenizer import Tokenizer, backend_of

_RESERVED = ("<pad>", "<bos>", "<eos>", "<unk>")
_RESERVED_ENTRIES = [-1, -2, -3, -4]
_EOS_ID, _UNK_ID = 2, 3
_GPT2_IDS = 50257
SMALLEST, LARGEST = len(_RESERVED) + 256, len(_RESERVED) + _GPT2_IDS


class CompactBackend(Backend):
    """Encodes with GPT-2, and spells out in bytes each token that the vocabulary lacks."""

    kind = "compact"
    decodes_any_id = True

    def __init__(
        self,
        compact_to_gpt2: list[int],
        origin: str,
        load_gpt2: Callable[[], Tokenizer],
        stored_bytes: list[bytes] | None,
    ) -> None:
        """With `stored_bytes`, the bytes of each id, decoding does not have to load GPT-2."""
        self.compact_to_gpt2, self.origin = compact_to_gpt2, origin
        self.load_gpt2, self.stored_bytes = load_gpt2, stored_bytes

    @cached_property
    def gpt2(self) -> Tokenizer:
        return self.load_gpt2()

    @cached_property
    def token_bytes(self) -> list[bytes]:
        if self.stored_bytes is not None:
            return self.stored_bytes
        of_gpt2 = _gpt2_token_bytes(self.gpt2)
        return [of_gpt2[entry] if entry >= 0 else b"" for entry in self.compact_to_gpt2]

    @cached_property
    def _expansions(self) -> tuple[NDArray[np.uint32], NDArray[np.int64], NDArray[np.int64]]:
        """The compact ids of all GPT-2 ids in one array, and each GPT-2 id's start and count."""
        tokens = _gpt2_token_bytes(self.gpt2)
        compact = {entry: number for number, entry in enumerate(self.compact_to_gpt2)}
        of_byte = {t[0]: compact.get(i, _UNK_ID) for i, t in enumerate(tokens) if len(t) == 1}
        lists = [
            [compact[number]] if number in compact else [of_byte[byte] for byte in token]
            for number, token in enumerate(tokens)
        ]
        sizes = np.array([len(ids) for ids in lists], np.int64)
        flat = np.array([i for ids in lists for i in ids], np.uint32)
        return flat, np.cumsum(sizes) - sizes, sizes

    def prepare_for_bulk(self) -> None:
        backend_of(self.gpt2).prepare_for_bulk()
        self.encode_batch([""])  # Builds the expansions, so that forked workers share them.

    def encode_batch(self, texts: Sequence[str]) -> Encoded:
        flat, starts, sizes = self._expansions
        tokens, lengths = backend_of(self.gpt2).encode_batch(texts)
        counts = sizes[tokens]
        offsets = np.concatenate([[0], np.cumsum(counts)])
        index = np.repeat(starts[tokens] - offsets[:-1], counts) + np.arange(offsets[-1])
        return Encoded(flat[index], np.diff(offsets[np.cumsum(lengths)], prepend=0))

    def decode(self, ids: list[int], eos_id: int | None) -> str:
        ids = ids[: ids.index(_EOS_ID)] if _EOS_ID in ids else ids
        tokens = (self.token_bytes[i] for i in ids if 0 <= i < len(self.compact_to_gpt2))
        return b"".join(tokens).decode(errors="replace")

    def pieces(self) -> list[bytes]:
        return [piece or NOT_TEXT for piece in self.token_bytes]

    def fingerprint(self) -> str:
        return fingerprint.of_json(self.compact_to_gpt2)

    def as_json(self) -> dict[str, Any]:
        return {"source": self.origin, "compact_to_gpt2": self.compact_to_gpt2}

    def stored_file(self) -> bytes:
        in_hex = [token.hex() for token in self.token_bytes]
        return json.dumps(self.as_json() | {"pieces_hex": in_hex}).encode()

    def __reduce__(self) -> tuple[Any, ...]:
        # If GPT-2 is loaded, it goes along, so that the other process needs no hub.
        loaded = {"gpt2": self.gpt2} if "gpt2" in vars(self) else None
        given = (self.compact_to_gpt2, self.origin, self.load_gpt2, self.stored_bytes)
        return CompactBackend, given, loaded


class CompactVocabulary(Tokenizer):
    """A small subset of GPT-2's tokens. Get one from `build_vocabulary` or `load_tokenizer`.

    Ids 0 to 3 are PAD, BOS, EOS and UNK. `decode` stops at the first EOS and skips the other three.
    """

    pad_id, bos_id, eos_id = 0, 1, _EOS_ID

    def __init__(
        self,
        compact_to_gpt2: list[int],
        source: str,
        load_gpt2: Callable[[], Tokenizer],
        pieces: list[bytes] | None = None,
    ) -> None:
        self._compact = CompactBackend(compact_to_gpt2, source, load_gpt2, pieces)
        super().__init__(self._compact)
        self.vocab_size = len(compact_to_gpt2)
        self.name = f"compact-{self.vocab_size}"

    @property
    def compact_to_gpt2(self) -> list[int]:
        """Each id's GPT-2 id; -1 to -4 for the reserved ones."""
        return list(self._compact.compact_to_gpt2)

    def id_to_piece(self, token_id: int) -> str:
        """The text of `token_id`, such as " the" or "<eos>". A partial character is \\xNN."""
        number = arguments.integer("token_id", token_id, 0, self.vocab_size - 1)
        if number < len(_RESERVED):
            return _RESERVED[number]
        return self._compact.token_bytes[number].decode(errors="backslashreplace")

    def save(self, path: paths.PathLike) -> None:
        """Writes JSON to `path` that `load_tokenizer` reads."""
        target = paths.absolute(path)
        target.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(target, json.dumps(self._compact.as_json()).encode())

    def __reduce__(self) -> tuple[Any, ...]:
        compact = self._compact
        return type(self), (compact.compact_to_gpt2, compact.origin, compact.load_gpt2), vars(self)

    def __hashed_state__(self) -> dict[str, Any]:
        compact = self._compact
        state = {
            "_table": compact.compact_to_gpt2,
            "_source": compact.origin,
            "_load_gpt2": compact.load_gpt2,
            "vocab_size": self.vocab_size,
            "name": self.name,
        }
        if compact.stored_bytes is not None:
            state["_pieces"] = compact.stored_bytes
        state |= super().__hashed_state__()
        # The first release also pickled whatever had been loaded by then.
        for key, attribute in (("_gpt2", "gpt2"), ("_pieces", "token_bytes")):
            if attribute in vars(compact):
                state[key] = getattr(compact, attribute)
        return state


@dataclass
class _VocabularyFile:
    compact_to_gpt2: list[int]
    source: Any = ""
    pieces_hex: list[str] | None = None


def from_json(file: json_files.JsonFile) -> CompactVocabulary:
    saved = json_files.decode(file.path, file.content, _VocabularyFile)
    table, token_bytes = saved.compact_to_gpt2, None
    if not (
        table[:4] == _RESERVED_ENTRIES
        and all(0 <= entry < _GPT2_IDS for entry in table[4:])
        and len(set(table)) == len(table)
    ):
        raise DataError(
            f'{file.path}: "compact_to_gpt2" must be -1, -2, -3, -4 and then distinct GPT-2 '
            "ids. Restore the file, or build the vocabulary again."
        )
    if (in_hex := saved.pieces_hex) is not None:
        is_hex = all(re.fullmatch("([0-9a-fA-F]{2})*", text) for text in in_hex)
        if len(in_hex) != len(table) or not is_hex:
            raise DataError(
                f'{file.path}: "pieces_hex" must give the bytes of each id. Restore it.'
            )
        token_bytes = list(map(bytes.fromhex, in_hex))
    return CompactVocabulary(table, str(saved.source), huggingface.load_gpt2, token_bytes)


def from_samples(samples: Iterable[NDArray[Any]], size: int, gpt2: Tokenizer) -> CompactVocabulary:
    """Keeps the most frequent of the GPT-2 ids in `samples`. A tie goes to the one seen first."""
    counts = np.zeros(_GPT2_IDS, np.int64)
    first_seen, seen = np.zeros(_GPT2_IDS, np.int64), 0
    for tokens in samples:
        fresh = np.flatnonzero(counts[tokens] == 0)
        ids, firsts = np.unique(tokens[fresh], return_index=True)
        first_seen[ids] = seen + fresh[firsts]
        counts += np.bincount(tokens, minlength=_GPT2_IDS)
        seen += len(tokens)
    # The sort is stable, so ids that never occur come last, in ascending order.
    by_use = np.lexsort((first_seen, -counts)).tolist()
    id_of = {token: number for number, token in enumerate(_gpt2_token_bytes(gpt2))}
    chosen = dict.fromkeys([*(id_of[bytes([byte])] for byte in range(256)), *by_use])
    return CompactVocabulary([*_RESERVED_ENTRIES, *chosen][:size], "gpt2", huggingface.load_gpt2)


def _gpt2_token_bytes(gpt2: Tokenizer) -> list[bytes]:
    """The bytes of each GPT-2 id, end-of-text included."""
    ids = cast(huggingface.HuggingFaceBackend, backend_of(gpt2)).ids
    return [
        bytes(map(BYTE_OF_CHARACTER.__getitem__, token))
        for token in sorted(ids, key=ids.__getitem__)
    ]
