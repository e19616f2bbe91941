"""Resuming a saved run with a loader's own settings, and refusing a run that is not the same."""

from collections.abc import Mapping
from dataclasses import replace
from itertools import product
from typing import Any

from torchshards.common import fingerprint
from torchshards.common.errors import DataError, warn
from torchshards.order import state
from torchshards.order.changing import continued
from torchshards.order.curriculum import Curriculum
from torchshards.order.exclusions import Exclusions
from torchshards.order.recipe import first_few
from torchshards.order.run import Run
from torchshards.order.shuffles import Method
from torchshards.order.timeline import Cursor
from torchshards.order.tracing import with_documents
from torchshards.storage.reading import in_parallel
from torchshards.tokens.row_kinds import ShuffledWindows, Windows
from torchshards.tokens.source import (
    HAS_MASKS,
    LATER_KEYS,
    PROBES,
    SAMPLED_KEYS,
    TokenSource,
    differences_between,
    has_files_of,
)


def resume(
    state_dict: Any, wanted: Run, curriculum: Curriculum, name: str
) -> tuple[Run, int, Cursor]:
    """Like `state.load`, but the run goes on with `curriculum`, of which `wanted` is the new run.

    `name` is what messages call the wanted rows.
    """
    saved, step, cursor = state.load(state_dict)
    saved = _sampled_like(saved, wanted, curriculum)
    _check_same_run(_with_new_rows(saved, wanted, curriculum), wanted, curriculum, name)
    _check_same_block_windows(saved, curriculum, name)
    _check_same_numbering(saved, curriculum, name)
    _warn_if_masks_differ(saved, curriculum)
    for old, new in _renamed_sources(saved, curriculum):
        warn(
            f"{new!r} has the rows of the saved source {old!r}, but a new name starts afresh. "
            f"To carry on where it was, call it {old!r}."
        )
    run = continued(saved, step, cursor, wanted, curriculum)
    run = replace(run, exclusions=_with_new_sources(run, saved, curriculum, step))
    if cursor != run.timeline.start_of(step):
        cursor = run.timeline.after(step)  # The saved offset may not fit a shorter epoch.
    return run, step, cursor


def _sampled_like(saved: Run, wanted: Run, curriculum: Curriculum) -> Run:
    """The saved run, with fingerprints that can be compared with those of the wanted one.

    How many blocks are sampled depends on the release, and on the number of files in the run. Where
    that differs, the saved samples are taken once more, and what matches gets the wanted form.
    """

    def converted(name: str) -> dict[str, Any]:
        old, new = saved.identities[name], wanted.identities[name]
        if old.get(PROBES) == new.get(PROBES):
            return old
        again = curriculum.sources[name].identity_like(old)
        matching = {
            key: new[key] for key in SAMPLED_KEYS if key in new and old.get(key) == again[key]
        }
        kept = {key: value for key, value in old.items() if key != PROBES}
        return kept | matching | ({PROBES: new[PROBES]} if PROBES in new else {})

    shared = [name for name in curriculum.sources if name in saved.identities]
    found = dict(zip(shared, in_parallel(converted, shared), strict=True))
    return replace(saved, identities={**saved.identities, **found})


def _with_new_rows(saved: Run, wanted: Run, curriculum: Curriculum) -> Run:
    """The saved run as it would be had its sources been as large as they have since become."""
    grown = {
        name: wanted.identities[name]
        for name, source in curriculum.sources.items()
        if name in saved.identities and source.extends(saved.identities[name])
    }
    return replace(saved, identities={**saved.identities, **grown})


def _check_same_block_windows(saved: Run, curriculum: Curriculum, name: str) -> None:
    """Series may come back at another length, unless that changes the block shuffle's window."""
    old = saved.lengths.periods[-1].length  # It is 1 in states that do not say.
    if saved.is_of_tokens or saved.shuffle.method is not Method.BLOCK or old == 1:
        return
    for source in (each for n, each in curriculum.sources.items() if n in saved.identities):
        windows = {
            saved.shuffle.window_blocks(source.blocks, len(source) * length, source.window)
            for length in (old, source.length)
        }
        if len(windows) > 1:
            raise DataError(
                f"{name}: the state was saved with rows of {old:,} steps, and the block shuffle "
                f"has another order at {source.length:,}. Keep the length, or start a new run."
            )


def _warn_if_masks_differ(saved: Run, curriculum: Curriculum) -> None:
    for name, source in curriculum.sources.items():
        if name not in saved.identities or not isinstance(source, TokenSource):
            continue
        had_masks, has_masks = (
            HAS_MASKS in saved.identities[name],
            source.view.native.has_loss_masks,
        )
        if has_masks and not had_masks:
            warn(
                f"{source.name}: its loss masks are applied, which they were not in the saved run. "
                "The rows are the same. To go on training on every token, open it with "
                "loss_mask=False."
            )
        elif had_masks and not has_masks and not source.view.details[0].masks_are_off:
            warn(
                f"{source.name}: had loss masks in the saved run, and has none now, so every token "
                "counts. Restore them, or if that is what you want, open it with loss_mask=False."
            )


def _with_new_sources(run: Run, saved: Run, curriculum: Curriculum, step: int) -> Exclusions:
    """An excluded document must not come back with a new source over the same files."""
    exclusions = run.exclusions
    added = [name for name in curriculum.sources if name not in saved.identities]
    for old, name in product(saved.exclusions, added):
        view = with_documents(curriculum.sources, name).view
        if not has_files_of(view, saved.identities[old.source]):
            continue
        if view.boundaries.to_stored() == old.boundaries:
            exclusions = exclusions.including(replace(old, source=name, step=step))
        else:
            warn(
                f"{name!r} has the files of {old.source!r}, but finds their documents another way, "
                "so those that were excluded come back. Exclude them again."
            )
    return exclusions


