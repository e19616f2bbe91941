"""The Loader: rows in a seeded order, as batches on a device."""

import os
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from time import perf_counter
from typing import Any

import torch

from torchshards.common import arguments, machine
from torchshards.common.errors import DataError, warn
from torchshards.common.ranks import (
    resolve_rank,
    warn_if_copied_to_workers,
    warn_if_no_longer_alone,
)
from torchshards.dataset import ArrayRows
from torchshards.loading.feeds import Feeds, check_device
from torchshards.loading.loops import Loop, Loops, this_thread
from torchshards.loading.mix import Mix, sources_of
from torchshards.order import state
from torchshards.order.passes import Passes
from torchshards.order.shuffles import Shuffle, shuffle_name, warn_if_cache_is_too_small
from torchshards.order.skips import Skips
from torchshards.order.timeline import Cursor, Pace, Timeline
from torchshards.records.cache import RecordCache
from torchshards.source import Batch, BatchOptions, field_names
from torchshards.tokens.rows import Rows


class Loader:
    """Prefetched batches, each a dict of the fields asked for. A batch is yours to keep.

    Args:
        batch_size: rows on this rank. Step s takes positions [s * G, (s + 1) * G) of the order,
            where G = batch_size * world_size, and rank r the r-th contiguous part of those.
            To ramp it up, map the run's tokens so far to a size: {0: 8, 1e9: 16}.
        shuffle: a new permutation each epoch, or False; "block" for object storage and slow disks;
            or "affine" for runs that began with it.
        shuffle_window: how many tokens of each source the block shuffle draws on at a time.
        epochs: how many one `for` loop runs. None is endless, and batches run across epoch ends.
        drop_last: drop the rows that do not fill an epoch's last step, or fill it with masked rows.
        fields: any of input_ids, targets, labels, attention_mask, lengths, position_ids,
            document_ids, cu_seqlens, max_seqlen, row_ids, source_ids and prompt_lengths. The
            default is input_ids and targets, or for records and series, all that they have.
        mask_boundaries: put -100 wherever a token would be predicted from another document.
        rank, world_size: default to torch.distributed, then RANK and WORLD_SIZE, then 0 and 1.
        threads: background reader threads. With 0, the caller's thread does all the reading.
        resident: keep the whole corpus on the GPU, narrow, and send no tokens after that.
        out: tensors, by field, to write every batch to, as CUDA graphs need. Each batch then
            overwrites the one before.
        max_segments: give cu_seqlens max_segments + 1 entries in every batch, with its last value
            repeated, and make max_seqlen the row length. A batch with more segments is an error.
        check_ids: refuse a batch that holds an id outside the corpus's vocabulary, if its size is
            known.
    """

    _assumed_alone, _made_by_pid = False, 0  # for pickles that lack them

    def __init__(
        self,
        rows: Rows | ArrayRows | RecordCache | Mix,
        batch_size: int | Mapping[float, int],
        *,
        seed: int = 0,
        shuffle: Shuffle = True,
        shuffle_window: float | None = None,
        epochs: int | None = 1,
        drop_last: bool = True,
        fields: Iterable[str] | None = None,
        mask_boundaries: bool = False,
        device: str | int | torch.device = "cpu",
        rank: int | None = None,
        world_size: int | None = None,
        threads: int | None = None,
        resident: bool = False,
        out: Mapping[str, torch.Tensor] | None = None,
        max_segments: int | None = None,
        check_ids: bool = True,
    ) -> None:
        if isinstance(rows, RecordCache):
            rows = rows.rows()
        if not isinstance(rows, Rows | ArrayRows | Mix):
            raise TypeError(
                f"a Loader takes rows, not {type(rows).__name__}: "
                "pass corpus.windows(T), corpus.padded(T), corpus.packed(T), series.padded(T), "
                "a RecordCache or a Mix"
            )
        self._rows = rows
        self._sources = sources_of(rows)
        self._name = "the Mix" if isinstance(rows, Mix) else self._sources[state.ONLY_SOURCE].name
        self._device = check_device(device)
        self._rank, self._world_size = resolve_rank(rank, world_size)
        self._assumed_alone = world_size is None and self._world_size == 1
        self._made_by_pid = os.getpid()
        self._threads = arguments.integer(
            "threads", machine.reader_threads() if threads is None else threads, 0, 1024
        )
        self._seed, self._shuffle = arguments.seed(seed), shuffle_name(shuffle, shuffle_window)
        self._epochs = None if epochs is None else arguments.integer("epochs", epochs, 1, 2**31)
        self._drop_last = arguments.flag("drop_last", drop_last)
        self._paces = self._check_paces(batch_size)
        self._out = dict(out or {})
        if max_segments is not None:
            max_segments = arguments.integer("max_segments", max_segments, 1, 2**31 - 2)
        self._options = BatchOptions(
            field_names(fields),
            arguments.flag("mask_boundaries", mask_boundaries),
            arguments.flag("resident", resident),
            max_segments,
            arguments.flag("check_ids", check_ids),
        )
        self._closed = False
        self._set_up(Skips())
        self._feeds.check(pace.step_rows // self._world_size for pace in self._paces.values())
        if self._shuffle.startswith("block"):
            next(iter(self._sources.values())).check_block_shuffle()
        warn_if_cache_is_too_small(self._name, self._sources.values(), self._shuffle)

    def _check_paces(self, batch_size: Any) -> dict[int, Pace]:
        ramp = batch_size if isinstance(batch_size, Mapping) else {0: batch_size}
        sizes = arguments.by_tokens("batch_size", ramp, self._rows.length)
        if 0 not in sizes:
            raise ValueError("a batch_size ramp must start at 0 tokens")
        epoch_rows, paces = sum(map(len, self._sources.values())), {}
        rows = min(epoch_rows, self._rows._plan.end) if isinstance(self._rows, Mix) else epoch_rows
        for start, size in sizes.items():
            step_rows = arguments.integer("batch_size", size, 1) * self._world_size
            if self._epochs and self._drop_last and rows < step_rows:
                raise DataError(
                    f"{self._name}: one step needs {step_rows:,} rows (batch_size {size} x "
                    f"world_size {self._world_size}), but there are {rows:,}. "
                    "Use a smaller batch or shorter rows, drop_last=False or epochs=None."
                )
            paces[start] = Pace(epoch_rows, step_rows, self._epochs is None, self._drop_last)
        return paces

    def _set_up(self, own_skips: Skips) -> None:
        """Everything that a pickle leaves out."""
        sources = list(self._sources.values())
        collation = sources[0].collation(sources, self._options)
        self._feeds = Feeds(collation, self._device, self._threads, self._out)
        self._next_batch: Callable[[], Batch] | None = None  # set while threads read ahead
        self._feed_step = self._schedule_end = 0  # the step it gives next, and where it must end
        self._loops = Loops()
        self._waited, self._first_batch_at = 0.0, 0.0
        # What was asked of this Loader. A loaded state never changes it.
        self._fresh_run = state.Run(
            self._shuffle,
            self._seed,
            state.Identities(self._sources),
            self._rows._plan if isinstance(self._rows, Mix) else None,
            self._paces,
            Timeline([]).continued(0, Cursor(), self._paces),
            own_skips,
        )
        self._move_to(replace(self._fresh_run, skips=Skips(own_skips)), 0, Cursor())

    @property
    def rows(self) -> Rows | ArrayRows | Mix:
        return self._rows

    @property
    def batch_size(self) -> int:
        """Of the next batch."""
        run = self._passes.run
        step = run.skips.unskipped(self.step)
        return run.timeline.leg_of(step).pace.step_rows // self._world_size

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
        """How many steps the run has handed out or skipped."""
        return self._passes.step

    def __len__(self) -> int:
        """The steps in one whole `for` loop, on every rank."""
        if self._epochs is None:
            asker = sys._getframe(1).f_globals.get("__name__", "")
            if asker.startswith(("lightning.", "lightning_fabric.")):
                warn(
                    "Lightning takes a batch early from a Loader with epochs=None, so every resume "
                    "would lose one. Use one long pass, such as epochs=1000 with max_steps."
                )
            raise TypeError("a Loader with epochs=None is endless and has no length")
        return self._passes.length()

    def __bool__(self) -> bool:
        return True

    def __iter__(self) -> Iterator[Batch]:
        """Continues an unfinished pass, or else starts one of fresh epochs."""
        self._check_open()
        loop = self._loops.begin(self._passes)
        self._feeds.note_current_device()
        return self._batches(loop)

    def _batches(self, loop: Loop) -> Iterator[Batch]:
        loops = self._loops
        try:
            while (
                loops.current is loop and self._passes.step < self._steady_until
            ) or self._look_ahead(loop):
                yield self._take()
                loop.thread = this_thread.thread
        finally:
            loop.thread = None

    def _look_ahead(self, loop: Loop) -> bool:
        """Deals with a new loop, a skip, a new batch size or the end of a pass, which is False."""
        stop = self._loops.next_stop(loop, self._passes)
        self._steady_until = stop or 0
        return stop is not None

    def _take(self) -> Batch:
        began, passes = perf_counter(), self._passes
        try:
            next_batch = self._next_batch
            in_step = self._feed_step == passes.step < self._schedule_end
            if next_batch is None or not in_step or self._feeds.pid != os.getpid():
                next_batch = self._start()
            batch = next_batch()
            self._feed_step = passes.step = passes.step + 1
        except BaseException:
            self._stop()  # the next attempt reads this step again, so none is ever lost
            raise
        if self._first_batch_at:
            self._waited += perf_counter() - began
        else:
            self._first_batch_at = perf_counter()
        return batch

    def seek(self, step: int) -> None:
        """Makes `step` the next one. Steps from before a resume are replayed just as they were."""
        run, step = self._passes.run, arguments.integer("step", step)
        self._move_to(run, step, run.timeline.start_of(step))

    def skip(self, start: int, stop: int) -> None:
        """Passes over steps [start, stop), now or when they come. States remember it."""
        start = arguments.integer("start", start)
        stop = arguments.integer("stop", stop, start)
        self._passes.run.skips.add(start, stop)
        self._fresh_run.skips.add(start, stop)
        self._steady_until = 0

    def state_dict(self) -> dict[str, Any]:
        """The position after the last batch handed out: small, JSON, and equal on all ranks."""
        return self._passes.state()

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Continues a saved run, at any batch size and on any number of ranks.

        A Mix may have other weights and sources: each source carries on from where it was.
        """
        self._move_to(*state.resume(state_dict, self._fresh_run, self._name))

    def progress(self) -> dict[str, Any]:
        """How far the whole job has got, in all and for each source, and `wait_share`: the share
        of the time since its first batch that this rank has spent waiting for batches.

        Dropped and skipped rows count as passed. `percent` is of a source's present epoch.
        Within an epoch, the `tokens` of padded and packed rows are estimated from their mean.
        """
        drawn, sources = self._passes.run.drawn_at(self._passes.cursor().position), {}
        for name, source in self._sources.items():
            rows = drawn.get(name, 0)
            sources[name] = {
                "rows": rows,
                "tokens": source.tokens_in(rows),
                "epochs": rows // len(source),
                "percent": 100 * (rows % len(source)) / len(source),
            }
        elapsed = perf_counter() - self._first_batch_at
        return {
            "step": self.step,
            **{key: sum(each[key] for each in sources.values()) for key in ("rows", "tokens")},
            "wait_share": max(0.0, self._waited - self._feeds.waits.seconds) / elapsed,
            "sources": sources,
        }

    def close(self) -> None:
        """Ends the threads and frees the buffers. Batches and `state_dict` stay usable."""
        self._closed, self._next_batch = True, None
        self._feeds.close()

    def __enter__(self) -> "Loader":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __getstate__(self) -> dict[str, Any]:
        left_out = ("_feeds", "_next_batch", "_fresh_run", "_passes", "_loops")
        settings = {key: value for key, value in vars(self).items() if key not in left_out}
        return settings | {"saved": self.state_dict(), "own_skips": list(self._fresh_run.skips)}

    def __setstate__(self, settings: dict[str, Any]) -> None:
        vars(self).update(settings)
        run, step, cursor = state.load(vars(self).pop("saved"))
        self._set_up(Skips(vars(self).pop("own_skips", run.skips)))
        self._move_to(run, step, cursor)

    def _move_to(self, run: state.Run, step: int, cursor: Cursor) -> None:
        self._stop()
        self._passes = Passes(run, step, cursor, self._epochs)
        self._steady_until = 0
        self._loops.let_go()

    def _batch_size_of(self, pace: Pace) -> int:
        batch_size, left_over = divmod(pace.step_rows, self._world_size)
        if left_over:
            raise ValueError(
                f"step {self.step} had {pace.step_rows} rows, which {self._world_size} ranks "
                "cannot share equally. Replay it on other ranks, or with `torchshards show`."
            )
        return batch_size

    def _start(self) -> Callable[[], Batch]:
        self._check_open()
        self._stop()
        if self._assumed_alone:
            warn_if_no_longer_alone("Loader")
        if self._made_by_pid != os.getpid():
            warn_if_copied_to_workers()
        run, step = self._passes.run, self.step
        batch_size = self._batch_size_of(run.timeline.leg_of(step).pace)
        schedule, self._schedule_end = run.schedule(
            self._sources, step, self._rank, self._world_size
        )
        self._next_batch = next_batch = self._feeds.start(schedule, batch_size)
        return next_batch

    def _stop(self) -> None:
        self._next_batch = None
        self._feeds.stop()

    def _check_open(self) -> None:
        if self._closed:
            raise ValueError("this Loader is closed")
