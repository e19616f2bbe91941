"""The Loader: rows in a seeded order, as batches on a device."""

import os
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from time import perf_counter
from typing import Any

import torch

from torchshards import arguments, machine, state
from torchshards.arrays import ArrayCut, ArrayRows, ArraySpec, field_names
from torchshards.cuts import AnyCut, Cut
from torchshards.device import Destination, check_device
from torchshards.device.feed import Feed
from torchshards.errors import DataError, warn
from torchshards.fields import Batch, BatchSpec, check_fields
from torchshards.mix import Mix
from torchshards.order import Shuffle, order_of, share_in_use, shuffle_name
from torchshards.passes import Passes
from torchshards.ranks import resolve_rank, warn_if_no_longer_alone
from torchshards.records.cache import RecordCache
from torchshards.rows import Rows
from torchshards.timeline import Cursor, Pace, Timeline

# What a child inherited through fork. Freeing it could call into CUDA, which a child must not do.
_inherited: list[object] = []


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

    _assumed_alone = False  # for pickles that lack it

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
        self._cuts: Mapping[str, AnyCut] = (
            rows._cuts if isinstance(rows, Mix) else {state.ONLY_SOURCE: rows._cut}
        )
        self._name = "the Mix" if isinstance(rows, Mix) else rows._cut.name
        self._device = check_device(device)
        self._rank, self._world_size = resolve_rank(rank, world_size)
        self._assumed_alone = world_size is None and self._world_size == 1
        self._threads = arguments.integer(
            "threads", machine.reader_threads() if threads is None else threads, 0, 1024
        )
        self._seed, self._shuffle = arguments.seed(seed), shuffle_name(shuffle, shuffle_window)
        self._epochs = None if epochs is None else arguments.integer("epochs", epochs, 1, 2**31)
        self._drop_last = bool(drop_last)
        self._paces = self._check_paces(batch_size)
        self._out = dict(out or {})
        if max_segments is not None:
            max_segments = arguments.integer("max_segments", max_segments, 1, 2**31 - 2)
        self._spec = self._make_spec(
            fields, bool(mask_boundaries), bool(resident), max_segments, bool(check_ids)
        )
        self._closed, self._loops_ended = False, 0
        self._check_cache()
        self._set_up()

    def _make_spec(
        self,
        fields: Iterable[str] | None,
        mask_boundaries: bool,
        resident: bool,
        max_segments: int | None,
        check_ids: bool,
    ) -> BatchSpec | ArraySpec:
        sizes = [pace.step_rows // self._world_size for pace in self._paces.values()]
        if arrays := tuple(cut for cut in self._cuts.values() if isinstance(cut, ArrayCut)):
            if mask_boundaries or resident or self._out or max_segments:
                raise ValueError(
                    "mask_boundaries, max_segments, resident and out are only for tokens"
                )
            array_spec = ArraySpec(arrays, max(sizes), field_names(fields))
            array_spec.collation()  # refuses unknown fields now, and not at the first batch
            order_of(arrays[0], self._shuffle, self._seed)
            return array_spec
        spec = BatchSpec(
            tuple(cut for cut in self._cuts.values() if isinstance(cut, Cut)),
            max(sizes),
            check_fields(("input_ids", "targets") if fields is None else fields),
            mask_boundaries,
            resident=resident and self._device.type != "cpu",
            max_segments=max_segments,
            check_ids=check_ids,
        )
        for size in sizes:
            replace(spec, batch_size=size).check_out(self._out, self._device)
        return spec

    def _check_cache(self) -> None:
        cuts = [cut for cut in self._cuts.values() if isinstance(cut, Cut)]
        fetched = {c.corpus._shards: c for c in cuts if c.corpus._shards.fetched_bytes}
        needed = sum(s.fetched_bytes * share_in_use(c, self._shuffle) for s, c in fetched.items())
        if fetched and needed > (limit := min(shards.cache.limit for shards in fetched)):
            by_blocks = self._shuffle.startswith("block")
            way_out = "Lower shuffle_window=" if by_blocks else 'Pass shuffle="block"'
            if any(cut.kind == "packed" for cut in fetched.values()):
                way_out += " (though packed rows need 65,536 documents at a time)"
            warn(
                f"{self._name}: this order draws on {needed:,.0f} bytes at a time, but the cache "
                f"holds {limit:,}, so the same data will be fetched again and again. {way_out}, or "
                "raise cache_size=."
            )

    def _check_paces(self, batch_size: Any) -> dict[int, Pace]:
        ramp = batch_size if isinstance(batch_size, Mapping) else {0: batch_size}
        sizes = arguments.by_tokens("batch_size", ramp, self._rows.length)
        if 0 not in sizes:
            raise ValueError("a batch_size ramp must start at 0 tokens")
        epoch_rows, paces = sum(map(len, self._cuts.values())), {}
        for start, size in sizes.items():
            step_rows = arguments.integer("batch_size", size, 1) * self._world_size
            if self._epochs and self._drop_last and len(self._rows) < step_rows:
                raise DataError(
                    f"{self._name}: one step needs {step_rows:,} rows (batch_size {size} x "
                    f"world_size {self._world_size}), but there are {len(self._rows):,}. "
                    "Use a smaller batch or shorter rows, drop_last=False or epochs=None."
                )
            paces[start] = Pace(epoch_rows, step_rows, self._epochs is None, self._drop_last)
        return paces

    def _set_up(self) -> None:
        """Everything that a pickle leaves out."""
        self._destination = Destination(self._device, self._threads, self._out)
        self._feed: tuple[BatchSpec | ArraySpec, Feed] | None = None
        self._next_batch: Callable[[], Batch] | None = None  # set while threads read ahead
        self._feed_step = self._leg_end = 0  # the step that it gives next, and where it must end
        self._pid = os.getpid()
        self._waited, self._first_batch_at = 0.0, 0.0
        self._fresh_run = state.Run(
            self._shuffle,
            self._seed,
            state.Identities(self._cuts),
            self._rows._plan if isinstance(self._rows, Mix) else None,
            self._paces,
            Timeline([]).continued(0, Cursor(), self._paces),
            [],
        )
        self._move_to(self._fresh_run, 0, Cursor())

    @property
    def rows(self) -> Rows | ArrayRows | Mix:
        return self._rows

    @property
    def batch_size(self) -> int:
        """Of the next batch."""
        run = self._passes.run
        return run.timeline.leg_of(run.unskipped(self.step)).pace.step_rows // self._world_size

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
        self._destination.note_current_device()
        self._loops_ended += self._passes.enter_loop()
        return self._batches(self._loops_ended)

    def _batches(self, loop: int) -> Iterator[Batch]:
        """It ends with its pass, even if another iterator finished that."""
        while loop == self._loops_ended:
            if self._passes.step < self._steady_until or self._look_ahead():
                yield self._take()
            else:
                self._loops_ended += 1

    def _look_ahead(self) -> bool:
        """Deals with a skip, a new batch size or the end of a pass. False for the last."""
        self._steady_until = self._passes.next_stop() or 0
        return self._steady_until > 0

    def _take(self) -> Batch:
        began, passes = perf_counter(), self._passes
        try:
            next_batch = self._next_batch
            in_step = self._feed_step == passes.step < self._leg_end
            if next_batch is None or not in_step or self._pid != os.getpid():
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
        self._passes.run = self._passes.run.skipping(
            [(start, arguments.integer("stop", stop, start))]
        )
        self._steady_until = 0

    def state_dict(self) -> dict[str, Any]:
        """The position after the last batch handed out: small, JSON, and equal on all ranks."""
        return self._passes.state()

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Continues a saved run, at any batch size and on any number of ranks.

        A Mix may have other weights and sources: each source carries on from where it was.
        """
        saved, step, cursor = state.load(state_dict)
        wanted = self._fresh_run.skipping(self._passes.run.skips)
        if differences := saved.differences(wanted):
            raise DataError(
                f"{self._name}: the state was saved by a different run: {'; '.join(differences)}. "
                "Resuming would repeat some rows and lose others. Use the data and settings of the "
                "saved run, or start a new one without the state. In a Mix, new data needs a new "
                "name."
            )
        for old, new in saved.renamed_in(wanted):
            warn(f"{new!r} has the rows of the saved source {old!r}, but a new name starts afresh.")
        run = saved.continued_as(wanted, step, cursor)
        self._move_to(
            run, step, cursor if cursor == run.timeline.start_of(step) else run.timeline.after(step)
        )

    def progress(self) -> dict[str, Any]:
        """How far the whole job has got, in all and for each source, and `wait_share`: the share
        of the time since its first batch that this rank has spent waiting for batches.

        Dropped and skipped rows count as passed. `percent` is of a source's present epoch.
        Within an epoch, the `tokens` of padded and packed rows are estimated from their mean.
        """
        drawn, sources = self._passes.run.drawn_at(self._passes.cursor().position), {}
        for name, cut in self._cuts.items():
            rows = drawn.get(name, 0)
            sources[name] = {
                "rows": rows,
                "tokens": cut.tokens_in(rows),
                "epochs": rows // len(cut),
                "percent": 100 * (rows % len(cut)) / len(cut),
            }
        elapsed = perf_counter() - self._first_batch_at
        return {
            "step": self.step,
            **{key: sum(source[key] for source in sources.values()) for key in ("rows", "tokens")},
            "wait_share": self._waited / elapsed,
            "sources": sources,
        }

    def close(self) -> None:
        """Ends the threads and frees the buffers. Batches and `state_dict` stay usable."""
        self._closed = True
        self._stop()
        self._feed, self._destination = None, Destination(self._device, self._threads, self._out)

    def __enter__(self) -> "Loader":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __getstate__(self) -> dict[str, Any]:
        left_out = ("_destination", "_feed", "_next_batch", "_fresh_run", "_passes")
        settings = {key: value for key, value in vars(self).items() if key not in left_out}
        return settings | {"saved": self.state_dict()}

    def __setstate__(self, settings: dict[str, Any]) -> None:
        vars(self).update(settings)
        self._set_up()
        self._move_to(*state.load(vars(self).pop("saved")))

    def _move_to(self, run: state.Run, step: int, cursor: Cursor) -> None:
        self._stop()
        self._passes = Passes(run, step, cursor, self._epochs)
        self._steady_until = 0

    def _spec_for(self, pace: Pace) -> BatchSpec | ArraySpec:
        batch_size, left_over = divmod(pace.step_rows, self._world_size)
        if left_over:
            raise ValueError(
                f"step {self.step} had {pace.step_rows} rows, which {self._world_size} ranks "
                "cannot share equally. Replay it on other ranks, or with `torchshards show`."
            )
        return replace(self._spec, batch_size=batch_size)

    def _start(self) -> Callable[[], Batch]:
        self._check_open()
        self._stop()
        if self._assumed_alone:
            warn_if_no_longer_alone("Loader")
        run, step = self._passes.run, self.step
        spec = self._spec_for(run.timeline.leg_of(step).pace)
        schedule = run.schedule(self._cuts, step, self._rank, self._world_size)
        if self._feed is None or self._feed[0] != spec:
            self._feed = None  # its buffers first
            self._feed = spec, self._destination.make_feed(spec)
        self._leg_end = run.timeline.next_leg(step)
        self._next_batch = next_batch = self._feed[1].start(schedule)
        return next_batch

    def _stop(self) -> None:
        self._next_batch = None
        if self._pid != os.getpid():
            _inherited.append((self._feed, self._destination))
            self._feed, self._pid = None, os.getpid()
        elif self._feed is not None:
            self._feed[1].stop()

    def _check_open(self) -> None:
        if self._closed:
            raise ValueError("this Loader is closed")
