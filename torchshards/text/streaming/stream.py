"""Tokenises text into rows while a model trains, with no prepared corpus."""

from collections.abc import Generator, Iterator, Mapping
from contextlib import closing
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path
from typing import Any, Literal, TypeVar

import torch
from torch.utils.data import get_worker_info

from torchshards import _C
from torchshards.common import arguments, fingerprint
from torchshards.common.errors import DataError, warn
from torchshards.common.ranks import resolve_rank, warn_if_no_longer_alone
from torchshards.loading.accelerate_check import accelerate_sharing
from torchshards.order.state_checksum import StateFormat
from torchshards.storage.remote.path import AnyPath
from torchshards.text.encoder import Bundle, Encoder, bundles, warn_of_repairs
from torchshards.text.read import filters
from torchshards.text.read.inputs import Inputs, SequentialInput, chunks_of, resolve
from torchshards.text.read.mask_columns import warn_of_masks
from torchshards.text.read.options import TextOptions
from torchshards.text.streaming.background import in_background, until_stopped
from torchshards.text.streaming.batches import Groups, RowStream, StreamShape
from torchshards.text.streaming.rows import RowStart, StreamRow, documents, windows
from torchshards.text.tokenizers.base import Encoded
from torchshards.text.tokenizers.load import load_tokenizer
from torchshards.text.tokenizers.tokenizer import backend_of, warn_of_choices
from torchshards.tokens.files import sample_of

_STATE = StateFormat(
    "torchshards-stream-state", "stream state", ("cursor", "worker", "worker_ended", "run")
)
# A state stores the cursor's fields under these keys, which must never change.
_STORED_CURSOR = ("epoch", "bundle", "offset", "buffer", "used")
# These are the slots of the tensor that a stream shares with its DataLoader workers.
_IS_READ_BY_WORKERS, _CHOSEN_EPOCH, _SET_EPOCH_CALLS = range(3)
# With little text, a worker may get no bundle in one epoch and one in the next, because the files
# are shuffled. It stops only after this many empty epochs in a row.
_EMPTY_EPOCHS_TO_GIVE_UP = 50
Item = TypeVar("Item")


@dataclass(frozen=True)
class _Cursor:
    """A position in the stream: where the current shuffle buffer starts, and how much is used.

    A bundle is a group of chunks that are tokenised together.
    """

    epoch: int = 0
    bundle: int = 0  # The shuffle buffer starts in this one of the worker's bundles,
    offset: int = 0  # after this many of its tokens, or of its documents with rows="documents".
    buffer: int = 0  # The number of the shuffle buffer within the epoch.
    used: int = 0  # How many of its rows have been handed out, on all ranks together.

    def counts(self) -> tuple[int, ...]:
        """The fields, in the order of _STORED_CURSOR."""
        return self.epoch, self.bundle, self.offset, self.buffer, self.used

    @property
    def is_inside_epoch(self) -> bool:
        return self != _Cursor(self.epoch)


def stream(
    inputs: Any,
    tokenizer: Any,
    seq_len: int = 2048,
    *,
    rows: Literal["windows", "documents"] = "windows",
    shuffle_buffer: int = 4096,
    seed: int = 0,
    epochs: int | None = 1,
    rank: int | None = None,
    world_size: int | None = None,
    keep_eos: bool = True,
    storage_options: Mapping[str, Any] | None = None,
    **text_options: Any,
) -> "TextStream":
    """An IterableDataset of int64 rows, tokenised in the background as they are needed.

    `inputs`, `tokenizer` and `text_options` are as for `prepare`; `seed`, `rank`, `world_size` and
    `epochs` are as for a Loader. Every rank gets the same number of rows. The `batches` method of
    the result gives batches like a Loader's.

    Args:
        rows: windows of exactly `seq_len` tokens, or documents truncated to that.
        shuffle_buffer: this many rows are shuffled at a time, and the files' order each epoch.
            0 keeps the text's order.
        keep_eos: a document that is truncated still ends with its end-of-text id.
        storage_options: for fsspec, where the inputs are in object storage.
    """
    options = TextOptions.of(text_options)
    settings = {
        "seq_len": arguments.integer("seq_len", seq_len, 1),
        "rows": arguments.choice("rows", rows, ("windows", "documents")),
        "shuffle_buffer": arguments.integer("shuffle_buffer", shuffle_buffer),
        "seed": str(arguments.seed(seed)),
    }
    if not arguments.flag("keep_eos", keep_eos) and rows == "documents":
        settings["keep_eos"] = False  # States from before this option have no such key.
    epochs = None if epochs is None else arguments.integer("epochs", epochs, 1)
    found = resolve(inputs, options, storage_options=storage_options)
    warn_of_masks(found, options)
    loaded = load_tokenizer(tokenizer)
    encoder = Encoder.of(loaded, options)
    warn_of_choices(loaded, bos=options.bos, eos=options.eos, given=text_options)
    made = TextStream(found, encoder, settings, epochs, *resolve_rank(rank, world_size))
    made._world_size_was_given = world_size is not None
    return made


