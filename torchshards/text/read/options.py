"""How inputs are read, and which of their documents are kept."""

import codecs
import csv
from collections.abc import Callable
from dataclasses import dataclass, fields
from functools import cached_property
from typing import Any

from torchshards.common import arguments
from torchshards.text.read import filters

FORMATS = ("jsonl", "json", "text", "csv", "tsv", "parquet", "arrow")
SPLITS = ("file", "line", "paragraph")
# Tokenizers need tens of bytes of memory for each byte of text, so a document's size is limited.
# The limit is about twenty times War and Peace.
MAX_DOCUMENT_BYTES = 64 << 20
# A record is a whole line or row: the document, its quotes and any other fields.
MAX_RECORD_BYTES = MAX_DOCUMENT_BYTES + (1 << 20)
# Each value or cell becomes a Python object, so many small ones take far more memory once parsed.
MAX_JSON_VALUES, MAX_CSV_CELLS = 1 << 23, 1 << 17


@dataclass(frozen=True)
class TextOptions:
    """The keyword arguments that `prepare`, `stream` and `build_vocabulary` share."""

    text_field: str = "text"
    format: str | None = None
    split: str = "file"
    marker: str | None = None
    encoding: str | None = None
    delimiter: str | None = None
    quoting: bool | None = None
    on_error: str = "raise"
    bos: bool = False
    eos: bool = True
    collapse_whitespace: bool = False
    min_characters: int = 0
    min_tokens: int = 0
    filter: Callable[[str], object] | None = None
    special_tokens: bool = False
    # Only `prepare` takes the others. With `chat`, `text_field` is the field of the messages.
    keep: tuple[str, ...] = ()
    chat: bool = False
    prompt_field: str | None = None
    mask_field: str | None = None

    def __post_init__(self) -> None:
        if self.format is not None:
            arguments.choice("format", self.format, FORMATS)
        arguments.choice("split", self.split, SPLITS)
        arguments.choice("on_error", self.on_error, ("raise", "skip"))
        if not isinstance(self.text_field, str):
            raise TypeError(f"text_field must be a string, not {self.text_field!r}")
        if self.marker is not None and (not self.marker or self.split != "file"):
            raise ValueError("marker must be a non-empty string, and cannot go with split=")
        if self.marker is not None:  # The text's line ends become \n, so the marker's must too.
            object.__setattr__(self, "marker", self.marker.replace("\r\n", "\n"))
        if self.delimiter is not None and len(self.delimiter) != 1:
            raise ValueError(f"delimiter must be one character, not {self.delimiter!r}")
        if self.filter is not None and not callable(self.filter):
            raise TypeError("filter must be a function from a document's text to True or False")
        if self.encoding is not None:
            try:
                object.__setattr__(self, "encoding", codecs.lookup(self.encoding).name)
            except LookupError:
                raise ValueError(
                    f"encoding {self.encoding!r} is not known. Try 'cp1252'."
                ) from None
        for name in ("min_characters", "min_tokens"):
            object.__setattr__(self, name, arguments.integer(name, getattr(self, name)))
        for name in ("bos", "eos", "collapse_whitespace", "special_tokens"):
            object.__setattr__(self, name, arguments.flag(name, getattr(self, name)))
        if self.quoting == csv.QUOTE_NONE:  # as pandas takes it, though it is a true value
            object.__setattr__(self, "quoting", False)
        elif not isinstance(self.quoting, int | None):
            object.__setattr__(self, "quoting", arguments.flag("quoting", self.quoting))

    @cached_property
    def other_fields(self) -> tuple[str, ...]:
        """What is read of a record besides its text. Any of them may be missing."""
        names = *self.keep, self.prompt_field, self.mask_field, "tools" if self.chat else None
        return tuple(dict.fromkeys(name for name in names if name))

    @property
    def makes_masks(self) -> bool:
        return bool(self.chat or self.prompt_field or self.mask_field)

    @classmethod
    def of(cls, given: dict[str, Any]) -> "TextOptions":
        names = shared_names()
        if unknown := [name for name in given if name not in names]:
            raise TypeError(
                f"unknown option {unknown[0]!r}. The text options are {', '.join(names)}."
            )
        return cls(**given)

    def identity(self) -> dict[str, Any]:
        """The options as a corpus stores them and a stream state hashes them.

        Defaults are left out, so that adding an option does not outdate existing corpora.
        The keys are stored. They are the public names of the options, which never change.
        """
        values = {field.name: (getattr(self, field.name), field.default) for field in fields(self)}
        changed = {name: value for name, (value, default) in values.items() if value != default}
        changed |= {"keep": list(self.keep)} if self.keep else {}
        return changed | ({"filter": filters.identity_of(self.filter)} if self.filter else {})


def shared_names() -> list[str]:
    """The options that `prepare`, `stream` and `build_vocabulary` all take."""
    names = [field.name for field in fields(TextOptions)]
    return names[: names.index("keep")]
