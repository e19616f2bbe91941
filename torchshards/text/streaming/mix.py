"""Several streams of text, mixed in exact proportions."""

import json
import math
from collections.abc import Generator, Mapping, Sequence
from contextlib import ExitStack, closing
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
from torch.utils.data import get_worker_info

from torchshards import _C
from torchshards.common import arguments
from torchshards.common.errors import DataError, warn
from torchshards.order.recipe import first_few, integer_weights
from torchshards.order.state_checksum import StateFormat
from torchshards.text.streaming.batches import (
    Groups,
    RowStream,
    mark_of,
    rewind,
    rows_of_all_ranks,
    shape_of,
)
from torchshards.text.streaming.rows import StreamRow

# Its content is one string, so that its keys never vary, as torch.distributed.checkpoint needs.
_STATE = StateFormat("torchshards-stream-mix-state", "state of a StreamMix", ("mix",))


class _Position(NamedTuple):
    dealt: int = 0  # rows on all ranks together, since the weights last changed or a stream ended
    ended: tuple[str, ...] = ()  # the streams that have no more rows for this loop


class StreamMix(RowStream):
    """Streams of one `seq_len`, mixed by weight. It is used like one of them.

    Proportions are exact, as in a Mix. A stream that has given its `epochs` drops out, and the
    others keep their proportions. To keep the weights for good, give each stream `epochs=None`.

    Args:
        streams: by name, each from `ts.stream` and used nowhere else. A saved state is matched to
            them by name, and `source_ids` are their places in this mapping.
        weights: each stream's share of the rows, in any unit, by name or as a list.
    """

    def __init__(
        self, streams: Mapping[str, RowStream], weights: Mapping[str, float] | Sequence[float]
    ) -> None:
        if not isinstance(streams, Mapping) or not streams:
            raise TypeError('a StreamMix takes streams by name, as in {"web": ts.stream(...)}')
        for name, stream in streams.items():
            if not isinstance(name, str) or not isinstance(stream, RowStream):
                raise TypeError(f"{name!r} must be a string that names the result of ts.stream")
        if len(set(map(id, streams.values()))) < len(streams):
            raise ValueError("a stream is given twice. Call ts.stream for each, with its own seed.")
        shapes = list(map(shape_of, streams.values()))
        if len({(shape.length, shape.rank, shape.world_size) for shape in shapes}) > 1:
            raise ValueError("the streams of a StreamMix need one seq_len, rank and world_size")
        if len({shape.tokenizer for shape in shapes}) > 1:
            warn("the streams of this StreamMix have different tokenizers.")
        super().__init__(shapes[0])
        self._streams = dict(streams)
        self._weights = integer_weights(streams, weights)
        self._position = _Position()
        self._absent: dict[str, Any] = {}  # the states of saved streams that are not given now
        # torchdata restarts a worker that had finished, which must not run on into a new loop.
        self._worker_ended = self._was_restored = False

    def state_dict(self) -> dict[str, Any]:
        """The position after the last row handed out: JSON, and equal on all ranks."""
        states = {name: stream.state_dict() for name, stream in self._streams.items()}
        content = {
            "streams": self._absent | states,
            "weights": self._weights,
            "dealt": self._position.dealt,
            "ended": {name: shape_of(self._streams[name]).epochs for name in self._position.ended},
            "worker_ended": self._worker_ended,
        }
        return _STATE.seal({"mix": json.dumps(content, sort_keys=True)})

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Continues the run that gave `state_dict`, with any weights. Each stream carries on."""
        with _STATE.opened(state_dict) as state:
            saved = json.loads(state["mix"])
            states = dict(saved["streams"])
            # A stream that ended comes back if it is now given more epochs than it had then.
            ended = tuple(
                name
                for name, stream in self._streams.items()
                if name in saved["ended"]
                and (shape_of(stream).epochs or math.inf) <= saved["ended"][name]
            )
            is_same = saved["weights"] == self._weights and len(ended) == len(saved["ended"])
            dealt = arguments.integer("its position", saved["dealt"], 0, 2**62) if is_same else 0
            worker_ended = bool(saved["worker_ended"])
        if states.keys().isdisjoint(self._streams):
            raise DataError(
                f"the StreamMix shares no stream with the state, which has {first_few(states)}. "
                "Streams are matched by name, so give the same text its saved name."
            )
        mark = self._mark()
        try:
            for name in states.keys() & self._streams.keys():
                self._streams[name].load_state_dict(states[name])
        except DataError:
            self._rewind(mark)
            raise
        self._absent = {name: each for name, each in states.items() if name not in self._streams}
        self._position = _Position(dealt, ended)
        self._worker_ended, self._was_restored = worker_ended, True

    def _mark(self) -> Any:
        return self._position, self._worker_ended, list(map(mark_of, self._streams.values()))

    def _rewind(self, mark: Any) -> None:
        self._position, self._worker_ended, marks = mark
        for stream, own in zip(self._streams.values(), marks, strict=True):
            rewind(stream, own)

    def _is_at_a_start(self) -> bool:
        return self._position == _Position()

    def _groups(self, world_size: int) -> Groups:
        loops = {name: rows_of_all_ranks(self._streams[name]) for name in self._weights}
        is_over, self._was_restored = self._was_restored and self._worker_ended, False
        return self._mixed({} if is_over else loops, world_size)

    def _mixed(self, loops: dict[str, Groups], world_size: int) -> Groups:
        self._worker_ended = False
        with ExitStack() as stack:
            for loop in loops.values():
                stack.enter_context(closing(loop))
            rows = stack.enter_context(closing(self._rows(loops)))
            while True:
                mark = self._mark()
                try:
                    group = list(islice(rows, world_size))
                except BaseException:
                    self._rewind(mark)  # No rank has had these rows.
                    raise
                if len(group) < world_size:
                    break
                yield group
        self._position, self._worker_ended = _Position(), get_worker_info() is not None

    def _rows(self, loops: dict[str, Groups]) -> Generator[StreamRow, None, None]:
        numbers = {name: number for number, name in enumerate(self._streams)}
        while names := [name for name in loops if name not in self._position.ended]:
            interleave = _C.Interleave(np.array([self._weights[name] for name in names], np.uint64))
            dealt, ended = self._position
            counts = interleave.counts(dealt)
            while True:
                before, counts, dealt = counts, interleave.counts(dealt + 1), dealt + 1
                name = names[int(np.argmax(counts != before))]
                if (group := next(loops[name], None)) is None:
                    break
                self._position = _Position(dealt, ended)
                yield group[0]._replace(source=numbers[name])
            if shape_of(self._streams[name]).epochs is None:
                raise DataError(
                    f"the stream {name!r} has no text for one of the DataLoader's workers, so it "
                    "would get less than its share. Use fewer workers."
                )
            self._position = _Position(0, (*ended, name))
            if len(names) > 1:
                warn(
                    f"the stream {name!r} has ended, and the others go on without it. To keep its "
                    "share, give it epochs=None."
                )
