"""The keys of a mixture file and their types, which msgspec checks."""

import re
from collections.abc import Iterable
from typing import Any, Literal, TypedDict

from torchshards.common import extras

Flag = bool | Literal[0, 1]


class Mixture(TypedDict, total=False):
    length: int
    temperature: float
    sources: dict[str, Any]
    stages: list[Any]


class Source(TypedDict, total=False):
    path: str | list[str]
    weight: float
    max_epochs: float
    rows: str


class OpenOptions(TypedDict, total=False):
    dtype: str
    eos_id: int
    eos_first: Flag
    use_index: Flag
    column: str
    vocab_size: int
    storage_options: dict[str, Any]
    loss_mask: bool | str
    reads: str
    verify_reads: Flag


class ViewOptions(TypedDict, total=False):
    length: int  # in place of the file's, for rows that are kept at a weight of 0
    split: str
    validation: int | float
    split_seed: int
    where: str | list[str]


class WindowsOptions(TypedDict, total=False):
    across_files: Flag
    shuffle_documents: Flag


class PackedOptions(TypedDict, total=False):
    pad_id: int
    pad_to_multiple: int
    max_documents: int


class PaddedOptions(TypedDict, total=False):
    pad_id: int
    overflow: str
    min_length: int
    trim_to_multiple: int
    prompt_lengths: int | tuple[int, int]
    min_completion: int
    mask_prompt: Flag
    keep_eos: Flag
    prompt_within_row: Flag


class Stage(TypedDict, total=False):
    from_tokens: float
    length: int
    weights: dict[str, Any] | list[Any]


ROW_OPTIONS = {"windows": WindowsOptions, "padded": PaddedOptions, "packed": PackedOptions}
_HOW_TO_WRITE = {
    "stages": "Start each stage with [[stages]], in double brackets.",
    "sources": "Start each source with [sources.NAME].",
}
_AS_IN_TOML = {"object": "table", "str": "string", "bool": "true or false", "float": "number"}


def check(table: Any, *schemas: type, required: Iterable[str] = ()) -> None:
    """Refuses a table whose keys are not those of the schemas, or whose values do not fit them."""
    check_types(table, *schemas)
    known = [key for schema in schemas for key in schema.__annotations__]
    if unknown := [key for key in table if key not in known]:
        raise ValueError(f"unknown key {unknown[0]!r}. The keys here are {', '.join(known)}.")
    if missing := [key for key in required if key not in table]:
        raise ValueError(f"needs the key {missing[0]!r}. Add it.")


def check_types(table: Any, *schemas: type) -> None:
    msgspec = extras.require("msgspec", "reading a mixture file")
    try:
        for schema in schemas:
            msgspec.convert(table, schema)
    except msgspec.ValidationError as error:
        cause, _, key = str(error).partition(" - at `$.")
        cause = re.sub(r"\w+", lambda word: _AS_IN_TOML.get(word[0], word[0]), cause)
        cause, key = cause.replace("`", "").replace(" | ", " or "), key.rstrip("`")
        if not key:
            raise ValueError(f"must be a table of keys and values. {cause}.") from None
        way_out = _HOW_TO_WRITE.get(key, "Correct it.")
        raise ValueError(f"the key {key!r} has a wrong value. {cause}. {way_out}") from None
