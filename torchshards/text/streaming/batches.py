"""Batches of a stream's rows. The native code that makes a Loader's fields makes these too."""

from collections.abc import Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.data import IterableDataset, get_worker_info

from torchshards import _C
from torchshards.common import arguments
from torchshards.common.errors import warn
from torchshards.loading.device_feed import first_batch
from torchshards.loading.feeds import check_device
from torchshards.loading.host_feed import HostFeed
from torchshards.source import Batch, BatchOptions, choose_fields, field_names
from torchshards.text.streaming.rows import StreamRow
from torchshards.tokens.corpus import in_memory
from torchshards.tokens.fields import FIELDS, USUAL_FIELDS
from torchshards.tokens.row_kinds import RowKind
from torchshards.tokens.source import TokenSource
from torchshards.tokens.view import CorpusView

# The next row of every rank, in the order of the ranks.
Groups = Generator[list[StreamRow], None, None]


class StreamShape(NamedTuple):
    length: int
    rank: int
    world_size: int
    pad_id: int
    tokenizer: str  # its fingerprint
    epochs: int | None


class RowStream(IterableDataset[torch.Tensor]):
    """What a stream of text and a mixture of streams have in common."""

    def __init__(self, shape: StreamShape) -> None:
        self._shape = shape

    def _groups(self, world_size: int) -> Groups:
        """Begins a loop. The position moves past each group as it is yielded."""
        raise NotImplementedError

    def _mark(self) -> Any:
        """The present position, for `_rewind`."""
        raise NotImplementedError

    def _rewind(self, mark: Any) -> None:
        raise NotImplementedError

    def _is_at_a_start(self) -> bool:
        raise NotImplementedError

    def state_dict(self) -> dict[str, Any]:
        raise NotImplementedError

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        raise NotImplementedError

    def __iter__(self) -> Iterator[torch.Tensor]:
        return self._own_rows(self._groups(self._shape.world_size))

    def _own_rows(self, groups: Groups) -> Iterator[torch.Tensor]:
        length, rank = self._shape.length, self._shape.rank
        with closing(groups):
            for group in groups:
                yield torch.from_numpy(group[rank].tokens[:length].astype(np.int64))

    def batches(
        self,
        batch_size: int,
        *,
        fields: Iterable[str] | None = None,
        mask_boundaries: bool = False,
        max_segments: int | None = None,
        pad_id: int | None = None,
        drop_last: bool = True,
        device: str | int | torch.device = "cpu",
    ) -> "StreamBatches":
        """An IterableDataset of batches like a Loader's. It shares this stream's position.

        Args:
            batch_size, mask_boundaries, max_segments, device: as for a Loader.
            drop_last: False completes the last batch with filler rows. Even then, an epoch's last
                rows are dropped if there is not one for every rank.
            fields: any of a Loader's but row_ids, since a stream's rows have no numbers.
            pad_id: defaults to the tokenizer's own, then its end-of-text id, then 0.
        """
        chosen = choose_fields(field_names(fields), USUAL_FIELDS, FIELDS)
        if "row_ids" in chosen:
            raise ValueError("a stream's rows have no row_ids. For those, prepare the text.")
        if max_segments is not None:
            max_segments = arguments.integer("max_segments", max_segments, 1, 2**31 - 2)
        masks = arguments.flag("mask_boundaries", mask_boundaries)
        if pad_id is not None:
            pad_id = arguments.integer("pad_id", pad_id, -(2**63))
        return StreamBatches(
            self,
            self._shape if pad_id is None else self._shape._replace(pad_id=pad_id),
            arguments.integer("batch_size", batch_size, 1),
            BatchOptions(chosen, masks, max_segments=max_segments, check_ids=False),
            arguments.flag("drop_last", drop_last),
            check_device(device),
        )


def shape_of(stream: RowStream) -> StreamShape:
    return stream._shape


def rows_of_all_ranks(stream: RowStream) -> Groups:
    """Begins a loop that gives every row, each as a group of its own."""
    return stream._groups(1)


def mark_of(stream: RowStream) -> Any:
    return stream._mark()


def rewind(stream: RowStream, mark: Any) -> None:
    stream._rewind(mark)


