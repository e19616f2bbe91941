"""Hashes that identify the content of a corpus's files. docs/formats.md describes them.

Saved loader states depend on what goes into a fingerprint, and on the usual number of probes.
"""

import hashlib
from collections.abc import Callable, Iterable
from functools import cached_property
from typing import Any

from numpy.typing import NDArray

from torchshards.storage.reading import AnyPath, in_parallel
from torchshards.tokens.files import Files
from torchshards.tokens.formats.base import MOST_SHARDS_TO_EXAMINE, StatedFile

_PROBES_IN_ALL, _FEWEST_PROBES, MOST_PROBES = 1024, 3, 256
_PROBES_BESIDE_CHECKSUMS = 32
# A file stands for its size and its sample. Large arrays are made only while they are hashed.
Ingredient = str | AnyPath | Callable[[], NDArray[Any]]


class Fingerprints:
    """`probes` is how many blocks are sampled in each file. None stands for the usual number."""

    def __init__(self, files: Files, stated: list[StatedFile | None]) -> None:
        """`stated` has what a manifest says of each shard's tokens, if one does."""
        self.ingredients: list[Ingredient] = []
        self.side_indexes: list[AnyPath] = []
        self._files, self._stated = files, stated
        self._usual_probes = _share_of(_PROBES_IN_ALL, len(stated))
        self._sampled: dict[tuple[bool, int], str] = {}

    def probes_among(self, shards_in_run: int) -> int | None:
        """The probes for a state. All of a run's sources share one budget of them."""
        if not self.side_indexes and not any(isinstance(p, AnyPath) for p in self.ingredients):
            return None  # Tokens in memory are hashed whole.
        if not all(self._stated):
            probes = _share_of(_PROBES_IN_ALL, shards_in_run)
        elif len(self._stated) > MOST_SHARDS_TO_EXAMINE and all(
            s and s.blocks for s in self._stated
        ):
            probes = 0  # Block checksums show at first use whether each is the manifest's file.
        else:
            probes = _share_of(_PROBES_BESIDE_CHECKSUMS, shards_in_run)
        return None if probes == self._usual_probes else probes

    def of_tokens(self, probes: int | None = None) -> str:
        """No name or time goes into it."""
        return self._with_samples(False, probes)

    def of_side_indexes(self, probes: int | None = None) -> str:
        return self._with_samples(True, probes) if self.side_indexes else ""

    @cached_property
    def stamp(self) -> str:
        """Tells another process whether the files have changed, with no further request."""
        return _hash(self.ingredients, self._files.stamp_of)

    @cached_property
    def cache_key(self) -> str:
        """It changes with any write to the files, even one that no sample would show."""
        everything = [*self.ingredients, *self.side_indexes]
        paths = [part for part in everything if isinstance(part, AnyPath)]
        versions = dict(zip(paths, in_parallel(self._files.version_of, paths), strict=True))
        return _hash(everything, versions.__getitem__)

    def _with_samples(self, of_side_indexes: bool, probes: int | None) -> str:
        count = self._usual_probes if probes is None else probes
        if (of_side_indexes, count) not in self._sampled:
            parts: list[Ingredient] = [
                *(self.side_indexes if of_side_indexes else self.ingredients)
            ]
            paths = [part for part in parts if isinstance(part, AnyPath)] if count else []
            found = in_parallel(lambda path: self._files.sample_of(path, count), paths)
            samples = dict(zip(paths, found, strict=True))
            self._sampled[of_side_indexes, count] = _hash(
                parts, lambda path: f"{self._files.size_of(path)} {samples.get(path, '')}"
            )
        return self._sampled[of_side_indexes, count]


def _share_of(probes: int, shard_count: int) -> int:
    return max(_FEWEST_PROBES, min(MOST_PROBES, probes // max(1, shard_count)))


def _hash(ingredients: Iterable[Ingredient], describe: Callable[[AnyPath], str]) -> str:
    digest = hashlib.sha256()
    for part in ingredients:
        if isinstance(part, AnyPath):
            part = f"{describe(part)}\n"
        digest.update(part.encode(errors="replace") if isinstance(part, str) else part().data)
    return digest.hexdigest()[:32]
