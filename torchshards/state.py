"""A run: everything that decides which rows each step has. A loader state is a run and a place."""

import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from torchshards import _C, arguments
from torchshards.cuts import AnyCut
from torchshards.mixing.plan import Plan
from torchshards.order import ORDER_VERSION, check_shuffle_name, order_of
from torchshards.state_checksum import StateFormat
from torchshards.timeline import NEVER, Cursor, Pace, Timeline, first_step

_FORMAT = StateFormat(
    "torchshards-loader-state", "loader state", ("step", "epoch", "offset", "position", "run")
)
ONLY_SOURCE = "rows"  # the name of plain rows, which have no plan


class Identities(Mapping[str, dict[str, Any]]):
    """Worked out only when a state is saved or loaded: remote files take many requests."""

    def __init__(self, cuts: Mapping[str, AnyCut]) -> None:
        self._cuts = cuts

    def __getitem__(self, name: str) -> dict[str, Any]:
        return self._cuts[name].identity()

    def __iter__(self) -> Iterator[str]:
        return iter(self._cuts)

    def __len__(self) -> int:
        return len(self._cuts)


@dataclass(frozen=True)
class Run:
    shuffle: str
    seed: int
    sources: Mapping[str, dict[str, Any]]  # the identity of every source that it has ever had
    plan: Plan | None
    paces: dict[int, Pace]  # as last asked for, by the position from which each holds
    timeline: Timeline
    skips: list[tuple[int, int]]  # disjoint ranges of steps, in order

    def schedule(
        self, cuts: Mapping[str, AnyCut], step: int, rank: int, world_size: int
    ) -> _C.Schedule:
        """Its step 0 is `step`, and it holds until the next leg."""
        leg = self.timeline.leg_of(step).since(step)
        sequence: _C.Order | _C.Mixture
        if self.plan is None:
            sequence = order_of(cuts[ONLY_SOURCE], self.shuffle, self.seed)
        else:
            first = self.timeline.start_of(step).position
            sequence = self.plan.mixture(cuts, self.shuffle, self.seed, first)
        return _C.Schedule(sequence, leg.steps, rank, world_size)

    def drawn_at(self, position: int) -> dict[str, int]:
        return self.plan.drawn_at(position) if self.plan else {ONLY_SOURCE: position}

    def skipping(self, ranges: list[tuple[int, int]]) -> "Run":
        merged: list[tuple[int, int]] = []
        for start, stop in sorted([*self.skips, *ranges]):
            if merged and start <= merged[-1][1]:
                merged[-1] = merged[-1][0], max(stop, merged[-1][1])
            elif start < stop:
                merged.append((start, stop))
        return replace(self, skips=merged)

    def unskipped(self, step: int) -> int:
        """`step`, or if that is skipped, the next one that is not."""
        return next((stop for start, stop in self.skips if start <= step < stop), step)

    def end(self) -> int:
        """The first step that a capped mixture has no rows for."""
        timeline, end = self.timeline, self.plan.end if self.plan else NEVER

        def is_past_end(step: int) -> bool:
            if timeline.leg_of(step).pace.drop_last:
                return timeline.after(step + 1).position > end
            return timeline.start_of(step).position >= end

        return NEVER if end == NEVER else first_step(0, is_past_end)

    def continued_as(self, wanted: "Run", step: int, cursor: Cursor) -> "Run":
        """This run's past, and from `step` on the sources, weights and paces that are wanted.

        If those are its own, it stays whole: after a seek back, what follows is still a replay.
        """
        run = replace(self, sources={**self.sources, **wanted.sources})
        recipe = wanted.plan and wanted.plan.eras[-1].recipe
        if (self.paces, self.plan and self.plan.eras[-1].recipe) != (wanted.paces, recipe):
            plan = self.plan.continued(cursor.position, recipe) if self.plan and recipe else None
            timeline = self.timeline.continued(step, cursor, wanted.paces)
            # A skip is there to avoid certain rows, which may now fall in other steps.
            skips = [(start, min(stop, step)) for start, stop in self.skips] + [
                timeline.same_rows_as(self.timeline, max(start, step), stop, step)
                for start, stop in self.skips
                if stop > step
            ]
            run = replace(run, plan=plan, paces=wanted.paces, timeline=timeline, skips=[]).skipping(
                skips
            )
        if run.plan == wanted.plan:
            run = replace(run, plan=wanted.plan)  # it has its stretches worked out already
        return run.skipping(wanted.skips)

    def renamed_in(self, wanted: "Run") -> list[tuple[str, str]]:
        """(old, new) for each source that has gone while its rows came back under a new name."""
        gone = [name for name in self.sources if name not in wanted.sources]
        added = [name for name in wanted.sources if name not in self.sources]
        return [
            (old, new) for new in added for old in gone if self.sources[old] == wanted.sources[new]
        ]

    def differences(self, wanted: "Run") -> list[str]:
        if (self.plan is None) != (wanted.plan is None):
            return ["it was of plain rows, not a Mix" if wanted.plan else "it was of a Mix"]
        found = differences_between(
            {"shuffle": self.shuffle, "seed": self.seed},
            {"shuffle": wanted.shuffle, "seed": wanted.seed},
        )
        for name, identity in wanted.sources.items():
            differing = differences_between(self.sources.get(name, identity), identity)
            found += [f"in {name!r}, {text}" if self.plan else text for text in differing]
        if not found and self.sources.keys().isdisjoint(wanted.sources):
            found.append(f"its sources were {', '.join(self.sources)}")
        return found

    def save(self, step: int, cursor: Cursor) -> dict[str, Any]:
        # The history is one string, so that the keys never vary: torch.distributed.checkpoint
        # loads only the keys that a fresh loader's state has, and would drop the rest in silence.
        place = {"epoch": cursor.epoch, "offset": cursor.offset, "position": cursor.position}
        return _FORMAT.seal({"step": step, **place, "run": self._as_text})

    @cached_property
    def _as_text(self) -> str:
        saved = {
            "order_version": ORDER_VERSION,
            "shuffle": self.shuffle,
            "seed": self.seed,
            "sources": dict(self.sources),
            "plan": self.plan and self.plan.to_json(),
            "paces": list(self.paces.items()),
            "legs": self.timeline.to_json(),
            "skips": self.skips,
        }
        return json.dumps(saved, separators=(",", ":"), sort_keys=True)


