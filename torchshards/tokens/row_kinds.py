"""The kinds of rows that a corpus can give: windows, and shuffled, padded and packed documents.

A new kind is a subclass of `RowKind`, listed in `KINDS`. The arguments of its constructor are its
options, under the names that users give them in Python and in mixture files. Their types in those
files are listed in loading/mixture_schema.py.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from typing import Any, ClassVar

from torchshards import _C
from torchshards.common import arguments
from torchshards.common.errors import DataError, warn
from torchshards.tokens.tables import RowRule
from torchshards.tokens.view import CorpusView

MAX_LENGTH = 2**24
_UNUSED_SHARE_TO_WARN_OF = 0.01


class RowKind(ABC):
    """One way to make rows of a corpus's tokens, with its options."""

    # Saved states hold the name, and the options that decide which tokens a row number stands for.
    # The options are attributes of the same names. None of these names may change.
    name: ClassVar[str]
    identifying_options: ClassVar[tuple[str, ...]] = ()
    needs_documents: ClassVar[bool] = True  # whether its rows depend on every document's length
    shuffles_documents: ClassVar[bool] = False  # see RowSource.shuffles_documents
    cache_remark: ClassVar[str] = ""  # see CacheUse.remark
    pad_id: int | None = None  # None leaves the choice to the corpus
    trim_to_multiple: int | None = None
    pad_to_multiple: int | None = None
    # An EvalLoader sets it, so that a document that is split into rows loses no target.
    predicts_across_splits = False
    keep_eos = True  # whether a truncated document still ends with its end-of-text id
    # If a row number stands for something else in each epoch, a sentence on how to avoid that.
    change_between_epochs: str | None = None

    @abstractmethod
    def native_rows(
        self, view: CorpusView, length: int, pad_id: int, with_index: bool = False
    ) -> _C.Rows:
        """With `with_index`, the rows find documents without reading tokens."""

    @abstractmethod
    def check(self, view: CorpusView, length: int, rows: _C.Rows) -> None:
        """Raises if there are no rows, and may warn of tokens that they leave out."""

    def stored_options(self) -> dict[str, Any]:
        """Later options are left out at their defaults, as in states from before they existed."""
        options = {option: getattr(self, option) for option in self.identifying_options}
        if self.keep_eos:
            options.pop("keep_eos", None)
        return {option: value for option, value in options.items() if value is not None}


class Windows(RowKind):
    name = "windows"
    identifying_options = ("across_files",)
    needs_documents = False

    def __init__(self, *, across_files: bool = False) -> None:
        self.across_files = arguments.flag("across_files", across_files)

    def native_rows(
        self, view: CorpusView, length: int, pad_id: int, with_index: bool = False
    ) -> _C.Rows:
        return _C.windows(
            view.indexed if with_index else view.native, length, pad_id, self.across_files
        )

    def check(self, view: CorpusView, length: int, rows: _C.Rows) -> None:
        joining_helps = (
            not (self.across_files or view.is_selection) and view.num_tokens // length > rows.size
        )
        way_out = "Use a shorter length" + (", or across_files=True." if joining_helps else ".")
        if not rows.size:
            raise DataError(
                f"{view.name}: no file holds a window of {length:,} tokens "
                f"({view.num_tokens:,} in all). {way_out}"
            )
        unused = view.num_tokens - rows.num_tokens
        if unused > _UNUSED_SHARE_TO_WARN_OF * view.num_tokens:
            warn(
                f"{view.name}: windows of {length:,} leave {unused:,} tokens "
                f"({unused / view.num_tokens:.1%}) unused at the ends of files. {way_out}"
            )


class ShuffledWindows(RowKind):
    name = "shuffled_windows"
    needs_documents = False
    shuffles_documents = True
    change_between_epochs = "Leave out shuffle_documents=True."
    strip_tokens = 2**20  # Saved runs depend on it. See csrc/order/strips.h.

    def native_rows(
        self, view: CorpusView, length: int, pad_id: int, with_index: bool = False
    ) -> _C.Rows:
        view.check_boundaries()
        corpus = view.indexed if with_index else view.with_side_indexes
        return _C.shuffled_windows(corpus, length, pad_id, self.strip_tokens)

    def check(self, view: CorpusView, length: int, rows: _C.Rows) -> None:
        if not rows.size:
            raise DataError(
                f"{view.name}: its {view.num_tokens:,} tokens do not fill a window of {length:,}. "
                "Use a shorter length."
            )
        unused = view.num_tokens - rows.num_tokens
        if unused > _UNUSED_SHARE_TO_WARN_OF * view.num_tokens:
            warn(
                f"{view.name}: windows of {length:,} leave {unused:,} tokens "
                f"({unused / view.num_tokens:.1%}) out of each epoch, though other ones each "
                "time. Use a shorter length."
            )


def windows(*, across_files: bool = False, shuffle_documents: bool = False) -> RowKind:
    plain = Windows(across_files=across_files)
    return ShuffledWindows() if arguments.flag("shuffle_documents", shuffle_documents) else plain


