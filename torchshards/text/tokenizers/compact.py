"""Compact vocabularies: a few thousand of GPT-2's tokens, with bytes for all the rest."""

import json
import re
from collections.abc import Callable, Iterable, Sequence
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from torchshards.common import arguments, fingerprint
from torchshards.common.errors import DataError
from torchshards.storage import paths
from torchshards.storage.atomic import write_atomically
from torchshards.storage.reading import Json
from torchshards.text.tokenizers.base import Encoded, Tokenizer
from torchshards.text.tokenizers.huggingface import HuggingFaceTokenizer

_RESERVED = ("<pad>", "<bos>", "<eos>", "<unk>")
_RESERVED_ENTRIES = [-1, -2, -3, -4]
_UNK_ID = 3
_GPT2_IDS = 50257
SMALLEST, LARGEST = len(_RESERVED) + 256, len(_RESERVED) + _GPT2_IDS

LoadGpt2 = Callable[[], HuggingFaceTokenizer]


def _gpt2_pieces(gpt2: HuggingFaceTokenizer) -> list[bytes]:
    """Each id's bytes. Its files write printable bytes as themselves, and the rest from U+0100."""
    printable = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
    others = [byte for byte in range(256) if byte not in printable]
    to_byte = {0x100 + place: byte for place, byte in enumerate(others)}
    tokens = sorted(gpt2._ids, key=gpt2._ids.__getitem__)
    return [token.translate(to_byte).encode("latin-1") for token in tokens]


def _stored_pieces(saved: Json, count: int) -> list[bytes]:
    stored = saved.texts("pieces_hex")
    if len(stored) != count or not all(re.fullmatch("([0-9a-fA-F]{2})*", text) for text in stored):
        raise DataError(f'{saved.path}: "pieces_hex" must give the bytes of each id. Restore it.')
    return list(map(bytes.fromhex, stored))


