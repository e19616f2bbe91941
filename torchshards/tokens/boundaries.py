"""Where a corpus's document boundaries come from: its indexes, or a separator among its tokens."""

from dataclasses import dataclass


@dataclass(frozen=True)
class FromIndex:
    """Every file has an index.

    A side index is not part of the corpus's fingerprint, so it has one of its own. That is empty if
    there are no side indexes.
    """

    side_fingerprint: str

    def to_stored(self) -> str:
        return f"index {self.side_fingerprint}".strip()


@dataclass(frozen=True)
class FromSeparator:
    """In the files that have no index, documents are found by searching for `eos_id`."""

    eos_id: int | None
    eos_first: bool

    def to_stored(self) -> str:
        return f"{'before' if self.eos_first else 'after'} {self.eos_id}"


# Fingerprints and saved states hold the text of `to_stored`, so it must never change.
Boundaries = FromIndex | FromSeparator


def boundaries_from_stored(text: str) -> Boundaries:
    kind, _, detail = text.partition(" ")
    if kind == "index":
        return FromIndex(detail)
    return FromSeparator(int(detail), eos_first=kind == "before")
