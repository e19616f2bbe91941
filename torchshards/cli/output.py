"""Printing facts, for people or as JSON."""

import io
import json
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import Any


@contextmanager
def escaping_what_cannot_be_encoded() -> Iterator[None]:
    """Makes standard output do as standard error does, as for text in an ASCII locale."""
    output = sys.stdout
    if not isinstance(output, io.TextIOWrapper):
        yield
        return
    errors = output.errors
    output.reconfigure(errors="backslashreplace")
    try:
        yield
    finally:
        with suppress(BrokenPipeError):  # this flushes, and the reader may have gone
            output.reconfigure(errors=errors)


def printable(text: str) -> str:
    """Escapes control characters, so that data cannot send commands to the terminal."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def in_words(values: Mapping[str, Any]) -> str:
    """A document's metadata on one line."""
    texts = {name: str(value) for name, value in values.items() if value is not None}
    return ", ".join(
        f"{name}: {text[:200]}{'...' * (len(text) > 200)}" for name, text in texts.items()
    )


def report(facts: Mapping[str, Any], as_json: bool) -> None:
    if as_json:
        print(json.dumps(facts, indent=2, default=str))
        return
    flat: dict[str, Any] = {}
    for name, value in facts.items():
        flat |= dict(value) if isinstance(value, Mapping) else {name: value}
    width = max(map(len, flat))
    for name, value in flat.items():
        shown = (
            "unknown"
            if value is None
            else f"{value:,}"
            if type(value) is int and not name.endswith("_id")
            else str(value)
        )
        print(printable(f"{name.replace('_', ' '):<{width}}  {shown}"))


def print_step(facts: Mapping[str, Any]) -> None:
    print(f"Step {facts['step']:,}{' (skipped)' * facts['skipped']}: {len(facts['rows'])} rows\n")


def print_table(headings: Sequence[str], rows: Sequence[Sequence[str]]) -> None:
    """The first column is to the left, and the others, being numbers, to the right."""
    lines = [[printable(cell) for cell in line] for line in (headings, *rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    for first, *others in lines:
        numbers = (cell.rjust(width) for cell, width in zip(others, widths[1:], strict=True))
        print("  ".join([first.ljust(widths[0]), *numbers]).rstrip())
