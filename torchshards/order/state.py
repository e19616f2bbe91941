"""A run: everything that decides which rows each step has. A loader state is a run and a place."""

import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from torchshards import _C
from torchshards.common import arguments, fingerprint
from torchshards.common.errors import DataError, warn
from torchshards.order.mixture_plan import Plan
from torchshards.order.recipe import first_few
from torchshards.order.shuffles import ORDER_VERSION, check_shuffle_name, order_of
from torchshards.order.skips import Skips
from torchshards.order.state_checksum import MAX_CHARACTERS, StateFormat, as_plain
from torchshards.order.timeline import NEVER, Cursor, Pace, Timeline, first_step
from torchshards.source import RowSource
from torchshards.storage.paths import PathLike, absolute
from torchshards.storage.reading import read_bytes
from torchshards.tokens.source import LATER_KEYS

_FORMAT = StateFormat(
    "torchshards-loader-state", "loader state", ("step", "epoch", "offset", "position", "run")
)
_MAX_RUN_VALUES = 2_000_000
_MAX_FILE_BYTES = 2 * MAX_CHARACTERS  # in a file, the quotes of `run` are escaped
ONLY_SOURCE = "rows"  # the name of plain rows, which have no plan


class Identities(Mapping[str, dict[str, Any]]):
    """Worked out only when a state is saved or loaded: remote files take many requests."""

    def __init__(self, cuts: Mapping[str, RowSource]) -> None:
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
    skips: Skips  # `Loader.skip` adds to them in place

    def schedule(
        self, cuts: Mapping[str, RowSource], step: int, rank: int, world_size: int
    ) -> tuple[_C.Schedule, int]:
        """A schedule whose step 0 is `step`, and the first step for which it no longer holds."""
        timeline = self.timeline
        leg, stop = timeline.leg_of(step).since(step), timeline.next_leg(step)
        sequence: _C.Order | _C.Mixture
        if self.plan is None:
            sequence = order_of(cuts[ONLY_SOURCE], self.shuffle, self.seed)
        else:
            first = timeline.start_of(step).position
            sequence, holds_until = self.plan.mixture(
                cuts, self.shuffle, self.seed, first, first + leg.pace.step_rows
            )
            if holds_until < NEVER:
                stop = min(stop, timeline.first_step_past(holds_until, step + 1))
        return _C.Schedule(sequence, leg.steps, rank, world_size), stop

    def drawn_at(self, position: int) -> dict[str, int]:
        return self.plan.drawn_at(position) if self.plan else {ONLY_SOURCE: position}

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
            run = replace(run, plan=plan, paces=wanted.paces, timeline=timeline, skips=Skips(skips))
        if run.plan == wanted.plan:
            run = replace(run, plan=wanted.plan)  # it has its stages worked out already
        return replace(run, skips=Skips([*run.skips, *wanted.skips]))

    def renamed_in(self, wanted: "Run") -> list[tuple[str, str]]:
        """(old, new) for each source that has gone while its rows came back under a new name."""
        gone = {
            _key_of(identity): name
            for name, identity in self.sources.items()
            if name not in wanted.sources
        }
        added = (name for name in wanted.sources if name not in self.sources)
        found = ((gone.get(_key_of(wanted.sources[new])), new) for new in added)
        return [(old, new) for old, new in found if old is not None]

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
        return found

    def save(self, step: int, cursor: Cursor) -> dict[str, Any]:
        # The history is one string, so that the keys never vary: torch.distributed.checkpoint
        # loads only the keys that a fresh loader's state has, and would drop the rest in silence.
        place = {"epoch": cursor.epoch, "offset": cursor.offset, "position": cursor.position}
        history = self._history | {"skips": list(self.skips)}
        text = json.dumps(history, separators=(",", ":"), sort_keys=True)
        if excess := _excess(text):
            warn(
                f"this state cannot be loaded again: {excess}. Use fewer sources, stages or skips."
            )
        return _FORMAT.seal({"step": step, **place, "run": text})

    @cached_property
    def _history(self) -> dict[str, Any]:
        return {
            "order_version": ORDER_VERSION,
            "shuffle": self.shuffle,
            "seed": self.seed,
            "sources": dict(self.sources),
            "plan": self.plan and self.plan.to_json(),
            "paces": [[start, pace.to_json()] for start, pace in self.paces.items()],
            "legs": self.timeline.to_json(),
        }


def load(state: Any) -> tuple[Run, int, Cursor]:
    """The saved run, its next step, and its place in the order."""
    with _FORMAT.opened(state) as contents:
        if not isinstance(contents["run"], str):
            raise TypeError("its run is not a string")
        if excess := _excess(contents["run"]):
            raise ValueError(excess)
        saved = json.loads(contents["run"])
        if arguments.integer("order_version", saved["order_version"], 1) > ORDER_VERSION:
            raise _FORMAT.from_newer_release()
        run = _run_from_json(saved)
        step, epoch, offset, position = (
            arguments.integer(key, contents[key]) for key in ("step", "epoch", "offset", "position")
        )
        cursor = Cursor(epoch=epoch, offset=offset, position=position)
        if cursor not in (run.timeline.after(step), run.timeline.start_of(step)):
            raise ValueError(f"its position is not that of step {step}")
        return run, step, cursor


