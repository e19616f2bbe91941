"""Chooses the sources whose local files are read in whole chunks, and not a row at a time.

A chunk is worth reading only if this machine will use much of it before the page cache drops it.
"""

from collections.abc import Hashable, Sequence

from torchshards.order.shuffles import Method, Shuffle
from torchshards.source import LocalUse, RowSource

_CHUNK_BYTES = 1 << 20
# Chunks may bring this many times the bytes that are used. Short rows bring as many in pages.
_MOST_COPIES = 4
COPIES_WITH_LOCALITY = 2
# A true shuffle reads a chunk for each row until it has them all, which slows a run's first steps.
_MOST_BYTES_OF_TRUE_SHUFFLES = 8 << 30


def sources_in_chunks(
    sources: Sequence[RowSource], shuffle: Shuffle, machines: int, by_locality: bool, memory: int
) -> tuple[bool, ...]:
    """A flag for each source. Those that need the least of `memory` get it first."""
    uses = {n: use for n, source in enumerate(sources) if memory and (use := source.local_use)}
    needs = {
        number: need
        for number, use in uses.items()
        if (need := _memory_needed(sources[number], use, shuffle, machines, by_locality))
        is not None
    }
    chosen: set[int] = set()
    taken: dict[Hashable, int] = {}  # Sources of the same files need no more than all of those.
    left_for_true_shuffles = _MOST_BYTES_OF_TRUE_SHUFFLES
    for number in sorted(needs, key=needs.__getitem__):
        use = uses[number]
        more = min(needs[number], use.stored_bytes - taken.get(use.files, 0))
        truly_shuffled = more * _is_true_shuffle(sources[number], use, shuffle)
        if more <= memory and truly_shuffled <= left_for_true_shuffles:
            memory -= more
            left_for_true_shuffles -= truly_shuffled
            taken[use.files] = taken.get(use.files, 0) + more
            chosen.add(number)
    return tuple(number in chosen for number in range(len(sources)))


def _is_true_shuffle(source: RowSource, use: LocalUse, shuffle: Shuffle) -> bool:
    permutes_rows = shuffle.method in (Method.FEISTEL, Method.AFFINE)
    return use.is_reordered or (permutes_rows and not source.shuffles_documents)


def _memory_needed(
    source: RowSource, use: LocalUse, shuffle: Shuffle, machines: int, by_locality: bool
) -> int | None:
    """The bytes that this machine draws on at a time, or None if chunks would not pay."""
    if use.used_share * _MOST_COPIES < 1:
        return None
    if not by_locality and machines > _MOST_COPIES * use.used_share:
        return None
    is_true_shuffle = _is_true_shuffle(source, use, shuffle)
    need = use.stored_bytes * (1 if is_true_shuffle else shuffle.share_in_use(source))
    if by_locality and not use.is_reordered:
        if machines > max(_MOST_COPIES, need / _CHUNK_BYTES):
            return None  # Many machines would share each chunk all the same.
        need *= min(1, COPIES_WITH_LOCALITY / machines)
    elif machines > _MOST_COPIES:
        return None
    # A local disk serves single rows almost as fast, and with no slow start.
    if is_true_shuffle and use.is_on_local_disk:
        return None
    return int(need)