def _check_same_numbering(saved: Run, curriculum: Curriculum, name: str) -> None:
    """Plain windows are the same rows wherever documents end, but excluded numbers are not."""
    for each in saved.exclusions:
        if each.source in curriculum.sources:
            view = with_documents(curriculum.sources, each.source).view
            if (found := view.boundaries.to_stored()) != each.boundaries:
                raise DataError(
                    f"{name}: the state excludes documents of {each.source!r} by number, but their "
                    f"boundaries were {each.boundaries!r} and are now {found!r}. Open it with the "
                    "saved run's eos_id=, eos_first= and use_index=."
                )
            if each.numbers[-1] >= (count := view.whole.indexed.num_documents):
                raise DataError(
                    f"{name}: the state excludes document {each.numbers[-1]:,} of {each.source!r}, "
                    f"which has only {count:,}. Load an earlier state."
                )


def _check_same_run(saved: Run, wanted: Run, curriculum: Curriculum, name: str) -> None:
    keep_one = "keep at least one saved source in the Mix, if only with a weight of 0"
    if differences := _differences(saved, wanted):
        _refuse_if_no_longer_shuffled(saved, wanted, name)
        _refuse_if_only_lengths_differ(saved, wanted, name)
        has_new_data = any(text.startswith("in ") for text in differences)
        new_data = f" To go on with new data, give it a new name, and {keep_one}."
        if wanted.is_of_series:
            has_new_data = any("fingerprint" in text for text in differences)
            new_data = " Series may only gain whole files, with names that sort after the others."
        raise DataError(
            f"{name}: the state was saved by a different run: {first_few(differences, '; ')}. "
            "Resuming would repeat some rows and lose others. Use the data and settings of the "
            f"saved run, or start a new one without the state.{new_data if has_new_data else ''}"
        )
    if saved.identities.keys().isdisjoint(wanted.identities):
        renames = [f"{new!r} was {old!r}" for old, new in _renamed_sources(saved, curriculum)]
        example = f" ({first_few(renames)})" if renames else ""
        raise DataError(
            f"{name}: shares no source with the state: its sources were "
            f"{first_few(saved.identities)}. Sources are matched by name, so give the same data "
            f"its saved name{example}. To go on with new data alone, {keep_one}, or start a new "
            "run without the state."
        )


def _refuse_if_no_longer_shuffled(saved: Run, wanted: Run, name: str) -> None:
    for source, new in wanted.identities.items():
        old = saved.identities.get(source, new)
        if (old["kind"], new["kind"]) == (ShuffledWindows.name, Windows.name):
            raise DataError(
                f"{name}: the state was saved by a different run, in which {source!r} had shuffled "
                "documents. Pass shuffle_documents=True to windows."
            )


def _refuse_if_only_lengths_differ(saved: Run, wanted: Run, name: str) -> None:
    """Says what to do if fixed rows come back at another length, or as shuffled documents."""
    fixed = [
        (source, old)
        for source, new in wanted.identities.items()
        if "length" in (old := saved.identities.get(source, {}))
        and old["fingerprint"] == new["fingerprint"]
        and old["length"] != new.get("length")
    ]
    if not fixed or (saved.plan is None) != (wanted.plan is None):
        return
    source, old = fixed[0]
    if saved.plan:
        way_out = (
            f"Keep {first_few([repr(source) for source, _ in fixed])} in the Mix as before, with a "
            "weight of 0, and add the new rows under new names, which start a new epoch. In a "
            f"mixture file, give it length = {old['length']} of its own."
        )
    else:
        way_out = "Start a new run for the new rows, without the state and with another seed."
    raise DataError(
        f"{name}: the state was saved by a different run: "
        f"{first_few(_differences(saved, wanted), '; ')}. "
        f"{f'The source {source!r}' if saved.plan else 'It'} has {old['kind']} rows of "
        f"{old['length']:,} tokens. Only a source that began as windows(T, shuffle_documents=True) "
        f"can change its length. {way_out}"
    )


def _differences(saved: Run, wanted: Run) -> list[str]:
    """What has changed that must stay the same throughout a run."""
    if (saved.plan is None) != (wanted.plan is None):
        return ["it was of plain rows, not a Mix" if wanted.plan else "it was of a Mix"]
    found = differences_between(
        {"shuffle": saved.shuffle.to_json(), "seed": saved.seed},
        {"shuffle": wanted.shuffle.to_json(), "seed": wanted.seed},
    )
    for name, identity in wanted.identities.items():
        differing = differences_between(saved.identities.get(name, identity), identity)
        found += [f"in {name!r}, {text}" if saved.plan else text for text in differing]
    return found


def _renamed_sources(saved: Run, curriculum: Curriculum) -> list[tuple[str, str]]:
    """The old and the new name of each source whose rows have come back under another name."""
    gone = {name: each for name, each in saved.identities.items() if name not in curriculum.sources}
    names = {_hash_of(identity): name for name, identity in gone.items()}
    # Sampling takes requests, so a new source is compared only with old ones of its size.
    examples = {(each.get("num_tokens"), each.get(PROBES)): each for each in gone.values()}
    found = (
        (names.get(_hash_of(source.identity_like(example))), new)
        for new, source in curriculum.sources.items()
        if new not in saved.identities
        for (tokens, _), example in examples.items()
        if tokens in (None, source.stored_tokens)
    )
    return [(old, new) for old, new in found if old is not None]


def _hash_of(identity: Mapping[str, Any]) -> str:
    """It is the same for the same rows, whichever release saved their identity."""
    return fingerprint.of_json(
        {key: identity[key] for key in identity.keys() - {*LATER_KEYS, HAS_MASKS}}
    )
