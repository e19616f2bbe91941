"""Writes two kinds of synthetic series, mixes them, and trains a linear forecaster.

python examples/forecasting.py [FOLDER]
"""

import sys
import tempfile
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

import numpy as np
import torch

import torchshards as ts

HISTORY, FUTURE = 96, 16


def waves(generator: np.random.Generator) -> Iterator[np.ndarray]:
    for _ in range(2000):
        steps = np.arange(generator.integers(80, 400))
        yield np.sin(steps / generator.uniform(2, 9, (generator.integers(1, 4), 1)))


def walks(generator: np.random.Generator) -> Iterator[np.ndarray]:
    for _ in range(500):
        yield generator.normal(0, 0.03, generator.integers(80, 400)).cumsum()


def errors(model: torch.nn.Module, batch: dict[str, torch.Tensor]) -> torch.Tensor:
    return (model(batch["history"]) - batch["future"])[batch["future_observed"]].square()


def main(folder: Path) -> None:
    series = {}
    for make in (waves, walks):
        target = folder / make.__name__
        if not target.exists():
            ts.write_series(target, make(np.random.default_rng(0)), compression="lz4")
        series[make.__name__] = ts.open_series(target)

    # The last 16 steps of each series are held out. Padding and missing values are 0.
    options = {"min_history": 32, "holdout": FUTURE, "missing": 0}
    training = {
        name: each.windows(HISTORY, FUTURE, random_shift=True, **options)
        for name, each in series.items()
    }
    model = torch.nn.Linear(HISTORY, FUTURE)
    optimizer = torch.optim.Adam(model.parameters(), 3e-3)
    with ts.Loader(ts.Mix(training, weights=[3, 1]), batch_size=64, epochs=None) as loader:
        for batch in islice(loader, 300):
            loss = errors(model, batch).mean()
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            if loader.step % 100 == 0 or loader.step == 1:
                print(f"step {loader.step}: loss {loss:.4f}")

    for name, each in series.items():
        held_out = each.windows(HISTORY, FUTURE, split="validation", **options)
        batches = ts.Loader(held_out, 256, shuffle=False, drop_last=False)
        print(f"{name}: held-out error {torch.cat([errors(model, b) for b in batches]).mean():.4f}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(sys.argv[1] if len(sys.argv) > 1 else scratch))
