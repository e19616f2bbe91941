"""Shuffled batches of forecasting windows, against GluonTS's own splitter and batching.

    python benchmarks/forecasting.py

Both give 256 windows of 512 and 64 steps, with masks and forecast starts, from 4,096 series of
1,000 to 5,000 float32 steps that GluonTS wrote. GluonTS holds them in memory, with their masks
already made, which is its fastest set-up. It is run with one window from each visit to a series, as
its estimators do, and with sixteen, which is quicker but leaves batches less varied.
"""

from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import torch
from gluonts.dataset.arrow import ArrowWriter
from gluonts.dataset.loader import as_stacked_batches
from gluonts.itertools import Cyclic
from gluonts.transform import (
    AddObservedValuesIndicator,
    ExpectedNumInstanceSampler,
    InstanceSplitter,
)

import torchshards as ts

import harness

BATCH, HISTORY, FUTURE, SERIES = 256, 512, 64, 4096
OURS = ["history", "history_observed", "future", "future_observed", "forecast_start"]
THEIRS = ["past_target", "past_observed", "future_target", "future_observed", "forecast_start"]


def as_tensor(array: np.ndarray) -> Any:
    """Forecast starts are pandas Periods, which stay as they are."""
    return array if array.dtype == object else torch.from_numpy(array)


def gluonts_batches(entries: list[dict[str, Any]], windows_a_visit: int) -> Iterator[Any]:
    masked = list(AddObservedValuesIndicator("target", "observed")(entries, is_train=True))
    sampler = ExpectedNumInstanceSampler(
        num_instances=windows_a_visit, min_past=1, min_future=FUTURE
    )
    names = "target", "is_pad", "start", "forecast_start"
    splitter = InstanceSplitter(*names, sampler, HISTORY, FUTURE, time_series_fields=["observed"])
    windows = splitter.apply(Cyclic(masked).stream(), is_train=True)
    return iter(
        as_stacked_batches(windows, batch_size=BATCH, output_type=as_tensor, field_names=THEIRS)
    )


def main() -> None:
    generator, start = np.random.default_rng(0), pd.Period("2020-01-01 00:00", "h")
    entries = [
        {"start": start, "target": generator.normal(size=length).cumsum().astype(np.float32)}
        for length in generator.integers(1000, 5001, SERIES)
    ]
    (folder := harness.DATA / "forecasting").mkdir(parents=True, exist_ok=True)
    ArrowWriter(metadata={"freq": "h"}).write_to_folder(entries, folder)
    harness.settle(folder)
    rows = ts.open_series(folder).windows(HISTORY, FUTURE, random_shift=True, missing=0)
    sources = {f"GluonTS, {n} a visit": gluonts_batches(entries, n) for n in (1, 16)}
    sources["torchshards"] = iter(ts.Loader(rows, BATCH, epochs=None, fields=OURS))
    for name, batches in sources.items():
        history = next(batches)[OURS[0] if name == "torchshards" else THEIRS[0]]
        assert history.numel() == BATCH * HISTORY and history.dtype == torch.float32

    def speed(batches: Iterator[Any]) -> float:
        return BATCH * harness.steps_per_second(batches.__next__, 0.5)

    samples = harness.interleave({name: partial(speed, each) for name, each in sources.items()}, 9)
    harness.show("Windows a second", samples)
    for name in list(samples)[:-1]:
        harness.compare(f"times {name}", samples["torchshards"], samples[name], "20")


if __name__ == "__main__":
    print(harness.describe_machine())
    main()
