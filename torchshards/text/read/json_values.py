"""Reads the records of a JSON file that does not have exactly one on each line."""

import codecs
import json
import re
from collections.abc import Iterator
from itertools import chain

from torchshards.common.errors import DataError
from torchshards.text.read.chunks import TOO_MANY_VALUES, Malformed, Place, oversized, value_of
from torchshards.text.read.decoding import KEEP_INVALID
from torchshards.text.read.json_extent import JsonExtent
from torchshards.text.read.options import MAX_JSON_VALUES, MAX_RECORD_BYTES, TextOptions

_LONG_VALUE = 1 << 20  # A value of more characters than this is measured before it is parsed.


class JsonValues:
    """Reads the items of a JSON array, or consecutive JSON values, holding one at a time."""

    _SPACE = re.compile(r"[ \t\n]*")

    def __init__(self, place: Place, buffers: Iterator[bytes], options: TextOptions) -> None:
        self._place, self._options = place, options
        self._texts = codecs.iterdecode(buffers, "utf-8", KEEP_INVALID)
        self._text, self._at, self._line = "", 0, 1
        self._decoder = json.JSONDecoder()

    def fields(self) -> Iterator[tuple[int, object]]:
        while opening := self._peek():
            if opening != "[":
                yield self._line, value_of(self._value(), self._options)
                continue
            self._advance(self._at + 1)
            while self._peek() != "]":
                yield self._line, self._item()
                if self._peek() == ",":
                    self._advance(self._at + 1)
                elif self._peek() != "]":
                    raise self._broken("expected a comma or ]")
            self._advance(self._at + 1)

    def _item(self) -> object:
        item = self._value()
        if isinstance(item, int | float):
            return Malformed("is a bare number; put each document's ids in a list of their own")
        return value_of(item, self._options)

    def _advance(self, to: int) -> None:
        self._line += self._text.count("\n", self._at, to)
        self._at = to

    def _read_more(self) -> bool:
        parts, wanted = [self._text[self._at :]], len(self._text) - self._at
        for text in self._texts:
            parts.append(text)
            if (wanted := wanted - len(text)) <= 0:
                break
        self._text, self._at = "".join(parts), 0
        return len(parts) > 1

    def _peek(self) -> str:
        while True:
            space = self._SPACE.match(self._text, self._at)
            self._advance(space.end() if space else self._at)
            if self._at < len(self._text) or not self._read_more():
                return self._text[self._at : self._at + 1]

    def _value(self) -> object:
        is_whole = False
        while True:
            try:
                value, end = self._decoder.raw_decode(self._text, self._at)
            except json.JSONDecodeError as error:
                # An error near the end of the text may only mean that more has to be read.
                may_be_incomplete = (
                    error.msg.startswith("Unterminated") or len(self._text) - error.pos < 16
                )
                lines_in = self._text.count("\n", self._at, error.pos)
                if may_be_incomplete and not is_whole:
                    if len(self._text) - self._at > _LONG_VALUE:
                        if refused := self._read_long_value():
                            return refused
                        is_whole = True
                        continue
                    if self._read_more():
                        continue
                self._line += lines_in
                raise self._broken(error.msg) from None
            except RecursionError:
                raise self._broken("it is nested too deeply") from None
            except ValueError as error:
                raise self._broken(str(error)) from None
            self._advance(end)
            return value

    def _read_long_value(self) -> Malformed | None:
        """Reads to the end of the value. If it is over a limit, drops it and returns the cause."""
        extent, refused = JsonExtent(), None
        kept: list[str] = []
        size = lines = 0
        for text in chain([self._text[self._at :]], self._texts):
            end = extent.end_in(text.encode("ascii", "replace"))  # One byte for each character.
            size += len(text[:end].encode(errors="replace"))
            lines += text.count("\n", 0, end)
            refused = refused or self._refusal(size, extent.values)
            if refused:
                kept.clear()
            kept.append(text)
            if end is not None:
                self._text, self._at = "".join(kept), end if refused else 0
                self._line += lines if refused else 0
                return refused
        raise self._broken("it ends in the middle of a value")

    def _refusal(self, size: int, values: int) -> Malformed | None:
        way_out = "Check that the JSON is a list of documents"
        if size > MAX_RECORD_BYTES:
            return oversized(self._place.at(self._line), self._options, way_out)
        if values > MAX_JSON_VALUES and self._options.on_error == "raise":
            raise DataError(f"{self._place.at(self._line)}: {TOO_MANY_VALUES}. {way_out}.")
        return Malformed(TOO_MANY_VALUES) if values > MAX_JSON_VALUES else None

    def _broken(self, cause: str) -> DataError:
        return DataError(
            f"{self._place.at(self._line)}: is not valid JSON ({cause}), and nothing after that "
            "can be read. Repair the file, or copy it again if it was cut short. If it has a "
            'document on each line, pass format="jsonl".'
        )
