"""A run: everything that decides which rows each step has, from the first step on."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from torchshards import _C
from torchshards.common import arguments
from torchshards.order.mixture_plan import Plan
from torchshards.order.recipe import Recipe
from torchshards.order.shuffles import ORDER_VERSION, Shuffle
from torchshards.order.skips import Skips
from torchshards.order.state_checksum import as_plain
from torchshards.order.timeline import NEVER, Batching, Cursor, Ramp, Timeline, find_step
from torchshards.source import RowSource

ONLY_SOURCE = "rows"  # the name of plain rows, which are not in a Mix


@dataclass(frozen=True)
class Run:
    shuffle: Shuffle
    seed: int
    identities: Mapping[str, dict[str, Any]]  # of every source that the run has ever had, by name
    plan: Plan | None  # None for plain rows
    ramp: Ramp  # the batch sizes that were last asked for
    timeline: Timeline
    skips: Skips  # `Loader.skip` adds to them in place.

    @classmethod
    def new(
        cls,
        sources: Mapping[str, RowSource],
        plan: Plan | None,
        shuffle: Shuffle,
        seed: int,
        ramp: Ramp,
    ) -> "Run":
        return cls(shuffle, seed, _LazyIdentities(sources), plan, ramp, Timeline.of(ramp), Skips())

    @classmethod
    def from_json(cls, saved: dict[str, Any]) -> "Run":
        """Checks every value, because a state of version 1 has no checksum."""
        run = cls(
            Shuffle.from_json(saved["shuffle"]),
            arguments.integer("seed", saved["seed"], 0, 2**64 - 1),
            {name: _identity_from_json(identity) for name, identity in saved["sources"].items()},
            None if saved["plan"] is None else Plan.from_json(saved["plan"]),
            {
                arguments.integer("a pace", start): Batching.from_json(batching)
                for start, batching in saved["paces"]
            },
            Timeline.from_json(saved["legs"]),
            Skips.from_json(saved["skips"]),
        )
        phases = run.timeline.phases
        if phases[-1].batching not in run.ramp.values():
            raise ValueError("its legs and its paces disagree")
        if run.plan:
            if unknown := [name for name in run.plan.names if name not in run.identities]:
                raise ValueError(f"its plan names the unknown source {unknown[0]!r}")
        else:
            rows = run.identities[ONLY_SOURCE]["num_rows"]
            if {phase.batching.epoch_rows for phase in phases} != {rows}:
                raise ValueError("its epochs do not hold its rows")
        return run

    def to_json(self) -> dict[str, Any]:
        return self._json_without_skips | {"skips": list(self.skips)}

    @cached_property
    def _json_without_skips(self) -> dict[str, Any]:
        return {
            "order_version": ORDER_VERSION,
            "shuffle": self.shuffle.to_json(),
            "seed": self.seed,
            "sources": dict(self.identities),
            "plan": self.plan and self.plan.to_json(),
            "paces": [[start, batching.to_json()] for start, batching in self.ramp.items()],
            "legs": self.timeline.to_json(),
        }

    def schedule(
        self, sources: Mapping[str, RowSource], step: int, rank: int, world_size: int
    ) -> tuple[_C.Schedule, int]:
        """One rank's rows from `step` on, and the first step that needs another schedule.

        The schedule numbers its steps from 0, and knows nothing of skips.
        """
        phase, end = self.timeline.phase_of(step).from_step(step), self.timeline.end_of_phase(step)
        sequence: _C.Order | _C.Mixture
        if self.plan is None:
            sequence = self.shuffle.order_of(sources[ONLY_SOURCE], self.seed)
        else:
            first = self.timeline.start_of(step).position
            sequence, end_position = self.plan.mixture(
                sources, self.shuffle, self.seed, first, first + phase.batching.step_rows
            )
            if end_position < NEVER:
                end = min(end, self.timeline.first_step_past(end_position, earliest=step + 1))
        return _C.Schedule(sequence, phase.steps, rank, world_size), end

    def drawn_at(self, position: int) -> dict[str, int]:
        """How many rows each source has given before `position`. Those with none may be absent."""
        return self.plan.drawn_at(position) if self.plan else {ONLY_SOURCE: position}

    def end(self) -> int:
        """The first step that a capped mixture has no rows for. Other runs never end."""
        timeline, end = self.timeline, self.plan.end if self.plan else NEVER

        def is_past_end(step: int) -> bool:
            if timeline.phase_of(step).batching.drop_last:
                return timeline.after(step + 1).position > end
            return timeline.start_of(step).position >= end

        return NEVER if end == NEVER else find_step(0, is_past_end)

    @property
    def recipe(self) -> Recipe | None:
        """The mixture that was last asked for."""
        return self.plan.revisions[-1].recipe if self.plan else None

    def continued_as(self, wanted: "Run", step: int, cursor: Cursor) -> "Run":
        """This run before `step`, and then the sources, weights and batch sizes of `wanted`.

        If `wanted` asks for what this run last asked for, the later steps stay as they are too.
        So a state that was saved after a seek back goes on replaying.
        """
        run = self
        if (self.ramp, self.recipe) != (wanted.ramp, wanted.recipe):
            run = self._changed_from(step, cursor, wanted.ramp, wanted.recipe)
        return replace(
            run,
            identities={**self.identities, **wanted.identities},
            # Of two equal plans, the wanted one has its caches filled already.
            plan=wanted.plan if run.plan == wanted.plan else run.plan,
            skips=Skips([*run.skips, *wanted.skips]),
        )

    def _changed_from(self, step: int, cursor: Cursor, ramp: Ramp, recipe: Recipe | None) -> "Run":
        plan = self.plan.continued(cursor.position, recipe) if self.plan and recipe else None
        timeline = self.timeline.continued(step, cursor, ramp)
        past_skips = [(start, min(stop, step)) for start, stop in self.skips]
        # A skip is there to avoid certain rows, which may now fall in other steps.
        coming_skips = [
            timeline.steps_with_rows_of(self.timeline, max(start, step), stop, earliest=step)
            for start, stop in self.skips
            if stop > step
        ]
        skips = Skips(past_skips + coming_skips)
        return replace(self, plan=plan, ramp=ramp, timeline=timeline, skips=skips)


class _LazyIdentities(Mapping[str, dict[str, Any]]):
    """Asks the sources only when a state is saved or loaded, as remote ones need many requests."""

    def __init__(self, sources: Mapping[str, RowSource]) -> None:
        self._sources = sources

    def __getitem__(self, name: str) -> dict[str, Any]:
        return self._sources[name].identity()

    def __iter__(self) -> Iterator[str]:
        return iter(self._sources)

    def __len__(self) -> int:
        return len(self._sources)


def _identity_from_json(saved: dict[str, Any]) -> dict[str, Any]:
    identity = as_plain(saved)
    if not isinstance(identity["kind"], str) or not isinstance(identity["fingerprint"], str):
        raise TypeError("a source's kind and fingerprint must be strings")
    return dict(identity)
