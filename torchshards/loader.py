"""The Loader: rows in a seeded order, as batches on a device."""

import os
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch

from torchshards import _C, arguments, machine, state
from torchshards.device import check_device, make_feed
from torchshards.device.feed import Feed
from torchshards.errors import DataError
from torchshards.fields import Batch, BatchSpec, check_fields
from torchshards.order import Shuffle, make_order, shuffle_name
from torchshards.ranks import resolve_rank
from torchshards.rows import Rows
from torchshards.state import Position

# Feeds inherited through fork. Freeing one could call into CUDA, which a child must never do.
_inherited: list[Feed] = []


class Loader:
    """Prefetched batches, each a dict of the fields asked for. A batch is yours to keep.

    Args:
        batch_size: rows on this rank. Step s takes positions [s * G, (s + 1) * G) of the order,
            where G = batch_size * world_size, and rank r the r-th contiguous part of those.
        shuffle: a new permutation each epoch, or False, or "affine" for runs that began with it.
        epochs: how many one `for` loop runs. None is endless, and batches run across epoch ends.
        drop_last: drop the rows that do not fill an epoch's last step, or fill it with masked rows.
        fields: any of input_ids, targets, labels, attention_mask, lengths, position_ids,
            document_ids, cu_seqlens, max_seqlen, row_ids, source_ids and prompt_lengths.
        mask_boundaries: put -100 wherever a token would be predicted from another document.
        rank, world_size: default to torch.distributed, then RANK and WORLD_SIZE, then 0 and 1.
        threads: background reader threads. With 0, the caller's thread does all the reading.
        resident: keep the whole corpus on the GPU, narrow, and send no tokens after that.
        out: tensors, by field, to write every batch to, as CUDA graphs need. Each batch then
            overwrites the one before.
    """

    def __init__(
        self,
        rows: Rows,
        batch_size: int,
        *,
        seed: int = 0,
        shuffle: Shuffle = True,
        epochs: int | None = 1,
        drop_last: bool = True,
        fields: Iterable[str] = ("input_ids", "targets"),
        mask_boundaries: bool = False,
        device: str | int | torch.device = "cpu",
        rank: int | None = None,
        world_size: int | None = None,
        threads: int | None = None,
        resident: bool = False,
        out: Mapping[str, torch.Tensor] | None = None,
    ) -> None:
        if not isinstance(rows, Rows):
            raise TypeError(
                f"a Loader takes rows, not {type(rows).__name__}: "
                "pass corpus.windows(T), corpus.padded(T) or corpus.packed(T)"
            )
        self._device = check_device(device)
        self._spec = BatchSpec(
            rows,
            arguments.integer("batch_size", batch_size, 1),
            check_fields(fields),
            bool(mask_boundaries),
            resident=bool(resident) and self._device.type != "cpu",
        )
        self._out = dict(out or {})
        self._spec.check_out(self._out, self._device)
        self._rank, self._world_size = resolve_rank(rank, world_size)
        self._threads = arguments.integer(
            "threads", machine.reader_threads() if threads is None else threads, 0, 1024
        )
        self._seed, self._shuffle = arguments.seed(seed), shuffle_name(shuffle)
        self._epochs = None if epochs is None else arguments.integer("epochs", epochs, 1, 2**31)
        self._drop_last = bool(drop_last)
        self._step_rows = self._spec.batch_size * self._world_size
        if self._epochs and self._drop_last and len(rows) < self._step_rows:
            raise DataError(
                f"{rows.corpus._name}: one step needs {self._step_rows:,} rows (batch_size "
                f"{batch_size} x world_size {self._world_size}), but there are {len(rows):,}. "
                "Use a smaller batch or shorter rows, drop_last=False or epochs=None."
            )
        self._feed: Feed | None = None
        self._running_in: int | None = None  # the process whose threads are reading ahead
        self._closed = False
        self._move_to(Position(0, 0, 0))

    @property
    def rows(self) -> Rows:
        return self._spec.rows

    @property
    def batch_size(self) -> int:
        return self._spec.batch_size

    @property
    def rank(self) -> int:
        return self._rank

    @property
    def world_size(self) -> int:
        return self._world_size

    @property
    def threads(self) -> int:
        return self._threads

    @property
    def step(self) -> int:
        """How many batches the run has handed out: the number of the next one."""
        return self._origin.step + self._taken

    def __len__(self) -> int:
        """The steps in one whole `for` loop, on every rank."""
        if self._epochs is None:
            raise TypeError("a Loader with epochs=None is endless and has no length")
        return self._epochs * self._schedule.steps_in(len(self.rows))

    def __bool__(self) -> bool:
        return True

    def __iter__(self) -> Iterator[Batch]:
        """Continues an unfinished pass, or else starts one of fresh epochs."""
        self._check_open()
        # Some trainers take exactly len(loader) batches and never ask for one more.
        if self._pass_start < self._taken == self._pass_end:
            self._start_next_pass()
        return self._batches()

    def _batches(self) -> Iterator[Batch]:
        while self._taken != self._pass_end:
            yield self._take()
        self._start_next_pass()

    def _take(self) -> Batch:
        try:
            if self._running_in != os.getpid():
                self._start()
            batch = self._next_batch()
            self._taken += 1
        except BaseException:
            self._stop()  # the next attempt reads this step again, so none is ever skipped
            raise
        return batch

    def seek(self, step: int) -> None:
        """Makes the next batch the one that an unbroken run with these settings has at `step`."""
        step = arguments.integer("step", step)
        if self._epochs is None:
            epoch, offset = divmod(step * self._step_rows, len(self.rows))
        else:
            epoch, steps = divmod(step, self._schedule.steps_in(len(self.rows)))
            offset = steps * self._step_rows
        self._move_to(Position(arguments.integer("the epoch of that step", epoch), offset, step))

    def state_dict(self) -> dict[str, Any]:
        """The position after the last batch handed out: small, JSON, and equal on all ranks."""
        if self._taken == self._pass_start:
            epoch, offset = self._pass_cursor
        else:
            epoch, offset = self._schedule.after(self._taken)
        return state.save(self._describe_run(), Position(epoch, offset, self.step))

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Continues a saved run, at any batch size and on any number of ranks."""
        self._move_to(state.load(self._describe_run(), state_dict, self.rows.corpus._name))

    def close(self) -> None:
        """Ends the threads and frees the buffers. Batches and `state_dict` stay usable."""
        self._closed = True
        self._stop()
        self._feed = None

    def __enter__(self) -> "Loader":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __getstate__(self) -> dict[str, Any]:
        settings = {k: v for k, v in vars(self).items() if k not in ("_schedule", "_next_batch")}
        return {**settings, "_feed": None, "_running_in": None, "saved": self.state_dict()}

    def __setstate__(self, settings: dict[str, Any]) -> None:
        vars(self).update(settings)
        self.load_state_dict(vars(self).pop("saved"))

    def _describe_run(self) -> dict[str, Any]:
        return state.describe_run(self.rows, self._shuffle, self._seed)

    def _schedule_from(self, epoch: int, offset: int) -> _C.Schedule:
        tail = _C.Tail.drop if self._drop_last else _C.Tail.fill
        return _C.Schedule(
            make_order(len(self.rows), self._shuffle, self._seed),
            self.batch_size,
            self._rank,
            self._world_size,
            _C.Tail.carry_over if self._epochs is None else tail,
            epoch,
            offset,
        )

    def _move_to(self, position: Position) -> None:
        self._stop()
        self._schedule = self._schedule_from(position.epoch, position.offset)
        self._origin, self._taken = position, 0
        self._start_pass(position.epoch, position.offset)

    def _start_pass(self, epoch: int, offset: int) -> None:
        """Passes end at multiples of `epochs`. Their bounds are in steps since the origin."""
        self._pass_cursor, self._pass_start = (epoch, offset), self._taken
        self._pass_end: int | None = None
        if self._epochs is not None:
            steps_in, size = self._schedule.steps_in, len(self.rows)
            later_epochs = self._epochs - 1 - epoch % self._epochs
            self._pass_end = self._taken + steps_in(size - offset) + later_epochs * steps_in(size)

    def _start_next_pass(self) -> None:
        assert self._epochs is not None
        self._start_pass((self._pass_cursor[0] // self._epochs + 1) * self._epochs, 0)

    def _start(self) -> None:
        self._check_open()
        self._stop()
        if self._feed is None:
            self._feed = make_feed(self._spec, self._device, self._threads, self._out)
        schedule = self._schedule_from(*self._schedule.after(self._taken))
        self._next_batch = self._feed.start(schedule)
        self._running_in = os.getpid()

    def _stop(self) -> None:
        running_in, self._running_in = self._running_in, None
        vars(self).pop("_next_batch", None)
        if self._feed is not None and running_in == os.getpid():
            self._feed.stop()
        elif self._feed is not None and running_in is not None:
            _inherited.append(self._feed)
            self._feed = None

    def _check_open(self) -> None:
        if self._closed:
            raise ValueError("this Loader is closed")
