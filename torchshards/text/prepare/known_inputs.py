"""The hashes by which a corpus remembers its inputs, so that an append repeats none of them.

Each hash covers an input's content and the recipe that it was read with. The hashes are stored in
the corpus's `inputs` file, so the strings that go into them must not change.
"""

import hashlib

from torchshards.common import fingerprint
from torchshards.common.errors import DataError
from torchshards.storage.json_files import JsonFile
from torchshards.storage.reading import read_bytes
from torchshards.text.prepare.entries import Recipe
from torchshards.tokens.formats import prepared


class KnownInputs:
    """The inputs of the corpus that is being appended to, and those that this call adds.

    The `holds` methods ignore what this call has added.
    """

    def __init__(self, recipe: Recipe, base: JsonFile | None) -> None:
        """`recipe` is this call's. `base` is the manifest of the corpus to append to, if any."""
        first_recipe = prepared.recipe_of(base) if base else recipe
        self._stored = _read_hashes(base) if base else []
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

    @property
    def holds_any(self) -> bool:
        return bool(self._stored)

    def as_bytes(self) -> bytes:
        """The content of the new `inputs` file."""
        return "".join(f"{line}\n" for line in [*self._stored, *self._new]).encode()

    def holds(self, content: object) -> bool:
        """The same bytes read with other options, such as another field, count as another input."""
        return any(_hash(recipe, content) in self._known for recipe in self._equal_recipes)

    def holds_start_of(self, digest: str) -> bool:
        """Whether this input was read under a document limit, and so perhaps not to its end."""
        return self.holds(_partly(digest))

    def holds_with_other_options(self, digest: str) -> bool:
        """Whether the same field of these bytes was read before, under any options."""
        by_first_call = _hash(self._first_recipe, digest) in self._known
        by_later_call = self._with_any_options(digest) in self._known
        return (by_first_call and self._field == self._first_field) or by_later_call

    def add(self, content: object) -> None:
        self._new.append(_hash(self._recipe, content))

    def add_input(self, digest: str, in_full: bool) -> None:
        self.add(digest if in_full else _partly(digest))
        # Only the first call's recipe is stored, so another's needs a hash that ignores options.
        if in_full and self._recipe != self._first_recipe:
            self._new.append(self._with_any_options(digest))

    def forget_new(self) -> None:
        self._new.clear()

    def _with_any_options(self, digest: str) -> str:
        return _hash("any options", [self._field, digest])


def _read_hashes(manifest: JsonFile) -> list[str]:
    """Refuses a damaged file, because an input whose hash was lost would be added again."""
    file = prepared.inputs_file(manifest)
    data = read_bytes(file.path)
    if hashlib.sha256(data).hexdigest() != file.sha256:
        raise DataError(
            f"{file.path}: its checksum is not the manifest's, so there is no telling which "
            "inputs are in the corpus. Restore it, or prepare them all with force=True."
        )
    if not data.isascii():
        raise DataError(
            f"{file.path}: is not a list of hashes. Restore it and the manifest, or prepare all "
            "the inputs with force=True."
        )
    return data.decode().split()


def _hash(recipe: str, content: object) -> str:
    return fingerprint.of_json([recipe, content])


def _partly(digest: str) -> list[str]:
    return [digest, "perhaps only in part"]
