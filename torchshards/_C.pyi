from collections.abc import Callable, Sequence
from typing import Any, ClassVar, TypeAlias, overload

import numpy as np
from numpy.typing import ArrayLike, NDArray

class Shuffle:
    none: ClassVar[Shuffle]
    feistel: ClassVar[Shuffle]
    affine: ClassVar[Shuffle]

class Remainder:
    drop: ClassVar[Remainder]
    fill: ClassVar[Remainder]
    carry_over: ClassVar[Remainder]

class Blocks:
    def __init__(self, sizes: ArrayLike, /) -> None: ...
    def __len__(self) -> int: ...

class Order:
    @overload
    def __init__(self, size: int, shuffle: Shuffle, seed: int, source: int = 0) -> None: ...
    @overload
    def __init__(self, blocks: Blocks, window: int, seed: int, source: int, /) -> None: ...
    def grown(self, drawn: int, epoch: int, parts: Sequence[Order]) -> Order: ...
    @staticmethod
    def of_documents(
        tokens: int,
        length: int,
        track_bits: int,
        drawn: int,
        epoch: int,
        served: Sequence[tuple[int, int]],
        repeats_first: bool,
        seed: int,
        source: int,
    ) -> Order: ...
    def key(self, epoch: int, /) -> int: ...
    def rows(self, epoch: int, first: int, count: int, /) -> NDArray[np.uint64]: ...

class Interleave:
    def __init__(self, weights: NDArray[np.uint64], /) -> None: ...
    def counts(self, positions: int, /) -> NDArray[np.uint64]: ...
    def longest_within(self, limits: NDArray[np.uint64], most: int, /) -> int: ...

class MixtureInterval:
    def __init__(
        self,
        start: int,
        stop: int,
        interleave: Interleave,
        sources: Sequence[int],
        drawn: Sequence[int],
        refusal: str,
        /,
    ) -> None: ...

class Mixture:
    def __init__(
        self, orders: Sequence[Order], intervals: Sequence[MixtureInterval], /
    ) -> None: ...
    def draw(self, first: int, count: int, /) -> tuple[list[int], list[int], list[int]]: ...

class Steps:
    def __init__(
        self, epoch_rows: int, step_rows: int, remainder: Remainder, origin: Sequence[int], /
    ) -> None: ...
    def start_of(self, step: int, /) -> list[int]: ...
    def step_of(self, position: int, /) -> int | None: ...
    def after(self, steps: int, /) -> list[int]: ...

class Assign:
    position: ClassVar[Assign]
    locality: ClassVar[Assign]
    cost: ClassVar[Assign]

class Schedule:
    def __init__(
        self,
        sequence: Order | Mixture,
        steps: Steps,
        rank: int,
        world_size: int,
        assign: Assign = ...,
        micro_batches: int = ...,
        taken: int = ...,
    ) -> None: ...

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
    def stamp(self) -> int: ...
    @property
    def sample(self) -> int: ...

def identify(path: bytes, probes: int, /) -> FileIdentity: ...
def check_unchanged(path: bytes, identity: FileIdentity, /) -> None: ...
def hold_open(descriptor: int, /) -> object: ...
def probe_offsets(size: int, probes: int, /) -> list[int]: ...
def sample_of(size: int, blocks: Sequence[bytes], /) -> int: ...
def next_piece() -> tuple[int, int]: ...
def finish_piece(handle: int, number: int, error: bytes, /) -> None: ...
def size_with_checksums(size: int, /) -> int: ...
def piece_checksums(prefix: bytes, number: int, parts: Sequence[bytes], /) -> bytes: ...
def block_checksums(parts: Sequence[bytes | memoryview], /) -> bytes: ...
def unmap_idle_pieces(wait: bool, /) -> None: ...
def mapping_budget() -> int: ...
def set_mapping_budget(mappings: int, /) -> None: ...

CHECKSUM_BLOCK_BYTES: int

class KnownFile:
    def __init__(self, path: bytes, identity_or_size: FileIdentity | int, /) -> None: ...
    @property
    def size(self) -> int: ...
    def sample(self, probes: int, /) -> int: ...

