"""Conditions on a column, such as "meta.score >= 3", as mixture files state them."""

import json
import re
from typing import Any, NamedTuple

from torchshards.tokens import columns
from torchshards.tokens.formats.arrow_values import require_pyarrow
from torchshards.tokens.view import CorpusView

_FUNCTIONS = {
    "==": "equal",
    "!=": "not_equal",
    "<=": "less_equal",
    ">=": "greater_equal",
    "<": "less",
    ">": "greater",
}
_CONDITION = re.compile(rf"([^=!<>]+)({'|'.join(_FUNCTIONS)})(.+)", re.DOTALL)


class Condition(NamedTuple):
    column: str
    comparison: str
    value: str | float | bool

    @classmethod
    def parse(cls, text: str) -> "Condition":
        try:
            if not (match := _CONDITION.fullmatch(text)):
                raise ValueError
            quoted = re.fullmatch(r"\s*'([^']*)'\s*", match[3])
            value = quoted[1] if quoted else json.loads(match[3])
            if not isinstance(value, str | int | float):
                raise ValueError
        except (ValueError, RecursionError):
            raise ValueError(
                f"{text!r:.200} is not a condition. Write a column, one of {' '.join(_FUNCTIONS)}, "
                "and a number, true, false or 'text in quotes'. For several, give a list."
            ) from None
        return cls(match[1].strip(), match[2], value)

    def holds_in(self, view: CorpusView) -> Any:
        """A flag for each document, which is null where its value is."""
        pyarrow, values = require_pyarrow(), columns.column(view, self.column)
        compare = getattr(require_pyarrow("compute"), _FUNCTIONS[self.comparison])
        try:
            if not isinstance(self.value, str) and "string" in str(values.type):
                values = values.cast("bool" if isinstance(self.value, bool) else "float64")  # CSV
            value = self.value
            if isinstance(value, float) and values.type == pyarrow.float32():
                value = pyarrow.scalar(value, values.type)  # Or else 0.7 would not equal 0.7.
            return compare(values, value)
        except (pyarrow.ArrowException, OverflowError) as error:
            raise ValueError(
                f"the column {self.column!r} cannot be compared with {self.value!r} ({error})"
            ) from None
