"""The interface that each kind of tokenizer implements, behind the public `Tokenizer`."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from typing import Any, ClassVar, NamedTuple

import numpy as np
from numpy.typing import NDArray

from torchshards.common.errors import DataError

# The piece of an id that stands for no text. It is not UTF-8, so no search for text matches it.
NOT_TEXT = b"\xff"
_MOST_LISTED_IDS = 1 << 24


class NoSpellingError(DataError):
    """Nothing says which bytes some ids stand for."""


class Encoded(NamedTuple):
    """The tokens of several documents in one array, and the length of each document."""

    tokens: NDArray[Any]
    lengths: NDArray[np.int64]

    @classmethod
    def join(cls, documents: Iterable[Any]) -> "Encoded":
        arrays = list(documents)
        # NumPy takes an empty list for float64, which needs unsafe casting. The ids are in range.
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


class Correction(NamedTuple):
    """How a tokenizer differs from the one that the first release made from the same files."""

    former_fingerprint: str
    special_ids: set[int]  # The first release could wrongly give these ids for ordinary text.


class Backend(ABC):
    """Turns text into ids and back, with no BOS or EOS.

    The BOS, EOS and PAD ids belong to the `Tokenizer`, since a user can choose others. Tokenizers
    that differ only in those ids share one backend.
    """

    kind: ClassVar[str]  # A corpus's manifest stores this, to say how to read `stored_file`.
    # If this is false, the `Tokenizer` refuses ids outside its vocabulary before calling `decode`.
    decodes_any_id: ClassVar[bool] = False

    @abstractmethod
    def encode_batch(self, texts: Sequence[str]) -> Encoded:
        """Encodes on the calling thread. `texts` must hold no lone surrogates."""

    @abstractmethod
    def decode(self, ids: list[int], eos_id: int | None) -> str:
        """`eos_id` is the tokenizer's, which may be an id that the vocabulary has no text for."""

    @abstractmethod
    def fingerprint(self) -> str:
        """A hash that changes whenever the ids could. Corpora and stream states store it."""

    def pieces(self) -> list[bytes]:
        """The bytes that each id stands for in the middle of a text."""
        raise NoSpellingError(
            "a tokenizer object does not say which bytes its ids stand for, so text cannot be "
            "found or counted with it. Look for ids, or pass a tokenizer.json."
        )

    def encode_with_special_tokens(self, texts: Sequence[str]) -> Encoded:
        """Like `encode_batch`, but text that spells a special token gives its id."""
        raise DataError(
            "special_tokens=True needs a Hugging Face or tiktoken tokenizer. Leave it out, or "
            "give ids."
        )

    def prepare_for_bulk(self) -> None:  # noqa: B027
        """Sets up whatever makes large batches fast. Call it before forking any workers."""

    def correction(self) -> Correction | None:
        """None if the fingerprint is still the one that the first release gave."""
        return None

    def stored_file(self) -> bytes | None:
        """The file that is stored with a corpus, so that the corpus can be decoded offline."""
        return None


def repair_surrogates(text: str) -> str:
    """Replaces lone surrogates with U+FFFD. Text that has none is returned as the same object."""
    if not text.isascii():
        try:
            text.encode()
        except UnicodeEncodeError:
            return text.encode("utf-16-le", "surrogatepass").decode("utf-16-le", "replace")
    return text


def check_ids_can_be_listed(name: str, count: int) -> None:
    """A table by id has an entry for the unused ids too, so one stray id could take all memory."""
    if count > _MOST_LISTED_IDS:
        raise DataError(
            f"{name}: has the id {count - 1:,}, past the limit of {_MOST_LISTED_IDS:,} for "
            "searching text or counting its bytes. Check the tokenizer's file."
        )