class TextStream(RowStream):
    """Rows that are tokenised from text as they are needed. Get one from `stream`.

    Each rank tokenises all the text and keeps its own rows. So ranks end together, and resume on
    any world size, with no communication. A rank's DataLoader workers divide the text between them.
    """

    _world_size_was_given = True
    _has_warned_of_repairs = False

    def __init__(
        self,
        inputs: Inputs,
        encoder: Encoder,
        settings: dict[str, Any],
        epochs: int | None,
        rank: int,
        world_size: int,
    ) -> None:
        assert encoder.tokenizer is not None
        self._inputs, self._encoder, self._settings = inputs, encoder, settings
        self._epochs, self._world_size = epochs, world_size
        files = [entry for entry in inputs.entries if isinstance(entry, AnyPath)]
        samples = [sample_of(file, 3) for file in files]
        tokenizer = encoder.tokenizer
        # A state is loaded only if it was saved with the same values here.
        self._run = settings | {
            "inputs": fingerprint.of_json([len(inputs.entries), samples])[:32],
            "tokenizer": fingerprint.of_json(
                [backend_of(tokenizer).fingerprint(), tokenizer.bos_id, tokenizer.eos_id]
            )[:32],
            "options": fingerprint.of_json(encoder.options.identity())[:32],
        }
        pad_id = next(id_ for id_ in (tokenizer.pad_id, tokenizer.eos_id, 0) if id_ is not None)
        length = settings["seq_len"]
        super().__init__(
            StreamShape(length, rank, world_size, pad_id, self._run["tokenizer"], epochs)
        )
        self._cursor = _Cursor()
        # From loading a state until reading starts, this is the worker that saved the state.
        self._saved_by: list[int] | None = None
        self._worker_ended = self._started = False
        # DataLoader workers read copies of this stream, and communicate with it through this.
        self._shared = torch.zeros(3, dtype=torch.int64, device="cpu")
        self._shared.share_memory_()  # type: ignore[no-untyped-call]
        self._calls_seen = 0

    def set_epoch(self, epoch: int) -> None:
        """Starts that epoch, unless a state from within it has just been loaded.

        A DataLoader with workers needs it, since they read copies of this stream.
        """
        self._check_is_shared_once()  # Accelerate calls set_epoch before it starts any workers.
        self._shared[_CHOSEN_EPOCH] = arguments.integer("epoch", epoch)
        self._shared[_SET_EPOCH_CALLS] += 1
        self._follow_set_epoch()

    def _follow_set_epoch(self) -> None:
        """Applies the latest call of set_epoch, which may have been made in another process."""
        epoch, calls = int(self._shared[_CHOSEN_EPOCH]), int(self._shared[_SET_EPOCH_CALLS])
        if calls != self._calls_seen and not (self._saved_by and self._cursor.epoch == epoch):
            if self._saved_by and epoch < self._cursor.epoch:
                warn(
                    f"set_epoch({epoch}) goes back from the state that was just loaded, which is "
                    f"in epoch {self._cursor.epoch}, so rows will repeat. To resume, call "
                    f"set_epoch({self._cursor.epoch}); with Accelerate, on its DataLoader."
                )
            self._cursor, self._saved_by = _Cursor(epoch), None
        self._calls_seen = calls

    def state_dict(self) -> dict[str, Any]:
        """The position after the last row handed out: small, JSON, and equal on all ranks."""
        if get_worker_info() is None and self._shared[_IS_READ_BY_WORKERS]:
            raise RuntimeError(
                "DataLoader workers are reading this stream, so only they know its position. "
                "Use num_workers=0 (tokenising runs in the background anyway), or torchdata's "
                "StatefulDataLoader and its state_dict."
            )
        position = {
            "cursor": dict(zip(_STORED_CURSOR, self._cursor.counts(), strict=True)),
            "worker": list(self._saved_by or _worker()),
            "worker_ended": self._worker_ended,
        }
        return _STATE.seal({**position, "run": dict(self._run)})

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Continues the run that gave `state_dict`. Earlier text is read but not tokenised."""
        with _STATE.opened(state_dict) as state:
            counts = [state["cursor"][name] for name in _STORED_CURSOR]
            number, workers = state["worker"]
            if not all(
                type(count) is int and 0 <= count < 2**62 for count in [*counts, number, workers]
            ):
                raise ValueError("its position is not made of counts")
            if number >= workers or state["worker_ended"] not in (False, True):
                raise ValueError("its worker is not valid")
            saved, wanted = ({"keep_eos": True} | run for run in (state["run"], self._run))
            differing = [key for key, value in wanted.items() if saved[key] != value]
        if differing == ["options"] and self._filter_hash_may_be_outdated(state_dict["version"]):
            warn(
                f"{self._inputs.name}: the state's text options cannot be checked, because an "
                "earlier torchshards saved it and the filter uses a torchshards object. Make sure "
                "that the filter and the other text options are those of the saved run."
            )
        elif differing:
            raise DataError(
                f"{self._inputs.name}: the state was saved with other {', '.join(differing)}. Use "
                "the data and settings of the saved run, or start a new one without the state."
            )
        self._cursor, self._saved_by = _Cursor(*counts), [number, workers]
        self._worker_ended = bool(state["worker_ended"])

    def _filter_hash_may_be_outdated(self, state_version: int) -> bool:
        """Version 1 hashed a filter's corpus or rows through pickles that have since changed."""
        keep = self._encoder.options.filter
        return state_version == 1 and keep is not None and filters.uses_torchshards_objects(keep)

    def _check_is_shared_once(self) -> bool:
        """Raises or warns if both the stream and Accelerate divide the rows between processes.

        Returns whether Accelerate is known to divide them.
        """
        sharing = accelerate_sharing(self)
        if sharing and self._world_size > 1:
            cause = (
                f"{self._inputs.name}: this stream keeps one row in {self._world_size} for its rank"
            )
            way_out = (
                "Pass world_size=1 to ts.stream, or do not give its DataLoader to "
                "accelerator.prepare."
            )
            again = f"Accelerate shares those between {sharing.processes} processes again"
            if not sharing.is_certain:
                warn(
                    f"{cause}. If a prepared DataLoader reads it through another dataset, {again}, "
                    f"so the others are never read. {way_out}"
                )
                return False
            message = f"{cause}, and {again}, so the others are never read. {way_out}"
            if not self._world_size_was_given or self._world_size == sharing.processes:
                raise DataError(message)
            warn(message)  # The user may be dividing the text between several jobs.
        return sharing is not None and sharing.is_certain

    def __getstate__(self) -> dict[str, Any]:
        # A spawned DataLoader worker cannot see Accelerate's DataLoader, so check on its behalf.
        self._check_is_shared_once()
        return vars(self)

    def _mark(self) -> Any:
        return self._cursor, self._saved_by, self._worker_ended

    def _rewind(self, mark: Any) -> None:
        self._cursor, self._saved_by, self._worker_ended = mark

    def _is_at_a_start(self) -> bool:
        return not self._cursor.is_inside_epoch

    def _groups(self, world_size: int) -> Groups:
        is_shared_outside = self._check_is_shared_once()
        if self._world_size == 1 and not (self._world_size_was_given or is_shared_outside):
            warn_if_no_longer_alone("stream")
        worker = _worker()
        self._shared[_IS_READ_BY_WORKERS] = get_worker_info() is not None
        self._follow_set_epoch()
        for entry in self._inputs.entries:
            if isinstance(entry, SequentialInput) and not entry.can_be_reread:
                self._check_single_reading(entry, worker[1])
        if self._saved_by not in (None, worker) and self._cursor.is_inside_epoch:
            raise DataError(
                f"the stream state was saved by worker {self._saved_by} (number, count) and cannot "
                f"be resumed by {worker}. Use the same num_workers as the saved run."
            )
        # torchdata restarts a worker that had finished, which must not run on into a new epoch.
        was_restored, self._saved_by = self._saved_by is not None, None
        self._worker_ended = was_restored and self._worker_ended
        return self._grouped_rows(world_size, *worker)

    def _check_single_reading(self, entry: SequentialInput, workers: int) -> None:
        if workers > 1:
            raise DataError(f"{entry.name}: cannot be shared by workers. Use num_workers=0.")
        if self._started and isinstance(entry.contents, Iterator | Path | str):
            raise DataError(f"{entry.name}: can be read only once. Keep the first iter() of it.")

    def _grouped_rows(self, world_size: int, worker: int, workers: int) -> Groups:
        if self._worker_ended:
            return
        self._check_is_shared_once()  # A stateful DataLoader calls iter() before its loop starts.
        epochs, empty_epochs, self._started = self._epochs, 0, True
        end = None if epochs is None else (self._cursor.epoch // epochs + 1) * epochs
        while self._cursor.epoch != end:
            start, handed_out = self._cursor, False
            with closing(in_background(self._shuffle_buffers(start, worker, workers))) as buffers:
                rows = (
                    (cursor, used + 1, buffer[used])
                    for cursor, buffer in buffers
                    for used in range(cursor.used, len(buffer))
                )
                # A group has one row for each rank. A last group that is short is dropped.
                while len(group := list(islice(rows, world_size))) == world_size:
                    last, used, _ = group[-1]
                    self._cursor = _Cursor(last.epoch, last.bundle, last.offset, last.buffer, used)
                    handed_out = True
                    yield [row for _, _, row in group]
            self._cursor = _Cursor(start.epoch + 1)
            empty_epochs = 0 if handed_out or start.is_inside_epoch else empty_epochs + 1
            if empty_epochs == _EMPTY_EPOCHS_TO_GIVE_UP:  # There is no text for this worker.
                break
            if empty_epochs and not worker:
                raise DataError(
                    f"{self._inputs.name}: epoch {start.epoch} has fewer than {world_size} "
                    "rows, one for each rank. Use more text or a shorter seq_len. An iterator can "
                    "be read only once."
                )
        self._worker_ended = get_worker_info() is not None

    def _shuffled(self, items: list[Item], *key: int) -> list[Item]:
        if not self._settings["shuffle_buffer"] or not items:
            return items
        seed = int(fingerprint.of_json([self._settings["seed"], *key])[:16], 16)
        order = _C.Order(len(items), _C.Shuffle.feistel, seed).rows(0, 0, len(items))
        return [items[i] for i in order.tolist()]

    def _shuffle_buffers(
        self, start: _Cursor, worker: int, workers: int
    ) -> Generator[tuple[_Cursor, list[StreamRow]], None, None]:
        """Yields the shuffled rows of each shuffle buffer, with a cursor that points at it."""
        rows = self._rows_in_text_order(start, worker, workers)
        size, cursor = self._settings["shuffle_buffer"] or 64, start
        while placed := list(islice(rows, size)):
            bundle, offset = placed[0][0]
            cursor = replace(cursor, bundle=bundle, offset=offset)
            buffer = [row for _, row in placed]
            yield cursor, self._shuffled(buffer, start.epoch, worker, cursor.buffer)
            cursor = replace(cursor, buffer=cursor.buffer + 1, used=0)

    def _rows_in_text_order(
        self, start: _Cursor, worker: int, workers: int
    ) -> Iterator[tuple[RowStart, StreamRow]]:
        """Yields each row from `start` on, with the place where it starts."""
        encoder, length = self._encoder, self._settings["seq_len"]
        assert encoder.tokenizer is not None
        backend_of(encoder.tokenizer).prepare_for_bulk()
        entries = self._shuffled(self._inputs.entries, start.epoch)
        chunks = (chunk for entry in entries for chunk in chunks_of(entry, encoder.options))
        own = islice(bundles(until_stopped(chunks)), worker + start.bundle * workers, None, workers)
        encoded, place = map(self._encode, own), (start.bundle, start.offset)
        if self._settings["rows"] == "windows":
            return windows(encoded, place, length, encoder.dtype)
        kept_eos_id = encoder.tokenizer.eos_id if self._settings.get("keep_eos", True) else None
        return documents(encoded, place, length, kept_eos_id)

    def _encode(self, bundle: Bundle) -> Encoded:
        found, counts = self._encoder.encode(bundle)
        if counts["repaired"] and not self._has_warned_of_repairs:
            self._has_warned_of_repairs = True
            warn_of_repairs(f"{self._inputs.name}, so far", counts["repaired"])
        return found.encoded


def _worker() -> list[int]:
    """This DataLoader worker's number, and how many there are."""
    info = get_worker_info()
    return [info.id, info.num_workers] if info else [0, 1]
