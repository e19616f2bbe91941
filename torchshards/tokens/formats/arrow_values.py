"""Makes one Arrow array of a field's values, which users' files may give in several types."""

import json
from collections.abc import Sequence
from typing import Any

from torchshards.common import extras

_MOST_BYTES_IN_STRINGS = 2**31 - 1


def require_pyarrow(module: str = "") -> Any:
    return extras.require(f"pyarrow.{module}".rstrip("."), "Metadata")


def array_of(values: Sequence[Any], arrow_type: Any = None) -> Any:
    """Values that have no type in common become text. NaN is null, since pandas means it so."""
    pyarrow = require_pyarrow()
    try:
        return pyarrow.array(values, arrow_type, from_pandas=True)
    except (pyarrow.ArrowException, OverflowError, UnicodeError, TypeError):
        return _as_text(values) if arrow_type is None else array_of(values)


def validate(values: Any) -> None:
    """Raises ValueError for a damaged array. Arrow trusts offsets, and crashes on wrong ones."""
    values.validate(full=True)
    _field_names(values.type)  # That check leaves out names, which may not be UTF-8.


def _field_names(arrow_type: Any) -> list[str]:
    fields = map(arrow_type.field, range(arrow_type.num_fields))
    return [name for field in fields for name in (field.name, *_field_names(field.type))]


def field_of_json(texts: Any, name: str) -> Any:
    """A field of each text that is a JSON object, or None if none has it."""
    objects = list(map(_parse_object, texts.to_pylist()))
    is_found = any(name in each for each in objects)
    return array_of([each.get(name) for each in objects]) if is_found else None


def _parse_object(text: str | None) -> dict[str, Any]:
    try:
        return dict(json.loads(text)) if text and text.startswith("{") else {}
    except (ValueError, RecursionError):
        return {}


def joined(arrays: Sequence[Any]) -> Any:
    """One array, of a type that holds them all: integers beside floats become floats, and so on."""
    pyarrow = require_pyarrow()
    tables = [pyarrow.table([array], ["values"]) for array in arrays or [pyarrow.nulls(0)]]
    try:
        column = pyarrow.concat_tables(tables, promote_options="permissive").column(0)
    except pyarrow.ArrowException:
        return joined([_as_text(array.to_pylist()) for array in arrays])
    if column.type == pyarrow.string() and column.nbytes > _MOST_BYTES_IN_STRINGS:
        column = column.cast(pyarrow.large_string())
    return column.combine_chunks()


def _as_text(values: Sequence[Any]) -> Any:
    def as_text(value: Any) -> str:
        if not isinstance(value, str):
            value = json.dumps(value, ensure_ascii=False, skipkeys=True, default=str)
        return str(value.encode(errors="replace").decode())  # Arrow takes no lone surrogates.

    pyarrow = require_pyarrow()
    return pyarrow.array([None if each is None else as_text(each) for each in values], "string")