class Reads:
    hinted: ClassVar[Reads]
    explicit: ClassVar[Reads]
    unmapped: ClassVar[Reads]
    @property
    def name(self) -> str: ...

class CheckedBlocks:
    at_the_ends: ClassVar[CheckedBlocks]
    once: ClassVar[CheckedBlocks]
    always: ClassVar[CheckedBlocks]

class File:
    def __init__(self, file: KnownFile, scattered: bool, reads: Reads, /) -> None: ...
    @property
    def size(self) -> int: ...
    def read(self, offset: int, size: int, /) -> bytes: ...
    def checked(
        self,
        size: int,
        table: File | None,
        table_offset: int,
        blocks: CheckedBlocks,
        sha256: str,
        way_out: str,
        /,
    ) -> File: ...
    @staticmethod
    def in_memory(name: bytes, array: NDArray[Any], /) -> File: ...
    @staticmethod
    def pinned(path: bytes, /) -> File: ...
    @staticmethod
    def remote(
        name: bytes, prefix: bytes, size: int, stride: int, overlap: int, handle: int, /
    ) -> File: ...

class Index:
    @staticmethod
    def of_some_ends(file: File, first: int, count: int, /) -> Index: ...
    @staticmethod
    def of_ends(file: File, /) -> Index: ...
    @staticmethod
    def listed(name: bytes, ends: ArrayLike, /) -> Index: ...
    @staticmethod
    def of_sequences(
        file: File,
        sequences: int,
        documents: int,
        lengths_at: int,
        starts_at: int,
        table_at: int,
        width: int,
        /,
    ) -> Index: ...

