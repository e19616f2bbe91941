"""info, verify and show, for time series."""

from __future__ import annotations

import argparse
import math
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from torchshards.cli.output import in_words, print_step, printable, report
from torchshards.common.errors import DataError

if TYPE_CHECKING:
    from torchshards.order.run import Run
    from torchshards.series.dataset import Series

_STEPS_AT_EACH_END, _MOST_CHANNELS_SHOWN = 4, 8


def open_paths(options: argparse.Namespace, path: str | None = None) -> Series:
    from torchshards.series.dataset import open_series

    return open_series(path or options.paths, column=options.column or "values")


def describe(series: Series) -> dict[str, Any]:
    from torchshards.series.columns import UNITS, VALUE_TYPES
    from torchshards.series.reader import reader_of

    files, lengths = reader_of(series).files, series.lengths()
    frequencies = sorted(
        "each row's own" if f is None else f or "unknown" for f in files.frequencies
    )
    return {
        "path": reader_of(series).name,
        "format": "series",
        "num_files": len(files.opened),
        "num_series": len(series),
        "num_steps": int(lengths.sum()),
        "shortest": int(lengths.min()),
        "longest": int(lengths.max()),
        "column": files.column,
        "dtype": ", ".join(sorted({VALUE_TYPES[b.values.value_type] for b in files.batches})),
        "compression": ", ".join(sorted({batch.codec or "none" for batch in files.batches})),
        **({"decoded_bytes": files.decoded_bytes} if files.decoded_bytes else {}),
        "frequency": ", ".join(frequencies) if files.has_starts else None,
        "time_unit": UNITS[files.step_tick] if files.has_starts else None,
        "columns_in_batches": ", ".join(column.name for column in files.columns) or "none",
        "other_columns": ", ".join(files.left_out) or "none",
        "fingerprint": series.fingerprint,
    }


def find_faults(series: Series) -> tuple[dict[str, int], list[str]]:
    """Reads every series. Gives counts of values, and the first fault of each record batch."""
    from torchshards.series.reader import reader_of

    files, faults = reader_of(series).files, []
    counts = {"missing_values": 0, "infinite_values": 0, "series_with_no_value": 0}
    for batch, first in zip(files.batches, files.first_rows, strict=False):
        try:
            for number in range(first, first + batch.rows):
                values = series[number]["values"].numpy()
                missing = int((values != values).sum())
                counts["missing_values"] += missing
                counts["infinite_values"] += int((abs(values) == float("inf")).sum())
                counts["series_with_no_value"] += missing == values.size
                if files.has_step_times and values.size:
                    files.native.time_of_step(number, values.shape[-1] - 1, files.step_tick)
        except DataError as error:
            faults.append(str(error))
    return counts, faults


def show(series: Series, options: argparse.Namespace) -> None:
    if not 0 <= options.document < len(series):
        raise ValueError(f"there is no series {options.document:,} of {len(series):,}")
    numbers = range(options.document, min(options.document + options.count, len(series)))
    _print({"series": [_describe_row(series, number) for number in numbers]}, options)


def show_step(run: Run, step: int, options: argparse.Namespace) -> None:
    """The series that a saved run draws on at a step, on all ranks together."""
    from torchshards.loading.host_feed import HostFeed
    from torchshards.order.growth import Growth, extent_of
    from torchshards.order.timeline import NEVER
    from torchshards.order.tracing import schedule_of_step
    from torchshards.source import ORIGIN_FIELDS, BatchOptions

    found = {
        name: pair
        for path in options.paths
        for name, pair in _saved_sources(run, open_paths(options, path))
    }
    sources = {name: source for name, (_, source) in found.items()}
    # The files may have grown since, or be open with other memory. The run never gets that far.
    never = [Growth(NEVER, name, 0, 0, 0, extent_of(run.identities[name])) for name in sources]
    schedule = schedule_of_step(replace(run, growths=(*run.growths, *never)), sources, step)
    names, listed = list(sources), list(sources.values())
    collation = listed[0].collation(listed, BatchOptions(ORIGIN_FIELDS))
    request = collation.request(run.timeline.phase_of(step).batching.step_rows)
    drawn, rows = HostFeed(request, threads=0, out={}).start(schedule)(), []
    for source, row in zip(drawn["source_ids"].tolist(), drawn["row_ids"].tolist(), strict=True):
        if row >= 0:
            series, its_rows = found[names[source]]
            number = windows.series_of(row) if (windows := its_rows.native_windows) else row
            described = {"source": names[source], "row": row} | _describe_row(series, number)
            if windows:  # A state does not say whether windows were shifted.
                described["unshifted_split"] = windows.split(row, number, described["shape"][1])
            rows.append(described)
    _print({"step": step, "skipped": step in run.skips, "rows": rows}, options)


def _saved_sources(run: Run, series: Series) -> list[tuple[str, tuple[Series, Any]]]:
    """The run's sources that are of these files, made again from their identities."""
    from torchshards.dataset import source_of
    from torchshards.series.reader import reader_of
    from torchshards.series.windows import STORED_OPTIONS

    length, found = run.lengths.periods[-1].length, []
    for name, identity in run.identities.items():
        if identity["fingerprint"] not in reader_of(series).files.beginnings:
            continue
        if options := {key: identity[key] for key in STORED_OPTIONS if key in identity}:
            rows = series.windows(max(1, length - options["future"]), **options)
        else:
            rows = series.padded(length)
        found.append((name, (series, source_of(rows))))
    if not found:
        raise DataError(f"{reader_of(series).name}: is none of the saved run's data.")
    return found


def _describe_row(series: Series, number: int) -> dict[str, Any]:
    from torchshards.series.reader import reader_of

    columns = series[number]
    values = columns.pop("values")
    return {
        "series": number,
        "file": str(reader_of(series).files.place_of(number)[0].path),
        "shape": list(values.shape),
        "columns": _as_json(columns),
        "values": _as_json(values.tolist()),
    }


def _as_json(value: Any) -> Any:
    """JSON has no NaN, infinity or times."""
    if isinstance(value, dict):
        return {name: _as_json(each) for name, each in value.items()}
    if isinstance(value, list):
        return list(map(_as_json, value))
    if isinstance(value, float) and not math.isfinite(value):
        return None if math.isnan(value) else str(value)
    return value if isinstance(value, int | float | str | None) else str(value)


def _print(facts: dict[str, Any], options: argparse.Namespace) -> None:
    if options.json:
        report(facts, as_json=True)
        return
    if "step" in facts:
        print_step(facts)
    for place, item in enumerate(facts.get("rows") or facts.get("series") or []):
        drawn = f"[{place}] {item['source']}, row {item['row']:,}. " if "row" in item else ""
        channels, steps = item["shape"]
        lines = [
            f"{drawn}Series {item['series']:,}: {channels:,} x {steps:,} steps",
            f"  {item['file']}",
        ]
        if (split := item.get("unshifted_split")) is not None:
            lines[0] += f", with the future from step {split:,}, before any random shift"
        lines += [f"    {in_words(item['columns'])}"] if item["columns"] else []
        for channel in item["values"][: None if options.full else _MOST_CHANNELS_SHOWN]:
            texts = ["nan" if value is None else f"{float(value):.6g}" for value in channel]
            if not options.full and len(texts) > 3 * _STEPS_AT_EACH_END:
                texts[_STEPS_AT_EACH_END:-_STEPS_AT_EACH_END] = ["[...]"]
            lines.append(f"  | {' '.join(texts)}")
        print(*map(printable, [*lines, ""]), sep="\n")
