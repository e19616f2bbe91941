"""Making a run follow a curriculum: from its start, or from the step at which it is resumed."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from torchshards.common.errors import warn
from torchshards.order.curriculum import Curriculum, in_force
from torchshards.order.growth import extent_of, with_growth_at
from torchshards.order.lengths import Lengths
from torchshards.order.mixture_plan import Plan
from torchshards.order.run import ONLY_SOURCE, Run
from torchshards.order.shuffles import Shuffle
from torchshards.order.skips import Skips
from torchshards.order.timeline import NEVER, Cursor, Timeline, find_step
from torchshards.source import RowSource, sources_at_length


def new_run(curriculum: Curriculum, shuffle: Shuffle, seed: int, plan: Plan | None = None) -> Run:
    """`plan` may be that of the curriculum's first length, if its caches are worth keeping."""
    lengths = Lengths.of(curriculum.lengths[0])
    if curriculum.recipe and plan is None:
        plan = Plan.of(curriculum.recipe.in_rows(curriculum.sources, lengths.periods[0]))
    ramp = curriculum.ramp(lengths.periods[0], tokens=0)
    identities = _LazyIdentities(curriculum.sources)
    run = Run(shuffle, seed, identities, plan, ramp, Timeline.of(ramp), lengths, "", Skips())
    return _with_later_lengths(run, 0, curriculum)


def continued(saved: Run, step: int, cursor: Cursor, wanted: Run, curriculum: Curriculum) -> Run:
    """The saved run before `step`, and then `curriculum`, of which `wanted` is the new run.

    If that is what the saved run last asked for, the later steps stay as they are too. So a state
    that was saved after a seek back goes on replaying.
    """
    run = saved
    if not saved.is_of_tokens:  # Series may be padded to any length, which moves no row.
        run = saved = replace(saved, lengths=wanted.lengths)
    has_grown = not saved.is_of_tokens and any(
        extent_of(saved.identities.get(name, identity)) != extent_of(identity)
        for name, identity in wanted.identities.items()
    )
    if has_grown or not _asks_for_the_same(saved, wanted, curriculum):
        tokens = saved.lengths.tokens_at(saved.timeline.after(step).position)
        run = saved if saved.is_of_tokens else _grown(saved, wanted, cursor)
        run = _at_length(run, step, cursor, curriculum, tokens)
        run = _with_later_lengths(run, step, curriculum, tokens)
        run = replace(
            run,
            skips=_moved_skips(saved, run, step),
            exclusions=saved.exclusions.brought_forward_to(step),
        )
        _warn_if_skips_lose_their_text(saved, run, step)
    return replace(
        run,
        identities={**saved.identities, **wanted.identities},
        # Of two equal plans, the wanted one has its caches filled already.
        plan=wanted.plan if run.plan == wanted.plan else run.plan,
        skips=Skips([*run.skips, *wanted.skips]),
        exclusions=run.exclusions.with_those_of(wanted.exclusions, step),
    )


def _grown(saved: Run, wanted: Run, cursor: Cursor) -> Run:
    """The saved run, whose sources have the wanted rows from `cursor` on."""
    identities, growths = {**saved.identities, **wanted.identities}, []
    drawn = saved.drawn_at(cursor.position)
    for name, identity in saved.identities.items():
        growths += with_growth_at(
            saved.growths_by_source.get(name, []),
            name,
            extent_of(identity),
            extent_of(identities[name]),
            cursor.position,
            drawn.get(name, 0),
        )
    if not saved.plan and growths and growths[-1].position == cursor.position:
        # A cursor may stay at the end of its epoch, which then goes on to the new rows.
        epoch, offset, position = cursor
        growths[-1] = growths[-1]._replace(epoch=epoch, offset=offset, drawn=position - offset)
    return replace(saved, identities=identities, growths=tuple(growths))


def _asks_for_the_same(saved: Run, wanted: Run, curriculum: Curriculum) -> bool:
    if saved.curriculum_hash:
        return saved.curriculum_hash == curriculum.hash
    return (saved.lengths, saved.ramp, saved.recipe) == (wanted.lengths, wanted.ramp, wanted.recipe)


def _with_later_lengths(run: Run, step: int, curriculum: Curriculum, reached: int = 0) -> Run:
    """Each length begins after the first step that reaches its count of tokens."""
    for tokens in curriculum.lengths:
        if tokens <= reached:
            continue
        step = run.timeline.first_step_from(run.lengths.periods[-1].position_of(tokens), step)
        if step >= run.end():
            break
        run = _at_length(run, step, run.timeline.after(step), curriculum, tokens)
    has_lengths = run.lengths.changes or len(curriculum.lengths) > 1
    return replace(run, curriculum_hash=curriculum.hash if has_lengths else "")


