"""The arguments of a Loader, once they have been checked, and what follows from them."""

from collections.abc import Mapping
from dataclasses import dataclass, fields
from functools import cached_property
from typing import Any, Literal

import torch

from torchshards.common import arguments, machine
from torchshards.common.errors import DataError
from torchshards.common.ranks import count_machines
from torchshards.dataset import ArrayRows
from torchshards.loading.chunk_reads import COPIES_WITH_LOCALITY, sources_in_chunks
from torchshards.loading.mix import Mix, plan_of, recipe_of, sources_of
from torchshards.order.accumulation import Accumulation
from torchshards.order.changing import new_run
from torchshards.order.curriculum import Curriculum, in_pairs
from torchshards.order.run import ONLY_SOURCE, Run
from torchshards.order.shuffles import Shuffle, ShuffleArgument
from torchshards.records.cache import RecordCache
from torchshards.source import Batch, BatchOptions, Collation, RowSource
from torchshards.tokens.rows import Rows

Assign = Literal["position", "locality", "cost"]


@dataclass(frozen=True)
class Settings:
    """Each field is the Loader's argument of that name, with its default filled in."""

    rows: Rows | ArrayRows | Mix
    batch_size: dict[float, int]
    seed: int
    shuffle: ShuffleArgument
    shuffle_window: float | None
    epochs: int | None
    drop_last: bool
    fields: tuple[str, ...] | None
    mask_boundaries: bool
    device: torch.device
    rank: int
    world_size: int
    threads: int
    resident: bool
    out: Batch
    max_segments: int | None
    check_ids: bool
    assign: str
    read_memory: int | None  # None leaves it to the machine, which a copy may not share.
    accumulation: dict[float, int]

    def as_arguments(self) -> dict[str, Any]:
        return {field.name: getattr(self, field.name) for field in fields(self)}

    @cached_property
    def sources(self) -> Mapping[str, RowSource]:
        return sources_of(self.rows)

    @property
    def name(self) -> str:
        """What messages call the rows."""
        return "the Mix" if isinstance(self.rows, Mix) else self.sources[ONLY_SOURCE].name

    @cached_property
    def order(self) -> Shuffle:
        return Shuffle.from_arguments(self.shuffle, self.shuffle_window)

    def new_run(self) -> Run:
        return new_run(self.curriculum, self.order, self.seed, plan_of(self.rows))

    @property
    def share_of_machine(self) -> float:
        """About how much of the data that the job draws on at a time this machine needs."""
        by_locality = self.assign == "locality"
        return min(1, COPIES_WITH_LOCALITY / count_machines(self.world_size)) if by_locality else 1

    @cached_property
    def chunk_memory(self) -> int:
        return machine.read_memory() if self.read_memory is None else self.read_memory

    @cached_property
    def in_chunks(self) -> tuple[bool, ...]:
        return sources_in_chunks(
            list(self.sources.values()),
            self.order,
            count_machines(self.world_size),
            self.assign == "locality",
            self.chunk_memory if self.threads else 0,
        )

    def collation(self) -> Collation:
        sources = list(self.sources.values())
        options = BatchOptions(
            self.fields,
            self.mask_boundaries,
            self.resident,
            self.max_segments,
            self.check_ids,
            self.assign == "cost",
            self.in_chunks,
            self.chunk_memory,
        )
        return sources[0].collation(sources, options)

    @cached_property
    def batch_sizes(self) -> dict[int, int]:
        return self._ramp("batch_size", self.batch_size)

    @cached_property
    def micro_batches(self) -> Accumulation:
        return Accumulation(self._ramp("accumulation", self.accumulation))

    def _ramp(self, name: str, given: Mapping[float, int]) -> dict[int, int]:
        ramp = arguments.by_tokens(name, given)
        arguments.check_rows_apart(name, ramp, self.rows.length)
        if 0 not in ramp:
            raise ValueError(f"a ramp of {name} must start at 0 tokens")
        return {start: arguments.integer(name, value, 1) for start, value in ramp.items()}

    def batch_shapes(self) -> list[tuple[int, int]]:
        """The rows and the length of every batch that this rank is asked for."""
        return list(in_pairs(self.batch_sizes, self.curriculum.lengths).values())

    @cached_property
    def curriculum(self) -> Curriculum:
        pairs = in_pairs(self.batch_sizes, self.micro_batches.by_tokens)
        step_rows = {at: size * count * self.world_size for at, (size, count) in pairs.items()}
        recipe = recipe_of(self.rows)
        curriculum = Curriculum(
            self.sources, recipe, step_rows, self.epochs is None, self.drop_last
        )
        if self.epochs and self.drop_last:
            self._check_that_steps_fit(curriculum)
        return curriculum

    def _check_that_steps_fit(self, curriculum: Curriculum) -> None:
        plan = plan_of(self.rows)
        for step_rows, length in curriculum.shapes():
            usable_rows = curriculum.epoch_rows(length)
            if plan and length == self.rows.length:
                usable_rows = min(usable_rows, plan.end)
            if usable_rows < step_rows:
                at_length = f" of {length:,} tokens" if len(curriculum.lengths) > 1 else ""
                accumulates = max(self.micro_batches.by_tokens.values()) > 1
                raise DataError(
                    f"{self.name}: one step needs {step_rows:,} rows "
                    f"({'batch_size times accumulation' if accumulates else 'batch_size'} "
                    f"{step_rows // self.world_size} x world_size {self.world_size}), but there "
                    f"are {usable_rows:,}{at_length}. "
                    "Use a smaller batch or shorter rows, drop_last=False or epochs=None."
                )


def check_rows(rows: object) -> Rows | ArrayRows | Mix:
    if isinstance(rows, RecordCache):
        return rows.rows()
    if not isinstance(rows, Rows | ArrayRows | Mix):
        raise TypeError(
            f"a Loader takes rows, not {type(rows).__name__}: "
            "pass corpus.windows(T), corpus.padded(T), corpus.packed(T), series.padded(T), "
            "a RecordCache or a Mix"
        )
    return rows
