"""A run: everything that decides which rows each step has, from the first step on."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import pairwise
from typing import Any

from torchshards import _C
from torchshards.common import arguments
from torchshards.order import packed_plan
from torchshards.order.exclusions import Exclusion, Exclusions
from torchshards.order.growth import Growth, extent_at, extent_of, standing_at
from torchshards.order.lengths import Lengths, Standing
from torchshards.order.mixture_plan import Plan
from torchshards.order.recipe import RowRecipe
from torchshards.order.shuffles import Method, Shuffle
from torchshards.order.skips import Skips
from torchshards.order.state_checksum import as_plain
from torchshards.order.timeline import NEVER, Batching, Ramp, Timeline, find_step
from torchshards.source import WINDOW_KEY, RowSource, sources_at_length
from torchshards.tokens.fingerprints import MOST_PROBES
from torchshards.tokens.source import PROBES

ONLY_SOURCE = "rows"  # the name of plain rows, which are not in a Mix
# A state holds the lowest of these that can express it, so that a release too old for it says so.
ORDER_VERSION, ORDER_VERSION_WITH_EXCLUSIONS, ORDER_VERSION_FOR_LARGE_RUNS = 1, 2, 3
ORDER_VERSION_WITH_GROWTH = 4


@dataclass(frozen=True)
class Run:
    shuffle: Shuffle
    seed: int
    identities: Mapping[str, dict[str, Any]]  # of every source that the run has ever had, by name
    plan: Plan | None  # None for plain rows
    ramp: Ramp  # the batch sizes that were last asked for
    timeline: Timeline
    lengths: Lengths
    curriculum_hash: str  # of what was last asked for, if the length has a schedule or changes
    skips: Skips  # `Loader.skip` adds to them in place.
    exclusions: Exclusions = field(default_factory=Exclusions)
    growths: Sequence[Growth] = ()  # those of each source are in order

    @classmethod
    def from_json(cls, saved: dict[str, Any]) -> "Run":
        """Checks every value, because a state of version 1 has no checksum."""
        identities = {name: _identity_from_json(each) for name, each in saved["sources"].items()}
        run = cls(
            Shuffle.from_json(saved["shuffle"]),
            arguments.integer("seed", saved["seed"], 0, 2**64 - 1),
            identities,
            None if saved["plan"] is None else Plan.from_json(packed_plan.unpacked(saved["plan"])),
            {
                arguments.integer("a pace", start): Batching.from_json(batching)
                for start, batching in saved["paces"]
            },
            Timeline.from_json(saved["legs"]),
            Lengths.from_json(saved.get("lengths") or [[0, _only_length(identities)]]),
            str(saved.get("curriculum", "")),
            Skips.from_json(saved["skips"]),
            Exclusions(map(Exclusion.from_json, saved.get("exclusions", []))),
            tuple(map(Growth.from_json, saved.get("growths", []))),
        )
        for name, growths in run.growths_by_source.items():
            sizes = [*(growth.before.rows for growth in growths), identities[name]["num_rows"]]
            if sizes != sorted(sizes) or growths != sorted(growths):
                raise ValueError(f"the growths of {name!r} must ascend")
        if any(each.source not in identities for each in run.exclusions):
            raise ValueError("it excludes documents of an unknown source")
        phases = run.timeline.phases
        if phases[-1].batching not in run.ramp.values():
            raise ValueError("its legs and its paces disagree")
        if run.plan:
            if unknown := [name for name in run.plan.names if name not in run.identities]:
                raise ValueError(f"its plan names the unknown source {unknown[0]!r}")
        else:
            identity = run.identities[ONLY_SOURCE]
            places = [(phase.origin.position, phase) for phase in phases]
            for period in run.lengths.periods[1:]:
                if (step := run.timeline.step_of(period.start)) is not None:
                    places.append((period.start, run.timeline.phase_of(step)))
            for position, phase in places:
                length = run.lengths.at(position).length
                extent = extent_at(run.growths, extent_of(identity), position)
                rows = extent.rows or identity["num_tokens"] // length
                if phase.batching.epoch_rows != rows:
                    raise ValueError("its epochs do not hold its rows")
        return run

    def to_json(self) -> dict[str, Any]:
        return self._json_without_skips | {"skips": list(self.skips)}

    @cached_property
    def _json_without_skips(self) -> dict[str, Any]:
        identities = dict(self.identities)
        saved = {
            "order_version": ORDER_VERSION,
            "shuffle": self.shuffle.to_json(),
            "seed": self.seed,
            "sources": identities,
            "plan": self.plan and packed_plan.packed_if_long(self.plan.to_json()),
            "paces": [[start, batching.to_json()] for start, batching in self.ramp.items()],
            "legs": self.timeline.to_json(),
        }
        # The block shuffle counts its window in tokens, so for series it depends on their length.
        if (
            (self.lengths.changes or _only_length(identities) is None)
            if self.is_of_tokens
            else self.shuffle.method is Method.BLOCK
        ):
            saved |= {"lengths": self.lengths.to_json(), "curriculum": self.curriculum_hash}
        if self.exclusions:
            saved["order_version"] = ORDER_VERSION_WITH_EXCLUSIONS
            saved["exclusions"] = [each.to_json() for each in self.exclusions]
        if isinstance(saved["plan"], dict) or any(PROBES in each for each in identities.values()):
            saved["order_version"] = ORDER_VERSION_FOR_LARGE_RUNS
        if self.growths:
            saved |= {"order_version": ORDER_VERSION_WITH_GROWTH, "growths": self.growths}
        return saved

    @cached_property
    def growths_by_source(self) -> dict[str, list[Growth]]:
        found: dict[str, list[Growth]] = {}
        for growth in self.growths:
            found.setdefault(growth.source, []).append(growth)
        return found

    @property
    def is_of_tokens(self) -> bool:
        return all("num_tokens" in identity for identity in self.identities.values())

    @property
    def is_of_series(self) -> bool:
        return all(identity["kind"].startswith("series") for identity in self.identities.values())

    def length_of(self, step: int) -> int:
        return self.lengths.at(self.timeline.start_of(step).position).length

    def schedule(
        self,
        sources: Mapping[str, RowSource],
        step: int,
        rank: int,
        world_size: int,
        assign: str = "position",
        micro_batches: int = 1,
        taken: int = 0,
    ) -> tuple[_C.Schedule, int]:
        """One rank's rows from `step` on, and the first step that needs another schedule.

        The schedule numbers its batches from 0, and knows nothing of skips. Each step has
        `micro_batches` of them, and it leaves out the first `taken`.
        """
        phase, first = self.timeline.phase_of(step), self.timeline.start_of(step).position
        later_periods = self.lengths.periods[self.lengths.number_at(first) + 1 :]
        stop = later_periods[0].start if later_periods else NEVER
        stop = min([stop, *(each.position for each in self.growths if each.position > first)])
        sources = sources_at_length(sources, self.lengths.at(first).length)
        orders = self.orders(sources, first)
        sequence: _C.Order | _C.Mixture
        if self.plan is None:
            sequence = orders[ONLY_SOURCE]
        else:
            sequence, stop = self.plan.mixture(
                orders, first, first + phase.batching.step_rows, stop
            )
        end = self.timeline.end_of_phase(step)
        if stop < NEVER:
            end = min(end, self.timeline.first_step_past(stop, earliest=step + 1))
        steps = phase.from_step(step).steps
        dealing = getattr(_C.Assign, assign)
        return _C.Schedule(sequence, steps, rank, world_size, dealing, micro_batches, taken), end

    def orders(self, sources: Mapping[str, RowSource], position: int) -> dict[str, _C.Order]:
        """Each source's order in the period of `position`. The sources must have its length."""
        standings = self.standings(sources, position)
        if self.plan:
            return self.shuffle.orders_of(sources, self.seed, standings)
        source, standing = sources[ONLY_SOURCE], standings[ONLY_SOURCE]
        return {ONLY_SOURCE: self.shuffle.order_of(source, self.seed, standing=standing)}

    def standings(self, sources: Mapping[str, RowSource], position: int) -> dict[str, Standing]:
        """How far each source had got when it took the length or size that it has at `position`."""
        standings = dict.fromkeys(sources, Standing())
        periods = self.lengths.periods[: self.lengths.number_at(position) + 1]
        drawn = [self.drawn_at(period.start) for period in periods] if periods[1:] else []
        for name, source in sources.items():
            if drawn and source.shuffles_documents:
                rows = (b.get(name, 0) - a.get(name, 0) for a, b in pairwise(drawn))
                given = zip((period.length for period in periods), rows, strict=False)
                standings[name] = Standing.after(given, source.stored_tokens)
            elif growths := self.growths_by_source.get(name):
                final = extent_of(self.identities[name])
                standings[name] = standing_at(growths, final, position, source.length)
        return standings

    def progress(
        self, sources: Mapping[str, RowSource], position: int
    ) -> dict[str, dict[str, Any]]:
        """The rows and tokens that each source has given before `position`, and its epochs."""
        sources = sources_at_length(sources, self.lengths.at(position).length)
        drawn, standings, found = self.drawn_at(position), self.standings(sources, position), {}
        for name, source in sources.items():
            rows, standing = drawn.get(name, 0), standings[name]
            # A source that was added later may be too small for one row of an earlier length.
            size = standing.extents[-1].rows if standing.extents else max(1, len(source))
            epochs, offset = divmod(standing.rows_passed(source, rows), size)
            found[name] = {
                "rows": rows,
                "tokens": standing.tokens + source.tokens_in(rows - standing.drawn),
                "epochs": epochs,
                "percent": 100 * offset / size,
            }
        return found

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
    def recipe(self) -> RowRecipe | None:
        """The mixture that was last asked for."""
        return self.plan.revisions[-1].recipe if self.plan else None


def _only_length(identities: Mapping[str, dict[str, Any]]) -> int | None:
    """The length that all the sources state, if they do. A state then stores no other.

    Records and series state none, and count as 1 until a Loader gives them its own.
    """
    stated = {each.get("length") if "num_tokens" in each else 1 for each in identities.values()}
    return stated.pop() if len(stated) == 1 else None


def _identity_from_json(saved: dict[str, Any]) -> dict[str, Any]:
    identity = as_plain(saved)
    if not isinstance(identity["kind"], str) or not isinstance(identity["fingerprint"], str):
        raise TypeError("a source's kind and fingerprint must be strings")
    arguments.integer("a source's tokens", identity.get("num_tokens", 0))
    arguments.integer("a source's probes", identity.get(PROBES, 0), 0, MOST_PROBES)
    if (window := identity.get(WINDOW_KEY)) is not None:
        arguments.integer("a source's window", window, 1)
    return dict(identity)