class Padded(RowKind):
    name = "padded"
    identifying_options = ("overflow", "min_length", "keep_eos")

    def __init__(
        self,
        *,
        pad_id: int | None = None,
        overflow: str = "truncate",
        min_length: int = 0,
        trim_to_multiple: int | None = None,
        prompt_lengths: int | tuple[int, int] = 0,
        min_completion: int = 1,
        mask_prompt: bool = False,
        keep_eos: bool = True,
        prompt_within_row: bool = False,
    ) -> None:
        self.pad_id = pad_id
        if trim_to_multiple is not None:
            self.trim_to_multiple = _length("trim_to_multiple", trim_to_multiple, 1)
        self.overflow = arguments.choice("overflow", overflow, ("truncate", "split"))
        self.min_length = arguments.integer("min_length", min_length)
        self.mask_prompt = arguments.flag("mask_prompt", mask_prompt)
        self.shortest_prompt, self.longest_prompt = _prompt_range(prompt_lengths)
        if self.mask_prompt and not self.longest_prompt:
            raise ValueError("mask_prompt=True needs prompt_lengths=")
        self.min_completion = _length("min_completion", min_completion, 1)
        self.keep_eos = arguments.flag("keep_eos", keep_eos) or self.overflow != "truncate"
        self.prompt_within_row = arguments.flag("prompt_within_row", prompt_within_row)
        if self.shortest_prompt < self.longest_prompt:
            self.change_between_epochs = "Give prompt_lengths one number, and not a range."
        elif self.prompt_within_row:
            raise ValueError("prompt_within_row=True needs prompt_lengths=(shortest, longest)")

    def native_rows(
        self, view: CorpusView, length: int, pad_id: int, with_index: bool = False
    ) -> _C.Rows:
        prompt = _C.Prompt(
            self.shortest_prompt,
            self.longest_prompt,
            self.min_completion,
            self.mask_prompt,
            self.prompt_within_row,
        )
        rule = RowRule(length, self.overflow, self.min_length)
        return _planned_rows(self, view, rule, pad_id, prompt)

    def check(self, view: CorpusView, length: int, rows: _C.Rows) -> None:
        if not rows.size:
            raise DataError(
                f"{view.name}: has no document of min_length={self.min_length:,} tokens or more. "
                "Lower it, or check the data."
            )


class Packed(RowKind):
    name = "packed"
    identifying_options = ("pad_to_multiple", "max_documents")
    cache_remark = "packed rows need 65,536 documents at a time"
    max_documents: int | None = None

    def __init__(
        self,
        *,
        pad_id: int | None = None,
        pad_to_multiple: int | None = None,
        max_documents: int | None = None,
    ) -> None:
        self.pad_id = pad_id
        if pad_to_multiple is not None and _length("pad_to_multiple", pad_to_multiple, 1) > 1:
            self.pad_to_multiple = int(pad_to_multiple)
        if max_documents is not None:
            self.max_documents = _length("max_documents", max_documents, 1)

    def native_rows(
        self, view: CorpusView, length: int, pad_id: int, with_index: bool = False
    ) -> _C.Rows:
        multiple = self.pad_to_multiple or 1
        if length % multiple:
            raise ValueError(
                f"a row of {length:,} tokens is no multiple of pad_to_multiple={multiple:,}"
            )
        rule = RowRule(length, "pack", 0, multiple, self.max_documents)
        return _planned_rows(self, view, rule, pad_id, _C.Prompt(0, 0, 1, False))

    def check(self, view: CorpusView, length: int, rows: _C.Rows) -> None:
        if not rows.size:
            raise DataError(f"{view.name}: holds no tokens to pack. Check the data.")


KINDS: dict[str, type[RowKind]] = {
    kind.name: kind for kind in (Windows, ShuffledWindows, Padded, Packed)
}
# By the name of their method of Corpus, which is also their name in mixture files.
BY_METHOD: dict[str, Callable[..., RowKind]] = {
    "windows": windows,
    "padded": Padded,
    "packed": Packed,
}


def kind_from_stored(identity: Mapping[str, Any]) -> RowKind:
    """The kind of rows in a saved identity. Options that are not saved get their defaults."""
    kind = KINDS[identity["kind"]]
    return kind(**{name: identity[name] for name in kind.identifying_options if name in identity})


def _planned_rows(
    kind: RowKind, view: CorpusView, rule: RowRule, pad_id: int, prompt: _C.Prompt
) -> _C.Rows:
    plan, trim = view.row_plan(rule), kind.trim_to_multiple or 0
    return _C.planned_rows(
        view.indexed,
        rule.native,
        plan,
        pad_id,
        trim,
        prompt,
        kind.predicts_across_splits,
        kind.keep_eos,
    )


def _length(name: str, value: Any, least: int) -> int:
    return arguments.integer(name, value, least, MAX_LENGTH)


def _prompt_range(lengths: Any) -> tuple[int, int]:
    bounds = lengths if isinstance(lengths, tuple | list) else (lengths, lengths)
    if len(bounds) != 2:
        raise ValueError(f"prompt_lengths must be a number or (shortest, longest), not {lengths}")
    shortest = _length("prompt_lengths", bounds[0], 0)
    return shortest, _length("the longest of prompt_lengths", bounds[1], shortest)
