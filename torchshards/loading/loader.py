"""The Loader: rows in a seeded order, as batches on a device."""

import sys
import warnings
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any, NamedTuple, get_args

import numpy as np
import torch
from numpy.typing import NDArray

from torchshards.common import arguments, machine
from torchshards.common.errors import warn
from torchshards.common.ranks import Group, resolve_rank
from torchshards.dataset import ArrayRows
from torchshards.loading.driver import Driver
from torchshards.loading.feeds import check_device
from torchshards.loading.mix import Mix
from torchshards.loading.settings import Assign, Settings, check_rows
from torchshards.order import state
from torchshards.order.exclusions import Exclusions
from torchshards.order.run import ONLY_SOURCE
from torchshards.order.shuffles import ShuffleArgument
from torchshards.records.cache import RecordCache
from torchshards.source import Batch, field_names
from torchshards.tokens.rows import Rows


class _Pickled(NamedTuple):
    """What a copy of a Loader is made from. Threads and buffers are never copied."""

    arguments: dict[str, Any]
    state_dict: dict[str, Any]
    own_skips: list[tuple[int, int]]  # Unlike those of the state, they outlast loading another.
    own_exclusions: Exclusions  # likewise
    assumed_alone: bool
    maker_pid: int
    is_closed: bool
    taken: int = 0  # micro-batches of the state's step


