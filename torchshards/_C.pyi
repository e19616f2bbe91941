from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import numpy as np
from numpy.typing import ArrayLike, NDArray

class Shuffle:
    none: ClassVar[Shuffle]
    feistel: ClassVar[Shuffle]
    affine: ClassVar[Shuffle]

class Tail:
    drop: ClassVar[Tail]
    fill: ClassVar[Tail]
    carry_over: ClassVar[Tail]

class Order:
    def __init__(self, size: int, shuffle: Shuffle, seed: int, source: int = 0) -> None: ...
    def rows(self, epoch: int, first: int, count: int, /) -> NDArray[np.uint64]: ...

class Schedule:
    def __init__(
        self,
        order: Order,
        batch_size: int,
        rank: int,
        world_size: int,
        tail: Tail,
        epoch: int,
        offset: int,
        /,
    ) -> None: ...
    def steps_in(self, rows: int, /) -> int: ...
    def after(self, steps: int, /) -> tuple[int, int]: ...

def simd_levels() -> list[str]: ...
def simd_level() -> str: ...
def set_simd_level(name: str, /) -> None: ...
def gather(
    tokens: int,
    token_bytes: int,
    num_tokens: int,
    starts: int,
    num_rows: int,
    length: int,
    out: int,
    /,
) -> int: ...

class FileIdentity:
    @property
    def size(self) -> int: ...
    @property
    def sample(self) -> int: ...

def identify(path: bytes, probes: int, /) -> FileIdentity: ...
def hold_open(descriptor: int, /) -> object: ...
def mapping_budget() -> int: ...
def set_mapping_budget(mappings: int, /) -> None: ...

class File:
    def __init__(self, path: bytes, identity: FileIdentity, scattered: bool) -> None: ...
    @staticmethod
    def in_memory(name: bytes, array: NDArray[Any], /) -> File: ...

class Shard:
    def __init__(
        self,
        file: File,
        width: int,
        run_offsets: ArrayLike,
        run_tokens: ArrayLike,
        ends: File | None,
        /,
    ) -> None: ...

class Corpus:
    def __init__(
        self, shards: Sequence[Shard], separator: int | None, separator_first: bool, /
    ) -> None: ...
    @property
    def num_tokens(self) -> int: ...
    @property
    def num_documents(self) -> int: ...
    @property
    def has_index(self) -> bool: ...
    @property
    def width(self) -> int: ...
    def tokens(self, start: int, count: int, /) -> NDArray[np.unsignedinteger[Any]]: ...
    def document_starts(self, first: int, count: int, /) -> NDArray[np.uint64]: ...
    def indexed(self) -> Corpus: ...
    def select(self, firsts: ArrayLike, counts: ArrayLike, /) -> Corpus: ...

class Prompt:
    def __init__(self, shortest: int, longest: int, min_completion: int, masked: bool) -> None: ...

class Rows:
    @property
    def size(self) -> int: ...
    @property
    def num_tokens(self) -> int: ...

def windows(corpus: Corpus, length: int, pad_id: int, across_files: bool, /) -> Rows: ...
def padded(
    corpus: Corpus,
    length: int,
    pad_id: int,
    split: bool,
    min_length: int,
    trim_to_multiple: int,
    prompt: Prompt,
    /,
) -> Rows: ...
def packed(corpus: Corpus, length: int, pad_id: int, /) -> Rows: ...

class Request:
    def __init__(
        self,
        rows: Rows,
        batch_size: int,
        fields: Sequence[int],
        max_seqlen: bool,
        mask_boundaries: bool,
        resident: bool,
    ) -> None: ...
    @property
    def max_slot_bytes(self) -> int: ...

class HostBatches:
    def __init__(
        self,
        request: Request,
        schedule: Schedule,
        depth: int,
        threads: int,
        fields: dict[str, int | None],
        wrap: Callable[[NDArray[Any]], Any],
        /,
    ) -> None: ...
    def next(self) -> dict[str, Any]: ...
    def close(self) -> None: ...

class StagedBatches:
    def __init__(
        self,
        request: Request,
        schedule: Schedule,
        buffers: Sequence[NDArray[np.uint8]],
        threads: int,
        /,
    ) -> None: ...
    def take(self) -> tuple[int, int, int, int, int, int, int, int]: ...
    def release(self) -> None: ...
    def close(self) -> None: ...

class Fetcher:
    def __init__(self, rows: Rows, /) -> None: ...
    def fetch(self, ids: ArrayLike, /) -> NDArray[np.int64]: ...
