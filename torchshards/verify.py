"""Reading a whole corpus to check it."""

import hashlib
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import numpy as np

from torchshards import machine
from torchshards.corpus import Corpus
from torchshards.errors import DataError
from torchshards.formats import prepared
from torchshards.formats.reading import AnyPath, Json, unreadable

_BLOCK = 1 << 22


def find_faults(
    corpus: Corpus, vocab_size: int | None, on_bytes: Callable[[int], object]
) -> list[str]:
    """Checks checksums where there are any, every index entry, and every id's range."""
    vocab_size = vocab_size or corpus.vocab_size
    jobs: list[Callable[[], Iterator[str]]] = []
    for description in corpus._descriptions:
        if manifest := description._details.manifest and prepared.load_manifest(
            description._details.manifest
        ):
            jobs += [
                partial(_check_own, entry, manifest, vocab_size, on_bytes)
                for entry in prepared.file_entries(manifest)
            ]
        jobs += [partial(_check_file, *known) for known in description._details.checksums or ()]
    with ThreadPoolExecutor(machine.usable_cpus()) as pool:
        faults = [fault for found in pool.map(lambda job: list(job()), jobs) for fault in found]
    try:
        _check_index(corpus)
        if not all(description._details.manifest for description in corpus._descriptions):
            faults += _check_ids(corpus, vocab_size, on_bytes)
    except DataError as error:
        faults.append(str(error))
    return faults


def _check_own(
    entry: Json, manifest: Json, vocab_size: int | None, on_bytes: Callable[[int], object]
) -> Iterator[str]:
    path, position, fault = prepared.file_of(entry), 0, None

    def check_ids(block: bytes) -> Iterator[str]:
        nonlocal position, fault
        if path.suffix == ".bin":
            tokens = np.frombuffer(block, manifest.dtype("dtype"))
            if not fault and (fault := _first_too_high(path, tokens, position, vocab_size)):
                yield fault
            position += len(tokens)
            on_bytes(len(block))

    mismatch = "is not the manifest's. Restore it, or prepare --force"
    return _check_file(path, "sha256", entry.text("sha256"), mismatch, check_ids)


def _check_file(
    path: AnyPath,
    algorithm: str,
    expected: str,
    mismatch: str = "is not the one in its index. Restore it",
    check_block: Callable[[bytes], Iterable[str]] = lambda block: (),
) -> Iterator[str]:
    digest = hashlib.new(algorithm, usedforsecurity=False)
    try:
        with path.open("rb") as file:
            while block := file.read(_BLOCK):
                digest.update(block)
                yield from check_block(block)
    except OSError as error:
        yield str(unreadable(path, error))
        return
    if digest.hexdigest() != expected:
        yield f"{path}: its checksum {mismatch}."


def _check_index(corpus: Corpus) -> None:
    """The reader checks each entry that it is asked for."""
    count = corpus._indexed.num_documents if corpus._has_index else 0
    for first in range(0, count, _BLOCK):
        corpus._indexed.document_starts(first, min(_BLOCK, count - first))


def _check_ids(
    corpus: Corpus, vocab_size: int | None, on_bytes: Callable[[int], object]
) -> Iterator[str]:
    start = 0
    for file, count in zip(corpus.files, corpus._shards.counts, strict=True):
        for position in range(0, count, _BLOCK):
            tokens = corpus._native.tokens(start + position, min(_BLOCK, count - position))
            on_bytes(tokens.nbytes)
            if fault := _first_too_high(file, tokens, position, vocab_size):
                yield fault
                break
        start += count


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
