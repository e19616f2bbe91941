"""The one interface that every tokenizer has."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray


class Encoded(NamedTuple):
    """Documents end to end."""

    tokens: NDArray[Any]
    lengths: NDArray[np.int64]

    @classmethod
    def join(cls, documents: Iterable[Any]) -> "Encoded":
        arrays = list(documents)
        # Unsafe casting, since an empty list counts as float64. The ids have been checked.
        tokens = np.concatenate([[], *arrays], dtype=np.uint32, casting="unsafe")
        return cls(tokens, np.fromiter(map(len, arrays), np.int64, len(arrays)))

    def split(self) -> list[NDArray[Any]]:
        return np.split(self.tokens, np.cumsum(self.lengths))[:-1]

    def select(self, keep: NDArray[np.bool_]) -> "Encoded":
        if keep.all():
            return self
        return Encoded(self.tokens[np.repeat(keep, self.lengths)], self.lengths[keep])

    def slice(self, first: int, stop: int | None = None) -> "Encoded":
        lengths = self.lengths[first:stop]
        return Encoded(self.tokens[self.lengths[:first].sum() :][: lengths.sum()], lengths)


class Doubt(NamedTuple):
    """Why the BOS or EOS that was found may not be the one to use."""

    role: str  # "bos" or "eos"
    if_added: bool | None  # it matters if the id is added, or is not; None says why there is no id
    message: str


class Tokenizer(ABC):
    """Text to ids and back. Get one from `load_tokenizer`.

    Text stays text: "<|endoftext|>" inside a document is encoded as ordinary characters.

    Attributes:
        vocab_size: one more than the highest id, added tokens included.
        bos_id, eos_id, pad_id: None where the tokenizer has none.
    """

    name: str
    vocab_size: int
    bos_id: int | None = None
    eos_id: int | None = None
    pad_id: int | None = None
    _kind: str  # says how to read what `_stored` gives
    _doubts: tuple[Doubt, ...] = ()

    def encode(self, text: str, bos: bool = False, eos: bool = False) -> list[int]:
        if not isinstance(text, str):
            raise TypeError(f"encode takes one str, not {type(text).__name__}")
        before, after = self._markers(bos, eos)
        ids: list[int] = self._encode_batch([repair_surrogates(text)]).tokens.tolist()
        return ([] if before is None else [before]) + ids + ([] if after is None else [after])

    def decode(self, ids: Any) -> str:
        """`ids` is a list, an array or a tensor."""
        return self._decode([int(i) for i in (ids.tolist() if hasattr(ids, "tolist") else ids)])

    def __repr__(self) -> str:
        return f"<Tokenizer {self.name}: {self.vocab_size:,} ids>"

    def _markers(self, bos: bool, eos: bool) -> tuple[int | None, int | None]:
        for wanted, marker, which in ((bos, self.bos_id, "bos"), (eos, self.eos_id, "eos")):
            if wanted and marker is None:
                why = "".join(f": {d.message}" for d in self._doubts if d[:2] == (which, None))
                raise ValueError(
                    f"the tokenizer {self.name} has no known {which.upper()} id{why}. "
                    f"Pass {which}_id= with it, or {which}=False."
                )
        return self.bos_id if bos else None, self.eos_id if eos else None

    def _check_ids(self, ids: list[int]) -> None:
        if bad := [i for i in ids if not 0 <= i < self.vocab_size]:
            raise ValueError(f"{bad[0]} is not an id of {self.name}, which has {self.vocab_size:,}")

    def _prepare_for_bulk(self) -> None:  # noqa: B027
        """Sets up whatever makes large batches fast. Runs before workers are forked."""

    @abstractmethod
    def _encode_batch(self, texts: Sequence[str]) -> Encoded:
        """Plain ids with no BOS or EOS, on the calling thread. `texts` hold no lone surrogates."""

    @abstractmethod
    def _decode(self, ids: list[int]) -> str: ...

    @abstractmethod
    def _fingerprint(self) -> str:
        """Changes whenever the ids could."""

    def _earlier_fingerprint(self) -> tuple[str, set[int]] | None:
        """For a tokenizer whose ids were corrected: the fingerprint that it had before, and the
        only ids that it could wrongly give for text."""
        return None

    def _stored(self) -> bytes | None:
        """The file that lets a corpus be decoded offline."""
        return None


def repair_surrogates(text: str) -> str:
    """`text` itself, unless it holds lone surrogates: those become U+FFFD."""
    if not text.isascii():
        try:
            text.encode()
        except UnicodeEncodeError:
            return text.encode("utf-16-le", "surrogatepass").decode("utf-16-le", "replace")
    return text
