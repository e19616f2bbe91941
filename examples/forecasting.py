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

CONTEXT, HORIZON = 96, 16


def waves(generator: np.random.Generator) -> Iterator[np.ndarray]:
    for _ in range(2000):
        steps = np.arange(generator.integers(80, 400))
        yield np.sin(steps / generator.uniform(2, 9, (generator.integers(1, 4), 1)))


def walks(generator: np.random.Generator) -> Iterator[np.ndarray]:
    for _ in range(500):
        yield generator.normal(0, 0.03, generator.integers(80, 400)).cumsum()


def main(folder: Path) -> None:
    sources = {}
    for make in (waves, walks):
        target = folder / make.__name__
        if not target.exists():
            ts.write_series(target, make(np.random.default_rng(0)), compression="lz4")
        sources[make.__name__] = ts.open_series(target).padded(CONTEXT + HORIZON, keep="random")

    model = torch.nn.Linear(CONTEXT, HORIZON)
    optimizer = torch.optim.Adam(model.parameters(), 3e-3)
    with ts.Loader(ts.Mix(sources, weights=[3, 1]), batch_size=64, epochs=None) as loader:
        for batch in islice(loader, 300):
            past, future = batch["values"].nan_to_num().split([CONTEXT, HORIZON], dim=-1)
            loss = (model(past) - future)[batch["observed"][..., CONTEXT:]].square().mean()
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            if loader.step % 100 == 0 or loader.step == 1:
                print(f"step {loader.step}: loss {loss:.4f}")
        print({name: f"{s['epochs']} cycles" for name, s in loader.progress()["sources"].items()})


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(sys.argv[1] if len(sys.argv) > 1 else scratch))
