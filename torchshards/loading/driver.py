"""The inside of a Loader, which takes a batch from the feed for each step of the run.

Three objects each keep one kind of fact. `Passes` knows the next step and where the pass ends.
`Loops` knows which iterator may take batches. The Driver knows how long its feed stays right.
"""

from collections.abc import Callable, Iterator
from dataclasses import replace
from time import perf_counter
from typing import Any

import numpy as np
from numpy.typing import NDArray

from torchshards.common.process import this_process
from torchshards.common.ranks import warn_if_copied_to_workers, warn_if_no_longer_alone
from torchshards.loading.feeds import Feeds
from torchshards.loading.loops import Loop, Loops, this_thread
from torchshards.loading.settings import Settings
from torchshards.order import state
from torchshards.order.exclusions import Exclusion
from torchshards.order.passes import Passes
from torchshards.order.resuming import resume
from torchshards.order.run import Run
from torchshards.order.shuffles import Method, warn_if_cache_is_too_small
from torchshards.order.skips import Skips
from torchshards.order.timeline import NEVER, Cursor
from torchshards.order.tracing import documents_at, steps_of, with_documents
from torchshards.source import Batch
from torchshards.storage.reading import in_parallel
from torchshards.tokens.subsets import checked_numbers


class Driver:
    def __init__(self, settings: Settings, assumed_alone: bool) -> None:
        self.settings = settings
        self.assumed_alone = assumed_alone  # The world size is 1 only because none was found.
        self.maker_pid = this_process.pid
        self.is_closed = False
        # What was asked of this Loader, with its own skips and exclusions. No state changes it.
        self.wanted = settings.new_run()
        self.passes = Passes(replace(self.wanted, skips=Skips()), 0, Cursor(), settings.epochs)
        self.loops = Loops()
        self.feeds = Feeds(
            settings.collation(),
            list(settings.sources),
            settings.device,
            settings.threads,
            settings.out,
        )
        # While a feed runs, `_next_batch()` gives the batch of `passes.step`, as long as that step
        # is below `_feed_end`. The feed ends before any skip, so it never has to jump.
        self._next_batch: Callable[[], Batch] | None = None
        self._feed_end = 0
        self._micro_batches = 1  # in each step of the running feed
        self._first_batch_at = self._seconds_waited = 0.0
        self._check_ahead()

    def _check_ahead(self) -> None:
        """Reports now what would otherwise go wrong only once batches are read."""
        settings, run = self.settings, self.wanted
        self.feeds.check(settings.batch_shapes())
        self.feeds.warn_if_out_overlaps()
        if run.shuffle.method is Method.BLOCK:
            next(iter(settings.sources.values())).check_block_shuffle()
        warn_if_cache_is_too_small(
            settings.name, settings.sources.values(), run.shuffle, settings.share_of_machine
        )
        sources = list(settings.sources.values())
        files = sum(source.sampled_files for source in sources)
        in_parallel(lambda source: source.take_local_samples(files), sources)

    def begin_loop(self) -> Iterator[Batch]:
        self._check_open()
        loop = self.loops.begin(self.passes)
        self.feeds.note_current_device()
        return self._batches(loop)

    def _batches(self, loop: Loop) -> Iterator[Batch]:
        loops = self.loops
        try:
            # The first test is enough for most steps, and makes no call. It fails for a new loop,
            # after a seek, and at a skip, a change of shape or the end of the pass.
            while (
                loops.current is loop and self._feed_end > self.passes.step < self.passes.end
            ) or loops.advance(loop, self.passes):
                yield self._take_batch()
                loop.thread = this_thread.thread
        finally:
            loop.thread = None

    def _take_batch(self) -> Batch:
        began, passes = perf_counter(), self.passes
        try:
            next_batch = self._next_batch
            has_forked = self.feeds.pid != this_process.pid
            if next_batch is None or passes.step >= self._feed_end or has_forked:
                next_batch = self._start_feed()
            batch = next_batch()
            if passes.taken + 1 < self._micro_batches:
                passes.taken += 1
            else:
                passes.step, passes.taken = passes.step + 1, 0
        except BaseException:
            self._stop_feed()  # The next attempt reads this step again, so no step is ever lost.
            raise
        if self._first_batch_at:
            self._seconds_waited += perf_counter() - began
        else:
            self._first_batch_at = perf_counter()
        return batch

    def _start_feed(self) -> Callable[[], Batch]:
        self._check_open()
        self._stop_feed()
        if self.assumed_alone:
            warn_if_no_longer_alone("Loader")
        if self.maker_pid != this_process.pid:
            warn_if_copied_to_workers()
        settings, run, step = self.settings, self.passes.run, self.passes.step
        step_rows = run.timeline.phase_of(step).batching.step_rows
        self._micro_batches, next_change = settings.micro_batches.at(run, step)
        batch_size, left_over = divmod(step_rows, settings.world_size * self._micro_batches)
        if left_over:
            each = f" with {self._micro_batches} micro-batches each" * (self._micro_batches > 1)
            raise ValueError(
                f"step {step} had {step_rows} rows, which {settings.world_size} ranks{each} "
                "cannot share equally. Replay it on other ranks, or with `torchshards show`."
            )
        schedule, end = run.schedule(
            settings.sources,
            step,
            settings.rank,
            settings.world_size,
            settings.assign,
            self._micro_batches,
            self.passes.taken,
        )
        self._feed_end = min(
            end, next_change, run.skips.next_start(step), run.exclusions.next_start(step)
        )
        self._next_batch = next_batch = self.feeds.start(
            schedule, batch_size, run.length_of(step), run.exclusions.begun_by(step)
        )
        return next_batch

    def _stop_feed(self) -> None:
        self._next_batch, self._feed_end = None, 0
        self.feeds.stop()

    def next_batch_size(self) -> int:
        run = self.passes.run
        phase = run.timeline.phase_of(run.skips.unskipped(self.passes.step))
        return phase.batching.step_rows // self.settings.world_size // self.next_accumulation()

    def next_accumulation(self) -> int:
        run = self.passes.run
        return self.settings.micro_batches.at(run, run.skips.unskipped(self.passes.step))[0]

    def batches_in_pass(self) -> int:
        passes = self.passes
        return self.settings.micro_batches.count_within(passes.run, passes.start(), passes.end)

    def seek(self, step: int) -> None:
        run = self.passes.run
        self.move_to(run, step, run.timeline.start_of(step))

    def skip(self, start: int, stop: int) -> None:
        if self.passes.taken and start <= self.passes.step < stop:
            raise ValueError(
                f"step {self.passes.step} cannot be skipped, since some of its micro-batches have "
                "been handed out. Call skip between steps, or start from the next one."
            )
        self.passes.run.skips.add(start, stop)
        self.wanted.skips.add(start, stop)
        if max(start, self.passes.step) < stop:
            self._feed_end = min(self._feed_end, start)

    def exclude(self, numbers: Any, name: str) -> None:
        whole, passes = with_documents(self.settings.sources, name).view.whole, self.passes
        if np.isscalar(numbers) or getattr(numbers, "ndim", None) == 0:
            numbers = [numbers]
        checked = np.unique(checked_numbers(numbers, whole.indexed.num_documents, "exclude"))
        step = passes.step + (passes.taken > 0)  # A step that has begun stays as it was counted.
        new = Exclusion(step, name, whole.boundaries.to_stored(), checked)
        passes.run = replace(passes.run, exclusions=passes.run.exclusions.including(new))
        self.wanted = replace(self.wanted, exclusions=self.wanted.exclusions.including(new))
        self._feed_end = min(self._feed_end, step)  # What was read ahead may hold them.

    def documents_at(self, step: int) -> dict[str, NDArray[np.int64]]:
        sources = {
            name: with_documents(self.settings.sources, name) for name in self.settings.sources
        }
        return documents_at(self.passes.run, sources, step)

    def steps_of(self, number: int, name: str, before: int | None) -> list[int]:
        source, passes = with_documents(self.settings.sources, name), self.passes
        checked_numbers([number], source.view.whole.indexed.num_documents, "steps_of")
        if before is None:
            before = passes.step if passes.end == NEVER else passes.end
        return steps_of(passes.run, name, source, number, before)

    def state_dict(self) -> dict[str, Any]:
        passes = self.passes
        return state.save(passes.run, passes.step, passes.cursor())

    def state_before(self, step: int) -> dict[str, Any]:
        run = self.passes.run
        return state.save(run, step, run.timeline.start_of(step))

    def load_state_dict(self, state_dict: Any) -> None:
        self.move_to(*resume(state_dict, self.wanted, self.settings.curriculum, self.settings.name))

    def move_to(self, run: Run, step: int, cursor: Cursor) -> None:
        self._stop_feed()
        self.passes = Passes(run, step, cursor, self.settings.epochs)
        self.loops.let_go()

    def progress(self) -> dict[str, Any]:
        sources = self.passes.run.progress(self.settings.sources, self.passes.cursor().position)
        # Time that was spent waiting for the device to catch up is not the loader's.
        waited = max(0.0, self._seconds_waited - self.feeds.waits.seconds)
        return {
            "step": self.passes.step,
            **{key: sum(each[key] for each in sources.values()) for key in ("rows", "tokens")},
            "wait_share": waited / (perf_counter() - self._first_batch_at),
            "sources": sources,
        }

    def close(self) -> None:
        self.is_closed, self._next_batch = True, None
        self.feeds.close()

    def _check_open(self) -> None:
        if self.is_closed:
            raise ValueError("this Loader is closed")
