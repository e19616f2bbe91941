"""The public `Tokenizer`, and the functions through which the package uses one."""

import copy
import copyreg
from collections.abc import Container
from typing import Any

from torchshards.common import arguments
from torchshards.common.errors import warn
from torchshards.text.tokenizers.base import Backend, repair_surrogates
from torchshards.text.tokenizers.special import Doubt, Matters, Role, SpecialIds


class Tokenizer:
    """Text to ids and back. Get one from `load_tokenizer`.

    Text stays text: `"<|endoftext|>"` inside a document is encoded as ordinary characters.

    Attributes:
        name: what messages and manifests call it.
        vocab_size: one more than the highest id, added tokens included.
        bos_id, eos_id, pad_id: None where the tokenizer has none.
    """

    name: str
    vocab_size: int
    bos_id: int | None = None
    eos_id: int | None = None
    pad_id: int | None = None
    _doubts: tuple[Doubt, ...] = ()

    def __init__(self, backend: Backend | None = None) -> None:
        if backend is None:
            raise TypeError("get a Tokenizer from ts.load_tokenizer")
        self._backend = backend

    def encode(self, text: str, bos: bool = False, eos: bool = False) -> list[int]:
        """The ids of `text`. With `bos` and `eos`, those ids go before and after them."""
        if not isinstance(text, str):
            raise TypeError(f"encode takes one str, not {type(text).__name__}")
        before, after = ids_to_add(self, bos, eos)
        ids: list[int] = self._backend.encode_batch([repair_surrogates(text)]).tokens.tolist()
        return ([] if before is None else [before]) + ids + ([] if after is None else [after])

    def decode(self, ids: Any) -> str:
        """The text of `ids`, which is a list, an array or a tensor."""
        numbers = [int(i) for i in (ids.tolist() if hasattr(ids, "tolist") else ids)]
        if not self._backend.decodes_any_id and (
            bad := [i for i in numbers if not 0 <= i < self.vocab_size]
        ):
            raise ValueError(f"{bad[0]} is not an id of {self.name}, which has {self.vocab_size:,}")
        return self._backend.decode(numbers, self.eos_id)

    def __repr__(self) -> str:
        return f"<Tokenizer {self.name}: {self.vocab_size:,} ids>"

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._backend,), vars(self)

    def __reduce_for_hash__(self) -> tuple[Any, ...]:
        """What `fingerprint.of_object` hashes in place of this object's pickle.

        A user's filter or tokenizer object may hold a `Tokenizer`, and corpora and stream states
        store the hash of that filter or object. So this is the first release's pickle, byte for
        byte. It consists of the subclass's name and its `__hashed_state__`.
        """
        return copyreg.__newobj__, (type(self),), self.__hashed_state__()  # type: ignore[attr-defined]

    def __hashed_state__(self) -> dict[str, Any]:
        """The keys and their order are part of stored hashes, so they must never change."""
        return {key: value for key, value in vars(self).items() if not key.startswith("_")}


def backend_of(tokenizer: Tokenizer) -> Backend:
    return tokenizer._backend


def set_special_ids(tokenizer: Tokenizer, special: SpecialIds) -> None:
    for role, number in special.ids.items():
        setattr(tokenizer, f"{role.value}_id", number)
    tokenizer._doubts = special.doubts


def with_ids(tokenizer: Tokenizer, bos_id: int | None, eos_id: int | None) -> Tokenizer:
    """A copy with the ids that the user chose. No warning will question those ids."""
    chosen = copy.copy(tokenizer)
    chosen.bos_id = tokenizer.bos_id if bos_id is None else arguments.token_id("bos_id", bos_id)
    chosen.eos_id = tokenizer.eos_id if eos_id is None else arguments.token_id("eos_id", eos_id)
    given = {Role.BOS: bos_id, Role.EOS: eos_id}
    chosen._doubts = tuple(doubt for doubt in tokenizer._doubts if given[doubt.role] is None)
    return chosen


def ids_to_add(tokenizer: Tokenizer, bos: bool, eos: bool) -> tuple[int | None, int | None]:
    """The ids to put before and after each text. It is an error to ask for one that is unknown."""
    if bos and tokenizer.bos_id is None:
        raise _unknown_id(tokenizer, Role.BOS)
    if eos and tokenizer.eos_id is None:
        raise _unknown_id(tokenizer, Role.EOS)
    return tokenizer.bos_id if bos else None, tokenizer.eos_id if eos else None


def _unknown_id(tokenizer: Tokenizer, role: Role) -> ValueError:
    why = "".join(
        f": {doubt.message}"
        for doubt in tokenizer._doubts
        if doubt.role is role and doubt.matters is Matters.IF_UNKNOWN
    )
    return ValueError(
        f"the tokenizer {tokenizer.name} has no known {role.name} id{why}. "
        f"Pass {role.value}_id= with it, or {role.value}=False."
    )


def warn_of_choices(
    tokenizer: Tokenizer, *, bos: bool, eos: bool, given: Container[str] = ()
) -> None:
    """Warns if adding or leaving out BOS and EOS may not be what the model expects.

    `bos` and `eos` say whether each will be added. `given` holds the names of the options that the
    user passed, because an explicit bos=False is a choice and needs no warning.
    """
    is_added = {Role.BOS: bos, Role.EOS: eos}
    for doubt in tokenizer._doubts:
        if is_added[doubt.role]:
            applies = doubt.matters is Matters.IF_ADDED
        else:
            applies = doubt.matters is Matters.IF_LEFT_OUT and doubt.role.value not in given
        if applies:
            warn(f"{tokenizer.name}: {doubt.message}")
