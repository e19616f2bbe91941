"""Marks: the hashes by which a corpus remembers its inputs, so that an append repeats none.

They are stored in the corpus's `inputs` file, so the strings that go into them must not change.
"""

from collections.abc import Iterable

from torchshards.common import fingerprint
from torchshards.text.prepare.folder import Entry


class Marks:
    def __init__(self, recipe: Entry, first_recipe: Entry, stored: Iterable[str]) -> None:
        """`recipe` is this call's, and `first_recipe` is that of the call that made the corpus."""
        self._stored = list(stored)
        self._known = frozenset(self._stored)
        self._new: list[str] = []
        self._recipe = fingerprint.of_json(recipe)
        self._first_recipe = fingerprint.of_json(first_recipe)
        self._field = recipe.get("text_field")
        self._first_field = first_recipe.get("text_field")
        self.has_other_filter = recipe.get("filter") not in (None, first_recipe.get("filter"))
        # An input that was read to its end gave the same documents under either on_error.
        raising = {name: value for name, value in recipe.items() if name != "on_error"}
        self._equal_recipes = [
            fingerprint.of_json(equal) for equal in (raising, raising | {"on_error": "skip"})
        ]

    def __bool__(self) -> bool:
        """Whether there is a corpus to append to."""
        return bool(self._stored)

    def as_bytes(self) -> bytes:
        return "".join(f"{mark}\n" for mark in [*self._stored, *self._new]).encode()

    def holds(self, content: object) -> bool:
        """The same bytes read with other options, such as another field, are another input."""
        return any(_mark(recipe, content) in self._known for recipe in self._equal_recipes)

    def holds_start_of(self, digest: str) -> bool:
        return self.holds(_partly(digest))

    def holds_with_other_options(self, digest: str) -> bool:
        """Whether the same field of these bytes was read before, under any options."""
        by_first_call = _mark(self._first_recipe, digest) in self._known
        by_later_call = self._with_any_options(digest) in self._known
        return (by_first_call and self._field == self._first_field) or by_later_call

    def add(self, content: object) -> None:
        self._new.append(_mark(self._recipe, content))

    def add_input(self, digest: str, in_full: bool) -> None:
        self.add(digest if in_full else _partly(digest))
        if in_full and self._recipe != self._first_recipe:
            self._new.append(self._with_any_options(digest))

    def forget_new(self) -> None:
        self._new.clear()

    def _with_any_options(self, digest: str) -> str:
        return _mark("any options", [self._field, digest])


def _mark(recipe: str, content: object) -> str:
    return fingerprint.of_json([recipe, content])


def _partly(digest: str) -> list[str]:
    return [digest, "perhaps only in part"]