@dataclass(eq=False)
class StreamBatches(IterableDataset[Batch]):
    """The batches of a stream. Its state is the stream's."""

    stream: RowStream
    _shape: StreamShape
    _batch_size: int
    _options: BatchOptions
    _drop_last: bool
    _device: torch.device

    def state_dict(self) -> dict[str, Any]:
        return self.stream.state_dict()

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        self.stream.load_state_dict(state_dict)

    def set_epoch(self, epoch: int) -> None:
        """Passes it on, as Accelerate and DataLoader workers need. A mixture has no epochs."""
        if hasattr(self.stream, "set_epoch"):
            self.stream.set_epoch(epoch)

    def __iter__(self) -> Iterator[Batch]:
        return self._batches(self.stream._groups(self._shape.world_size))

    def _batches(self, groups: Groups) -> Iterator[Batch]:
        stream, is_first = self.stream, self.stream._is_at_a_start()
        with closing(groups):
            while True:
                before = after = stream._mark()
                taken: list[list[StreamRow]] = []
                try:
                    while len(taken) < self._batch_size and (group := next(groups, None)):
                        taken.append(group)
                        after = after if self._drop_last else stream._mark()
                    is_short = len(taken) < self._batch_size
                    if is_short and (self._drop_last or not taken):
                        break
                    batch, is_first = self._batch_of(taken), False
                except BaseException:
                    stream._rewind(before)  # Its rows come again, so that none is lost.
                    raise
                if not is_short:
                    yield batch
                    continue
                # The stream has ended its loop, but a state that is saved now is still within it.
                ended = stream._mark()
                stream._rewind(after)
                yield batch
                stream._rewind(ended)
                return
        if is_first and taken and get_worker_info() is None:
            warn(
                f"the stream's {len(taken):,} rows for this rank do not fill a batch. Use a "
                "smaller one, drop_last=False or epochs=None."
            )

    def _batch_of(self, groups: Sequence[list[StreamRow]]) -> Batch:
        rank, batch_size, fields = self._shape.rank, self._batch_size, self._options.fields or ()
        own = [group[rank] for group in groups]
        batch = self._expanded(own, self._options, batch_size)
        if "step_targets" in fields and self._shape.world_size > 1:
            every = [row for group in groups for row in group]
            counting = BatchOptions(("num_targets",), self._options.mask_boundaries)
            batch["step_targets"] = self._expanded(every, counting, len(every))["num_targets"]
        if "source_ids" in fields:
            batch["source_ids"][: len(own)] = torch.tensor(
                [row.source for row in own], device="cpu"
            )
        return {
            name: value.to(self._device, non_blocking=True)
            if isinstance(value, torch.Tensor)
            else value
            for name, value in batch.items()
        }

    def _expanded(self, rows: list[StreamRow], options: BatchOptions, batch_size: int) -> Batch:
        """Makes the rows a corpus in memory, and reads that as one step."""
        bounds = np.cumsum([0, *(len(row.tokens) for row in rows)])
        is_boundary = np.zeros(bounds[-1] + 1, bool)
        for row, start in zip(rows, bounds.tolist(), strict=False):
            if row.starts_document is not None:
                is_boundary[start : start + len(row.tokens)] = row.starts_document
        is_boundary[bounds] = True
        ends = np.flatnonzero(is_boundary)[1:].astype(np.uint64)
        corpus = in_memory(np.concatenate([row.tokens for row in rows]), ends)
        source = TokenSource(corpus, _ListedRows(bounds), self._shape.length, self._shape.pad_id)
        collation = source.collation([source], options)
        collation.check_batch_size(batch_size)
        feed = HostFeed(collation.request(batch_size), threads=0, out={})
        return first_batch(
            feed, _C.Order(len(rows), _C.Shuffle.none, seed=0), len(rows), batch_size
        )


class _ListedRows(RowKind):
    name = "listed"

    def __init__(self, bounds: Any) -> None:
        self._bounds = bounds

    def native_rows(
        self, view: CorpusView, length: int, pad_id: int, with_index: bool = False
    ) -> _C.Rows:
        return _C.listed_rows(view.indexed, length, pad_id, self._bounds)

    def check(self, view: CorpusView, length: int, rows: _C.Rows) -> None:
        """A stream has made the rows, so there is nothing that a user could get wrong."""