class Loader:
    """Prefetched batches, each a dict of the fields asked for. A batch is yours to keep.

    Args:
        rows: from a corpus, series or record cache, or a Mix of such rows.
        batch_size: rows on this rank. Step s takes positions [s * G, (s + 1) * G) of the order,
            where G = batch_size * accumulation * world_size, and rank r the r-th contiguous part
            of those. To ramp it up, map the run's tokens so far to a size: {0: 8, 1e9: 16}.
        seed: decides the order. It must be the same on all ranks.
        shuffle: a new permutation each epoch, or False; "block" for object storage and slow disks;
            or "affine" for runs that began with it.
        shuffle_window: how many tokens of each source the block shuffle draws on at a time.
        epochs: how many one `for` loop runs. None is endless, and batches run across epoch ends.
        drop_last: drop the rows that do not fill an epoch's last step, or fill it with masked rows.
        fields: any of input_ids, targets, labels, attention_mask, lengths, position_ids,
            document_ids, cu_seqlens, max_seqlen, loss_mask, num_targets, step_targets, row_ids,
            source_ids and prompt_lengths. The default is input_ids and targets, or for records and
            series, all that they have. Attached records come too, unless it names some of them.
        mask_boundaries: put -100 wherever a token would be predicted from another document.
        device: where batches arrive, such as "cuda".
        rank, world_size: default to torch.distributed, then RANK and WORLD_SIZE, then 0 and 1.
        threads: background reader threads. With 0, the caller's thread does all the reading.
        resident: keep the corpus on the GPU as uint16 or uint32. Each step then sends only offsets.
        out: tensors, by field, to write every batch to, as CUDA graphs need. Each batch then
            overwrites the one before.
        max_segments: give cu_seqlens max_segments + 1 entries in every batch, with its last value
            repeated, and make max_seqlen the row length. A batch with more segments is an error.
        check_ids: refuse a batch that holds an id outside the corpus's vocabulary, if its size is
            known.
        assign: which rank gets which of a step's rows. All ranks must pass the same. "position"
            is as under `batch_size`. With "locality", each machine keeps to its own share of the
            data. "cost" evens out the work of attention within documents.
        read_memory: how much of this machine's page cache may hold data that is read in large
            chunks before it is needed. The default is a quarter of its memory. With 0, only
            rows are read.
        accumulation: how many batches make one optimizer step, or a ramp of that. A loop gives
            these micro-batches one by one, while `step`, `seek`, `skip` and states count steps.
        group: a DeviceMesh or a data-parallel process group, in place of `rank` and `world_size`.
            Tensor-, context- and pipeline-parallel partners then get the same rows.
    """

    def __init__(
        self,
        rows: Rows | ArrayRows | RecordCache | Mix,
        batch_size: int | Mapping[float, int],
        *,
        seed: int = 0,
        shuffle: ShuffleArgument = True,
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
        assign: Assign = "position",
        read_memory: int | str | None = None,
        accumulation: int | Mapping[float, int] = 1,
        group: "Group | None" = None,
    ) -> None:
        rows, device = check_rows(rows), check_device(device)
        rank, found_world_size = resolve_rank(rank, world_size, group)
        if threads is None:
            threads = machine.reader_threads()
        if isinstance(out, torch.Tensor):
            raise TypeError('out= takes tensors by field, as in out={"input_ids": tensor}')
        if max_segments is not None:
            max_segments = arguments.integer("max_segments", max_segments, 1, 2**31 - 2)
        if read_memory not in (None, 0):
            read_memory = arguments.byte_count("read_memory", read_memory)
        settings = Settings(
            rows=rows,
            batch_size=_as_ramp(batch_size),
            seed=arguments.seed(seed),
            shuffle=shuffle,
            shuffle_window=shuffle_window,
            epochs=None if epochs is None else arguments.integer("epochs", epochs, 1, 2**31),
            drop_last=arguments.flag("drop_last", drop_last),
            fields=field_names(fields),
            mask_boundaries=arguments.flag("mask_boundaries", mask_boundaries),
            device=device,
            rank=rank,
            world_size=found_world_size,
            threads=arguments.integer("threads", threads, 0, 1024),
            resident=arguments.flag("resident", resident),
            out=dict(out or {}),
            max_segments=max_segments,
            check_ids=arguments.flag("check_ids", check_ids),
            assign=arguments.choice("assign", assign, get_args(Assign)),
            read_memory=read_memory,
            accumulation=_as_ramp(accumulation),
        )
        is_assumed = world_size is None and group is None
        self._driver = Driver(settings, assumed_alone=is_assumed and found_world_size == 1)

    @property
    def rows(self) -> Rows | ArrayRows | Mix:
        """The rows or the Mix that it reads."""
        return self._driver.settings.rows

    @property
    def batch_size(self) -> int:
        """The rows of the next batch, on this rank."""
        return self._driver.next_batch_size()

    @property
    def accumulation(self) -> int:
        """How many micro-batches the step of the next batch has."""
        return self._driver.next_accumulation()

    @property
    def is_accumulating(self) -> bool:
        """Whether the step of the last batch has micro-batches still to come."""
        return self._driver.passes.taken > 0

    @property
    def rank(self) -> int:
        """This process's number among those that share each step's rows."""
        return self._driver.settings.rank

    @property
    def world_size(self) -> int:
        """How many processes share each step's rows."""
        return self._driver.settings.world_size

    @property
    def threads(self) -> int:
        """How many background threads read ahead."""
        return self._driver.settings.threads

    @property
    def step(self) -> int:
        """How many steps the run has handed out in full, or skipped."""
        return self._driver.passes.step

    def __len__(self) -> int:
        """The batches in one whole `for` loop, on every rank."""
        if self._driver.settings.epochs is None:
            _warn_if_lightning_is_asking(self._driver.loops.unused_iterators)
            raise TypeError("a Loader with epochs=None is endless and has no length")
        return self._driver.batches_in_pass()

    def __bool__(self) -> bool:
        return True

    def __iter__(self) -> Iterator[Batch]:
        """Continues an unfinished pass, or else starts one of fresh epochs."""
        return self._driver.begin_loop()

    def seek(self, step: int) -> None:
        """Makes `step` the next one. Steps from before a resume are replayed just as they were."""
        self._driver.seek(arguments.integer("step", step))

    def skip(self, start: int, stop: int) -> None:
        """Passes over steps [start, stop), now or when they come. States remember it."""
        start = arguments.integer("start", start)
        self._driver.skip(start, arguments.integer("stop", stop, start))

    def exclude(self, numbers: Iterable[int] | Any, source: str = ONLY_SOURCE) -> None:
        """Serves these documents as padding, from the next step on. Call it on every rank.

        Every other token stays in its place. States remember it, and earlier steps replay as they
        were. `numbers` count through the corpus as it was opened, as `Corpus.find` gives them.
        In a Mix, `source` names the source that they are of.
        """
        self._driver.exclude(numbers, source)

    def documents_at(self, step: int) -> dict[str, NDArray[np.int64]]:
        """By source, the sorted numbers of the documents in a step's input_ids on all ranks."""
        return self._driver.documents_at(arguments.integer("step", step))

    def steps_of(
        self, number: int, source: str = ONLY_SOURCE, before: int | None = None
    ) -> list[int]:
        """The sorted steps, past and future, whose input_ids hold any of a document on any rank.

        Args:
            number: the document's, as `Corpus.find` gives it.
            source: in a Mix, the name of its source.
            before: the step at which to stop looking. By default, that is where the present loop
                ends, or for an endless one, the next step.
        """
        if before is not None:
            before = arguments.amount("before", before)
        return self._driver.steps_of(arguments.integer("number", number, None), source, before)

    def state_dict(self) -> dict[str, Any]:
        """The position after the last whole step handed out: small, JSON, equal on all ranks."""
        return self._driver.state_dict()

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Continues the run that gave `state_dict`, at any batch size and on any number of ranks.

        A Mix may have other weights and sources: each source carries on from where it was.
        Shuffled documents may have another length, and series may have gained files.
        """
        self._driver.load_state_dict(state_dict)

    def progress(self) -> dict[str, Any]:
        """How far the whole job has got, in all and for each source, and `wait_share`: the share
        of the time since its first batch that this rank has spent waiting for batches.

        Dropped and skipped rows count as passed. `percent` is of a source's present epoch.
        Within an epoch, the `tokens` of padded and packed rows are estimated from their mean.
        """
        return self._driver.progress() | {"step": self.step}

    def close(self) -> None:
        """Ends the threads and frees the buffers. Batches and `state_dict` stay usable."""
        self._driver.close()

    def __enter__(self) -> "Loader":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __getstate__(self) -> dict[str, Any]:
        """It is a dict of all attributes, so that a subclass can take its own out."""
        driver = self._driver
        pickled = _Pickled(
            driver.settings.as_arguments(),
            driver.state_dict(),
            list(driver.wanted.skips),
            driver.wanted.exclusions,
            driver.assumed_alone,
            driver.maker_pid,
            driver.is_closed,
            driver.passes.taken,
        )
        return vars(self) | {"_driver": pickled}

    def __setstate__(self, attributes: dict[str, Any]) -> None:
        """Calls the constructor here, and not in `__reduce__`, as a subclass may have its own."""
        pickled: _Pickled = attributes["_driver"]
        vars(self).update(attributes)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # The original has already given any warnings.
            Loader.__init__(self, **pickled.arguments)
        driver = self._driver
        driver.assumed_alone, driver.maker_pid = pickled.assumed_alone, pickled.maker_pid
        for start, stop in pickled.own_skips:
            driver.skip(start, stop)
        driver.wanted = replace(driver.wanted, exclusions=pickled.own_exclusions)
        driver.move_to(*state.load(pickled.state_dict))
        driver.passes.taken = pickled.taken
        if pickled.is_closed:
            driver.close()


def settings_of(loader: Loader) -> Settings:
    return loader._driver.settings


def has_equal_epochs(loader: Loader) -> bool:
    """Whether no schedule or skip makes one epoch take more steps than another."""
    driver = loader._driver
    return len(set(driver.settings.curriculum.shapes())) == 1 and not list(driver.passes.run.skips)


def state_before(loader: Loader, step: int) -> dict[str, Any]:
    """The state from which a step that has been handed out would come again."""
    return loader._driver.state_before(step)


def _as_ramp(given: int | Mapping[float, int]) -> dict[float, int]:
    return dict(given) if isinstance(given, Mapping) else {0: given}


def _warn_if_lightning_is_asking(unused_iterators: int) -> None:
    """Call it when an endless Loader is asked for its length.

    Lightning has no global state that says that its Trainer is running, so we go by what that
    does. It makes one iterator as a test and a second to train with, and then asks for the length.
    `list(loader)` and progress bars ask with at most one.
    """
    is_imported = "lightning.pytorch" in sys.modules or "pytorch_lightning" in sys.modules
    if is_imported and unused_iterators >= 2:
        warn(
            "Lightning takes a batch early from a Loader with epochs=None, so every resume "
            "would lose one. Use torchshards.integrations.lightning.DataModule."
        )