def load(state: Any) -> tuple[Run, int, Cursor]:
    with _FORMAT.opened(state) as contents:
        saved = json.loads(contents["run"])
        if saved["order_version"] > ORDER_VERSION:
            raise _FORMAT.from_newer_release()
        return _load(contents, saved)


def _load(state: Mapping[str, Any], saved: dict[str, Any]) -> tuple[Run, int, Cursor]:
    step = arguments.integer("step", state["step"])
    cursor = Cursor(*(arguments.integer(key, state[key]) for key in Cursor._fields))
    run = Run(
        check_shuffle_name(saved["shuffle"]),
        arguments.seed(saved["seed"]),
        {name: dict(identity) for name, identity in saved["sources"].items()},
        None if saved["plan"] is None else Plan.from_json(saved["plan"]),
        {start: Pace(*pace) for start, pace in saved["paces"]},
        Timeline.from_json(saved["legs"]),
        [],
    )
    if cursor not in (run.timeline.after(step), run.timeline.start_of(step)):
        raise ValueError(f"its position is not that of step {step}")
    skips = [
        (arguments.integer("a skip", a), arguments.integer("a skip", b)) for a, b in saved["skips"]
    ]
    return run.skipping(skips), step, cursor


def differences_between(saved: Mapping[str, Any], wanted: Mapping[str, Any]) -> list[str]:
    names = {"fingerprint": "the content's fingerprint"}
    return [
        f"{names.get(key, key)} was {saved.get(key)} and is now {wanted.get(key)}"
        for key in dict.fromkeys([*wanted, *saved])
        if saved.get(key) != wanted.get(key)
    ]