def load_file(path: PathLike) -> tuple[Run, int, Cursor]:
    """Of a state that was written as JSON."""
    file = absolute(path)
    data = read_bytes(file, _MAX_FILE_BYTES + 1)
    try:
        if len(data) > _MAX_FILE_BYTES or sum(map(data.count, b",[{")) > 2 * _MAX_RUN_VALUES:
            raise ValueError("it is too large")
        return load(json.loads(data))
    except DataError as error:
        raise DataError(f"{file}: {error}") from None
    except (ValueError, RecursionError) as error:
        raise DataError(
            f"{file}: is not a state in JSON ({error}). Give json.dumps(loader.state_dict())."
        ) from None


def resume(state: Any, wanted: Run, name: str) -> tuple[Run, int, Cursor]:
    """Like `load`, but the run goes on with the settings of `wanted`, whose rows are `name`."""
    saved, step, cursor = load(state)
    _check_same_run(saved, wanted, name)
    for old, new in saved.renamed_in(wanted):
        warn(
            f"{new!r} has the rows of the saved source {old!r}, but a new name starts afresh. "
            f"To carry on where it was, call it {old!r}."
        )
    run = saved.continued_as(wanted, step, cursor)
    return run, step, cursor if cursor == run.timeline.start_of(step) else run.timeline.after(step)


def _check_same_run(saved: Run, wanted: Run, name: str) -> None:
    keep_one = "keep at least one saved source in the Mix, if only with a weight of 0"
    if differences := saved.differences(wanted):
        of_sources = any(text.startswith("in ") for text in differences)
        raise DataError(
            f"{name}: the state was saved by a different run: {first_few(differences, '; ')}. "
            "Resuming would repeat some rows and lose others. Use the data and settings of the "
            "saved run, or start a new one without the state."
            + f" To go on with new data, give it a new name, and {keep_one}."
            * of_sources
        )
    if saved.sources.keys().isdisjoint(wanted.sources):
        renames = [f"{new!r} was {old!r}" for old, new in saved.renamed_in(wanted)]
        raise DataError(
            f"{name}: shares no source with the state: its sources were {first_few(saved.sources)}."
            " Sources are matched by name, so give the same data its saved name"
            + f" ({first_few(renames)})" * bool(renames)
            + f". To go on with new data alone, {keep_one}, or start a new run without the state."
        )


def _excess(run_text: str) -> str | None:
    """Which limit it is past. Values are counted before parsing, which takes far more memory."""
    if len(run_text) > MAX_CHARACTERS:
        return f"its run has more than {MAX_CHARACTERS:,} characters"
    if sum(map(run_text.count, ",[{")) > _MAX_RUN_VALUES:
        return f"its run has more than {_MAX_RUN_VALUES:,} values"
    return None


def _run_from_json(saved: dict[str, Any]) -> Run:
    """A state of version 1 has no checksum, so nothing in it is taken on trust."""
    run = Run(
        check_shuffle_name(saved["shuffle"]),
        arguments.integer("seed", saved["seed"], 0, 2**64 - 1),
        {name: _identity_from_json(identity) for name, identity in saved["sources"].items()},
        None if saved["plan"] is None else Plan.from_json(saved["plan"]),
        {
            arguments.integer("a pace", start): Pace.from_json(pace)
            for start, pace in saved["paces"]
        },
        Timeline.from_json(saved["legs"]),
        Skips(
            (arguments.integer("a skip", start), arguments.integer("a skip", stop, start))
            for start, stop in saved["skips"]
        ),
    )
    if run.timeline.legs[-1].pace not in run.paces.values():
        raise ValueError("its legs and its paces disagree")
    if run.plan:
        if unknown := [name for name in run.plan.names if name not in run.sources]:
            raise ValueError(f"its plan names the unknown source {unknown[0]!r}")
    elif {leg.pace.epoch_rows for leg in run.timeline.legs} != {
        run.sources[ONLY_SOURCE]["num_rows"]
    }:
        raise ValueError("its epochs do not hold its rows")
    return run


def _identity_from_json(saved: dict[str, Any]) -> dict[str, Any]:
    identity = as_plain(saved)
    if not isinstance(identity["kind"], str) or not isinstance(identity["fingerprint"], str):
        raise TypeError("a source's kind and fingerprint must be strings")
    return dict(identity)


def _key_of(identity: Mapping[str, Any]) -> str:
    """The same for the same rows, whichever release saved their identity."""
    return fingerprint.of_json({key: identity[key] for key in identity if key not in LATER_KEYS})


def differences_between(saved: Mapping[str, Any], wanted: Mapping[str, Any]) -> list[str]:
    names = {
        "fingerprint": "the content's fingerprint",
        "document_lengths": "the hash of the documents' lengths",
    }
    return [
        f"{names.get(key, key)} was {saved.get(key)} and is now {wanted.get(key)}"
        for key in dict.fromkeys([*wanted, *saved])
        if saved.get(key) != wanted.get(key) and (key in saved or key not in LATER_KEYS)
    ]
