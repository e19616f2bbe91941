"""Reading a whole corpus to check it."""

import hashlib
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from torchshards import _C
from torchshards.common import machine
from torchshards.common.errors import DataError
from torchshards.storage.reading import AnyPath, unreadable
from torchshards.tokens.formats import prepared
from torchshards.tokens.view import CorpusView

_AT_A_TIME = 1 << 22  # bytes, tokens or index entries
# Rows may be padded with the id 0, so only more zeros than padding explains count as damage.
_FEWEST_ZEROS, _LONGEST_PADDING, _MOST_ZEROS = 64, 32_768, 0.8


def find_faults(
    view: CorpusView, vocab_size: int | None, on_bytes: Callable[[int], object]
) -> list[str]:
    """Checks checksums where there are any, every index entry, every id's range, and for zeros."""
    vocab_size = vocab_size or view.vocab_size
    jobs: list[Callable[[], Iterator[str]]] = []
    for description, details in zip(view.descriptions, view.details, strict=True):
        if manifest := details.manifest and prepared.load_manifest(details.manifest):
            dtype = prepared.contents_of(manifest).dtype
            jobs += [
                partial(
                    _check_prepared_file,
                    file,
                    dtype,
                    vocab_size or description.vocab_size,
                    on_bytes,
                )
                for file in prepared.listed_files(manifest)
            ]
        jobs += [partial(_check_file, *known) for known in details.checksums or ()]
    with ThreadPoolExecutor(machine.usable_cpus()) as pool:
        faults = [fault for found in pool.map(lambda job: list(job()), jobs) for fault in found]
    try:
        _check_index(view)
        if not all(details.manifest for details in view.details):
            faults += _check_ids(view, vocab_size, on_bytes)
    except DataError as error:
        faults.append(str(error))
    return faults


def _check_prepared_file(
    file: prepared.ListedFile, dtype: str, vocab_size: int | None, on_bytes: Callable[[int], object]
) -> Iterator[str]:
    path, position, fault = file.path, 0, None

    def check_ids(data: bytes) -> Iterator[str]:
        nonlocal position, fault
        if path.suffix == ".bin":
            tokens = np.frombuffer(data, dtype)
            if not fault and (fault := _first_too_high(path, tokens, position, vocab_size)):
                yield fault
            position += len(tokens)
            on_bytes(len(data))

    mismatch = "is not the manifest's. Restore it, or prepare --force"
    return _check_file(path, "sha256", file.sha256, mismatch, check_ids)


def _check_file(
    path: AnyPath,
    algorithm: str,
    expected: str,
    mismatch: str = "is not the one in its index. Restore it",
    check_data: Callable[[bytes], Iterable[str]] = lambda data: (),
) -> Iterator[str]:
    digest = hashlib.new(algorithm, usedforsecurity=False)
    try:
        with path.open("rb") as file:
            while data := file.read(_AT_A_TIME):
                digest.update(data)
                yield from check_data(data)
    except OSError as error:
        yield str(unreadable(path, error))
        return
    if digest.hexdigest() != expected:
        yield f"{path}: its checksum {mismatch}."


def _check_index(view: CorpusView) -> None:
    """Asks for every entry of the index, since the native reader checks each one that it gives."""
    count = view.indexed.num_documents if view.has_index else 0
    for first in range(0, count, _AT_A_TIME):
        view.indexed.document_starts(first, min(_AT_A_TIME, count - first))


def _check_ids(
    view: CorpusView, vocab_size: int | None, on_bytes: Callable[[int], object]
) -> Iterator[str]:
    start = 0
    vouched_for = {path for details in view.details for path, *_ in details.checksums or ()}
    for file, count in zip(view.shards.paths, view.shards.counts, strict=True):
        zeros, fault = _Zeros(), None
        for position in range(0, count, _AT_A_TIME):
            tokens = view.native.tokens(start + position, min(_AT_A_TIME, count - position))
            on_bytes(tokens.nbytes)
            zeros.add(tokens)
            if fault := _first_too_high(file, tokens, position, vocab_size):
                break
        if fault := fault or (None if file in vouched_for else zeros.fault(file)):
            yield fault
        start += count


class _Zeros:
    """Finds the zeros that an interrupted writer or download leaves in a file with no checksum."""

    def __init__(self) -> None:
        self._tokens = self._zeros = 0
        self._run_start = 0  # just after the last other id
        self._longest = 0, 0  # its length and its start

    def add(self, tokens: NDArray[Any]) -> None:
        is_zero = tokens == 0
        self._zeros += int(np.count_nonzero(is_zero))
        # Zeros at the start continue those that ended the previous call's tokens, if any did. So
        # the changes alternate between an end and a start, beginning with an end.
        padded = np.concatenate([[True], is_zero, [False]])
        ends_and_starts = self._tokens + np.flatnonzero(padded[1:] != padded[:-1])
        starts, ends = np.append(self._run_start, ends_and_starts[1::2]), ends_and_starts[::2]
        longest = int(np.argmax(ends - starts))
        self._longest = max(
            self._longest, (int(ends[longest] - starts[longest]), int(starts[longest]))
        )
        self._tokens += len(tokens)
        self._run_start = int(starts[-1]) if is_zero[-1] else self._tokens

    def fault(self, path: AnyPath) -> str | None:
        length, start = self._longest
        has_hole = length >= max(_FEWEST_ZEROS, min(_LONGEST_PADDING, self._tokens // 4))
        if not has_hole and self._zeros < max(_FEWEST_ZEROS, _MOST_ZEROS * self._tokens):
            return None
        return (
            f"{path}: {self._zeros / self._tokens:.0%} of its tokens are zeros, {length:,} of them "
            f"in a row from token {start:,}. An interrupted writer or download leaves such a file. "
            "Write or copy it again."
        )


def _first_too_high(
    path: AnyPath, tokens: Any, position: int, vocab_size: int | None
) -> str | None:
    if vocab_size is None or tokens.max(initial=0) < vocab_size:
        return None
    place = int(np.argmax(tokens >= vocab_size))
    return (
        f"{path}: token {position + place:,} is {tokens[place]}, outside the vocabulary of "
        f"{vocab_size:,}. Check the token type, or restore the file."
    )


def count_untrained(view: CorpusView) -> int:
    """How many documents have a loss mask that leaves nothing to train on."""
    if not view.native.has_loss_masks or (not view.has_index and view.eos_id is None):
        return 0
    total, at_a_time = view.indexed.num_documents, 1 << 16
    return sum(
        _C.count_untrained(view.indexed, first, min(at_a_time, total - first))
        for first in range(0, total, at_a_time)
    )