class Shard:
    def __init__(
        self,
        file: File,
        width: int,
        is_signed: bool,
        run_offsets: ArrayLike,
        run_tokens: ArrayLike,
        index: Index | None,
        block_bytes: int,
        /,
    ) -> None: ...
    def add_loss_mask(
        self,
        file: File,
        item_bits: int,
        are_labels: bool,
        run_bits: ArrayLike,
        run_tokens: ArrayLike,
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
    @property
    def has_loss_masks(self) -> bool: ...
    @property
    def first_documents(self) -> list[int]: ...
    def stored_position(self, position: int, /) -> int: ...
    def place_of(self, position: int, /) -> tuple[int, int]: ...
    def document_at(self, position: int, /) -> int: ...
    def tokens(self, start: int, count: int, /) -> NDArray[np.unsignedinteger[Any]]: ...
    def document_starts(self, first: int, count: int, /) -> NDArray[np.uint64]: ...
    def indexed(self) -> Corpus: ...
    @property
    def is_in_stored_order(self) -> bool: ...
    def write_ends(self, shard: int, write: Callable[[bytes], object], /) -> int: ...
    def with_indexes(self, indexes: Sequence[Index | None], /) -> Corpus: ...

def select_ranges(
    corpus: Corpus, firsts: ArrayLike, counts: ArrayLike | None, as_one_file: bool, /
) -> Corpus: ...
def select_mask(corpus: Corpus, is_kept: NDArray[np.bool_], /) -> Corpus: ...
def selection_hash(corpus: Corpus, /) -> list[int]: ...
def stored_numbers(corpus: Corpus, first: int, count: int, /) -> NDArray[np.uint64]: ...
def draws_holding(
    rows: Rows, order: Order, indexed: Corpus, document: int, first: int, count: int, /
) -> NDArray[np.uint64]: ...
def count_untrained(indexed: Corpus, first: int, count: int, /) -> int: ...
def documents_in(indexed: Corpus, parts: Sequence[tuple[int, int]], /) -> NDArray[np.uint64]: ...

class Search:
    @staticmethod
    def for_ids(ids: Sequence[int], anchor: int, /) -> Search: ...
    @staticmethod
    def for_bytes(sought: bytes, pieces: Sequence[bytes], /) -> Search: ...
    def run(self, corpus: Corpus, first: int, count: int, /) -> NDArray[np.uint64]: ...

class Exclusions:
    def __init__(self, corpus: Corpus, documents: ArrayLike, /) -> None: ...

class Prompt:
    def __init__(
        self,
        shortest: int,
        longest: int,
        min_completion: int,
        masked: bool,
        is_drawn_within_row: bool = False,
    ) -> None: ...

class Rows:
    @property
    def size(self) -> int: ...
    @property
    def num_tokens(self) -> int: ...
    def blocks(self) -> Blocks: ...
    @property
    def lengths_hash(self) -> int: ...

def windows(corpus: Corpus, length: int, pad_id: int, across_files: bool, /) -> Rows: ...
def shuffled_windows(corpus: Corpus, length: int, pad_id: int, strip_tokens: int, /) -> Rows: ...

class Overflow:
    truncate: ClassVar[Overflow]
    split: ClassVar[Overflow]
    pack: ClassVar[Overflow]

class RowRule:
    def __init__(
        self,
        length: int,
        overflow: Overflow,
        min_length: int,
        pad_to_multiple: int,
        max_documents: int,
        /,
    ) -> None: ...

ROW_PLAN_VERSION: int

def write_row_plan(corpus: Corpus, rule: RowRule, write: Callable[[bytes], object], /) -> None: ...
def listed_rows(corpus: Corpus, length: int, pad_id: int, bounds: ArrayLike, /) -> Rows: ...
def planned_rows(
    corpus: Corpus,
    rule: RowRule,
    plan: File,
    pad_id: int,
    trim_to_multiple: int,
    prompt: Prompt,
    predicts_across_splits: bool,
    keeps_eos: bool,
    /,
) -> Rows: ...
def with_checksums(shards: Sequence[Shard], sha256s: Sequence[str], /) -> list[Shard]: ...

class Sources:
    def __init__(
        self, rows: Sequence[Rows], largest_ids: Sequence[int] = ..., length: int = 0
    ) -> None: ...
    def rows_of_step(
        self, schedule: Schedule, step: int, /
    ) -> list[tuple[int, int, list[tuple[int, int]]]]: ...
    def narrow_bytes(self, source: int, start: int, count: int, /) -> NDArray[np.uint8]: ...

class Request:
    def __init__(self, batch_size: int, /) -> None: ...
    def outputs(self) -> dict[str, str | None]: ...
    @property
    def usual_step_bytes(self) -> int: ...

class Pipeline:
    def __init__(
        self,
        request: Request,
        schedule: Schedule,
        threads: int,
        stagings: Sequence[NDArray[np.uint8] | None],
        conversions: Sequence[tuple[np.dtype[Any], Callable[[NDArray[Any]], Any]]],
        /,
    ) -> None: ...
    def next(self) -> dict[str, Any]: ...
    def take(self) -> tuple[int, int, dict[str, Any], tuple[int, ...]]: ...
    def move_to(self, staging: NDArray[np.uint8], /) -> None: ...
    def release(self) -> None: ...
    def close(self) -> None: ...

class Per:
    token: ClassVar[Per]
    row: ClassVar[Per]
    segment: ClassVar[Per]
    batch: ClassVar[Per]
    def __int__(self) -> int: ...

def token_fields() -> list[tuple[str, str, Per, bool]]: ...
def token_request(
    sources: Sources,
    fields: Sequence[str],
    batch_size: int,
    mask_boundaries: bool,
    max_segments: int,
    fetch_ahead_bytes: int,
    narrow: bool,
    resident: bool,
    exclusions: Sequence[Exclusions | None] = ...,
    in_chunks: Sequence[bool] = ...,
    chunk_memory: int = ...,
) -> Request: ...

class Fetcher:
    def __init__(self, sources: Sources, /) -> None: ...
    def fetch(
        self, sources: ArrayLike, ids: ArrayLike, keys: ArrayLike, /
    ) -> NDArray[np.int64]: ...

def supply_piece(handle: int, number: int, buffers: Sequence[Any], /) -> None: ...
def withdraw_piece(handle: int, number: int, /) -> bool: ...

_Fields: TypeAlias = list[tuple[str, int, str, tuple[int, ...] | None, NDArray[Any]]]

def crc32c(data: bytes, crc: int, /) -> int: ...
def encode_record(key: int, fields: list[Any], /) -> bytes: ...
def seal_compressed(key: int, body_bytes: int, body: bytes, /) -> bytes: ...
def append_record(data: int, index: int, record: bytes, durable: bool, /) -> int: ...
def count_intact(entries: bytes, /) -> int: ...
def read_record(
    path: bytes, key: int, offset: int, size: int, types: dict[str, Any], /
) -> tuple[NDArray[np.uint8], int, _Fields | None]: ...
def check_record(
    path: bytes, key: int, offset: int, record: NDArray[np.uint8], types: dict[str, Any], /
) -> tuple[NDArray[np.uint8], int, _Fields | None]: ...
def record_fields(
    path: bytes, key: int, offset: int, record: NDArray[np.uint8], types: dict[str, Any], /
) -> _Fields: ...

class RecordTable:
    def __init__(
        self,
        paths: Sequence[bytes],
        rows: ArrayLike,
        handle: int,
        typical_bytes: int,
        all_packed: bool,
        /,
    ) -> None: ...

class WantedField:
    def __init__(
        self,
        name: bytes,
        dtype: str,
        item_bytes: int,
        dimensions: int,
        pad: bytes,
        pad_shape: Sequence[int],
        usual_shape: Sequence[int],
        /,
    ) -> None: ...

class RecordContent:
    values: ClassVar[RecordContent]
    lengths: ClassVar[RecordContent]
    shapes: ClassVar[RecordContent]
    keys: ClassVar[RecordContent]
    row_ids: ClassVar[RecordContent]
    source_ids: ClassVar[RecordContent]

class RecordOutput:
    def __init__(self, name: bytes, content: RecordContent, field: int, /) -> None: ...

def record_request(
    rows: Request,
    sources: Sequence[RecordTable],
    fields: Sequence[WantedField],
    outputs: Sequence[RecordOutput],
    ahead_bytes: int,
    /,
) -> Request: ...

class ListLevel:
    def __init__(self, offset_bytes: int, fixed_size: int, /) -> None: ...

class SeriesColumn:
    def __init__(self, name: str, dtype: str, item_bytes: int, is_text: bool, /) -> None: ...

class StepTimes:
    def __init__(
        self,
        start_column: int,
        frequency_column: int,
        frequency: str,
        list: ListLevel,
        list_tick: int,
        has_time_zone: bool,
        /,
    ) -> None: ...

class ArrowBatch:
    def __init__(
        self,
        name: bytes,
        file: File | None,
        buffers: Sequence[tuple[int, int]],
        rows: int,
        channels: ListLevel,
        steps: ListLevel,
        value_type: int,
        ticks: Sequence[int],
        times: StepTimes,
        is_remote: bool,
        /,
    ) -> None: ...

class SeriesTable:
    def __init__(
        self,
        blocks: Sequence[ArrowBatch],
        columns: Sequence[SeriesColumn],
        handle: int,
        largest_bytes: int,
        /,
    ) -> None: ...
    def time_of_step(self, row: int, step: int, tick: int, /) -> int | None: ...
    def read(self, row: int, /) -> tuple[NDArray[np.floating[Any]], list[bytes | str | None]]: ...

class WindowRule:
    def __init__(
        self,
        future: int,
        stride: int,
        min_history: int,
        holdout: int,
        is_validation: bool,
        is_shifted: bool,
    ) -> None: ...

class SeriesWindows:
    def __init__(self, rule: WindowRule, lengths: ArrayLike, /) -> None: ...
    def first_row(self, series: int, /) -> int: ...
    def series_of(self, row: int, /) -> int: ...
    def split(self, row: int, series: int, length: int, /) -> int | None: ...

class SeriesShape:
    def __init__(
        self,
        batch_size: int,
        length: int,
        channels: int,
        bfloat16: bool,
        compact: bool,
        future: int,
        missing: float,
        ticks: dict[str, int],
        moves_start: bool,
    ) -> None: ...

def is_frequency(name: str, /) -> bool: ...
def series_fields(of_windows: bool, /) -> list[str]: ...
def series_request(
    sources: Sequence[tuple[SeriesTable, str, SeriesWindows | None]],
    shape: SeriesShape,
    fields: Sequence[str],
    cached_ahead_bytes: int,
    decoded_ahead_bytes: int,
    ahead_rows: int,
    /,
) -> Request: ...