class CompactVocabulary(Tokenizer):
    """Get one from `build_vocabulary` or `load_tokenizer`.

    Ids 0 to 3 are PAD, BOS, EOS and UNK. `decode` stops at the first EOS and skips the other three.
    """

    _kind = "compact"
    pad_id, bos_id, eos_id = 0, 1, 2

    def __init__(
        self,
        compact_to_gpt2: list[int],
        source: str,
        load_gpt2: LoadGpt2,
        pieces: list[bytes] | None = None,
    ) -> None:
        self._table, self._source, self._load_gpt2 = compact_to_gpt2, source, load_gpt2
        self.vocab_size = len(compact_to_gpt2)
        self.name = f"compact-{self.vocab_size}"
        if pieces is not None:
            self._pieces = pieces

    @classmethod
    def _from_json(cls, saved: Json, load_gpt2: LoadGpt2) -> "CompactVocabulary":
        table = saved.raw["compact_to_gpt2"]
        if not (
            isinstance(table, list)
            and table[:4] == _RESERVED_ENTRIES
            and all(type(entry) is int and 0 <= entry < _GPT2_IDS for entry in table[4:])
            and len(set(table)) == len(table)
        ):
            raise DataError(
                f'{saved.path}: "compact_to_gpt2" must be -1, -2, -3, -4 and then distinct GPT-2 '
                "ids. Restore the file, or build the vocabulary again."
            )
        pieces = None if saved.raw.get("pieces_hex") is None else _stored_pieces(saved, len(table))
        return cls(table, str(saved.raw.get("source", "")), load_gpt2, pieces)

    @classmethod
    def _build(
        cls, samples: Iterable[NDArray[Any]], size: int, gpt2: HuggingFaceTokenizer, load: LoadGpt2
    ) -> "CompactVocabulary":
        """`samples` are GPT-2 ids, in the order of the text."""
        counts = np.zeros(_GPT2_IDS, np.int64)
        first_seen, seen = np.zeros(_GPT2_IDS, np.int64), 0
        for tokens in samples:
            fresh = np.flatnonzero(counts[tokens] == 0)
            ids, firsts = np.unique(tokens[fresh], return_index=True)
            first_seen[ids] = seen + fresh[firsts]
            counts += np.bincount(tokens, minlength=_GPT2_IDS)
            seen += len(tokens)
        # The sort is stable, so ids that never occur come last and in their own order.
        by_use = np.lexsort((first_seen, -counts)).tolist()
        id_of = {piece: number for number, piece in enumerate(_gpt2_pieces(gpt2))}
        chosen = dict.fromkeys([*(id_of[bytes([byte])] for byte in range(256)), *by_use])
        return cls([*_RESERVED_ENTRIES, *chosen][:size], "gpt2", load)

    @property
    def compact_to_gpt2(self) -> list[int]:
        """Each id's GPT-2 id; -1 to -4 for the reserved ones."""
        return list(self._table)

    def id_to_piece(self, token_id: int) -> str:
        """One id's text, such as " the" or "<eos>". A partial character is written as \\xNN."""
        number = arguments.integer("token_id", token_id, 0, self.vocab_size - 1)
        if number < len(_RESERVED):
            return _RESERVED[number]
        return self._pieces[number].decode(errors="backslashreplace")

    def save(self, path: paths.PathLike) -> None:
        """Writes JSON that `load_tokenizer` reads."""
        target = paths.absolute(path)
        target.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(target, json.dumps(self._saved()).encode())

    def _saved(self) -> dict[str, Any]:
        return {"source": self._source, "compact_to_gpt2": self._table}

    @cached_property
    def _gpt2(self) -> HuggingFaceTokenizer:
        return self._load_gpt2()

    @cached_property
    def _pieces(self) -> list[bytes]:
        pieces = _gpt2_pieces(self._gpt2)
        return [pieces[entry] if entry >= 0 else b"" for entry in self._table]

    @cached_property
    def _expansions(self) -> tuple[NDArray[np.uint32], NDArray[np.int64], NDArray[np.int64]]:
        """The compact ids of every GPT-2 id, end to end; where each one's start; how many."""
        pieces = _gpt2_pieces(self._gpt2)
        compact = {entry: number for number, entry in enumerate(self._table)}
        of_byte = {p[0]: compact.get(i, _UNK_ID) for i, p in enumerate(pieces) if len(p) == 1}
        lists = [
            [compact[number]] if number in compact else [of_byte[byte] for byte in piece]
            for number, piece in enumerate(pieces)
        ]
        sizes = np.array([len(ids) for ids in lists], np.int64)
        flat = np.array([i for ids in lists for i in ids], np.uint32)
        return flat, np.cumsum(sizes) - sizes, sizes

    def _prepare_for_bulk(self) -> None:
        self._gpt2._prepare_for_bulk()
        self._encode_batch([""])

    def _encode_batch(self, texts: Sequence[str]) -> Encoded:
        flat, starts, sizes = self._expansions
        tokens, lengths = self._gpt2._encode_batch(texts)
        counts = sizes[tokens]
        offsets = np.concatenate([[0], np.cumsum(counts)])
        index = np.repeat(starts[tokens] - offsets[:-1], counts) + np.arange(offsets[-1])
        return Encoded(flat[index], np.diff(offsets[np.cumsum(lengths)], prepend=0))

    def _decode(self, ids: list[int]) -> str:
        ids = ids[: ids.index(2)] if 2 in ids else ids
        pieces = (self._pieces[i] for i in ids if 0 <= i < self.vocab_size)
        return b"".join(pieces).decode(errors="replace")

    def _fingerprint(self) -> str:
        return fingerprint.of_json(self._table)

    def _stored(self) -> bytes:
        # With the pieces, decoding needs none of GPT-2's files.
        return json.dumps(self._saved() | {"pieces_hex": [p.hex() for p in self._pieces]}).encode()

    def __getstate__(self) -> dict[str, Any]:
        return {key: value for key, value in vars(self).items() if key != "_expansions"}