def _at_length(run: Run, step: int, cursor: Cursor, curriculum: Curriculum, tokens: int) -> Run:
    """From `step` on it follows the curriculum, but keeps the length that `tokens` calls for."""
    length, old_length = (
        in_force(curriculum.lengths, tokens),
        run.lengths.at(cursor.position).length,
    )
    old_epoch_rows = run.timeline.phase_of(step).batching.epoch_rows
    run = replace(run, lengths=run.lengths.continued(cursor.position, length))
    period, sources = run.lengths.periods[-1], sources_at_length(curriculum.sources, length)
    plan = run.plan
    if plan and curriculum.recipe:
        recipe = curriculum.recipe.in_rows(sources, period, run.standings(sources, cursor.position))
        plan = plan.continued(cursor.position, recipe)
    if length != old_length and plan:
        is_finished = cursor.offset == old_epoch_rows
        offset = NEVER if is_finished else -(-cursor.offset * old_length // length)
        cursor = cursor._replace(offset=min(offset, curriculum.epoch_rows(length)))
    elif length != old_length:
        cursor = _cursor_of_plain_rows(run, sources[ONLY_SOURCE], cursor)
    ramp = curriculum.ramp(period, tokens)
    return replace(run, plan=plan, ramp=ramp, timeline=run.timeline.continued(step, cursor, ramp))


def _cursor_of_plain_rows(run: Run, source: RowSource, cursor: Cursor) -> Cursor:
    """The same place, counted in rows of the source's new length."""
    standing = run.standings({ONLY_SOURCE: source}, cursor.position)[ONLY_SOURCE]
    passed = standing.rows_passed(source, cursor.position)
    # A cursor may stay at the end of its epoch, which keeps the pass open.
    epoch = min(cursor.epoch, passed // len(source))
    return Cursor(epoch, passed - epoch * len(source), cursor.position)


def _moved_skips(saved: Run, run: Run, step: int) -> Skips:
    """A skip is there to avoid certain tokens, which may now fall in other steps."""
    moved = [(start, min(stop, step)) for start, stop in saved.skips]
    for start, stop in saved.skips:
        if stop > step:
            moved.append(_steps_with(run, *_tokens_in(saved, max(start, step), stop), step))
    return Skips(moved)


def _warn_if_skips_lose_their_text(saved: Run, run: Run, step: int) -> None:
    """The rest of an epoch is cut anew where the length changes, so that place must not move."""
    if (last := max((stop for _, stop in saved.skips), default=0)) <= step:
        return
    _, end = _tokens_in(saved, step, last)
    before, after = ([p for p in r.lengths.periods if p.tokens_before < end] for r in (saved, run))
    if before != after:
        warn(
            "the state has a skip that is still to come, but the length now changes elsewhere, so "
            "those steps will hold other text. To keep documents out, use loader.exclude."
        )


def _tokens_in(run: Run, start: int, stop: int) -> tuple[int, int]:
    """The range of tokens of steps [start, stop). Steps past 2**63 rows are never reached."""
    first = end = run.lengths.tokens_at(NEVER)
    try:
        first = run.lengths.tokens_at(run.timeline.start_of(start).position)
        end = run.lengths.tokens_at(run.timeline.after(stop).position)
    except OverflowError:
        pass
    return first, end


def _steps_with(run: Run, first: int, end: int, earliest: int) -> tuple[int, int]:
    """The range of steps, from `earliest` on, with any of the tokens [first, end)."""
    timeline, tokens_at = run.timeline, run.lengths.tokens_at
    return (
        find_step(earliest, lambda step: tokens_at(timeline.after(step + 1).position) > first),
        find_step(earliest, lambda step: tokens_at(timeline.start_of(step).position) >= end),
    )


class _LazyIdentities(Mapping[str, dict[str, Any]]):
    """Asks the sources only when a state is saved or loaded, as remote ones need many requests."""

    def __init__(self, sources: Mapping[str, RowSource]) -> None:
        self._sources = sources
        self._files = sum(source.sampled_files for source in sources.values())

    def __getitem__(self, name: str) -> dict[str, Any]:
        return self._sources[name].identity_among(self._files)

    def __iter__(self) -> Iterator[str]:
        return iter(self._sources)

    def __len__(self) -> int:
        return len(self._sources)
