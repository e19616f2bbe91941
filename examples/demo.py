"""Text in, shuffled resumable batches out: prepare, train, stop, resume.

The text is the Python standard library's own source.
"""

import argparse
import sysconfig
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import torch
from torch import nn

import torchshards as ts

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def make_model(vocab_size: int) -> tuple[nn.Module, torch.optim.Optimizer]:
    model = nn.Sequential(nn.Embedding(vocab_size, 32), nn.Linear(32, vocab_size)).to(DEVICE)
    return model, torch.optim.Adam(model.parameters(), lr=0.02)


def train(
    model: nn.Module,
    optimizer: torch.optim.Optimizer,
    batches: Iterator[dict[str, torch.Tensor]],
    seconds: float,
) -> None:
    losses: list[float] = []
    start = time.monotonic()
    while len(losses) < 20 or time.monotonic() - start < seconds:
        batch = next(batches)
        logits = model(batch["input_ids"])
        loss = nn.functional.cross_entropy(logits.flatten(0, 1), batch["targets"].flatten())
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    print(f"   {len(losses)} steps: loss {sum(losses[:5]) / 5:.2f} -> {sum(losses[-5:]) / 5:.2f}")


def main(folder: Path, seconds: float) -> None:
    try:
        tokenizer = ts.load_tokenizer("gpt2")
    except ts.DataError:
        print("GPT-2's tokenizer could not be downloaded, so this demo uses bytes.")
        tokenizer = ts.load_tokenizer("bytes")

    print("1. Prepare the standard library's sources")
    sources = f"{sysconfig.get_path('stdlib')}/*.py"
    corpus = ts.prepare(sources, folder / "corpus", tokenizer, format="text", progress=True)
    print(f"   {corpus.num_documents:,} documents, {corpus.num_tokens:,} tokens")

    print(f"2. Train a tiny model on the {DEVICE.upper()}")
    torch.manual_seed(0)
    model, optimizer = make_model(tokenizer.vocab_size)
    with ts.Loader(corpus.windows(64), batch_size=4, epochs=None, device=DEVICE) as loader:
        batches = iter(loader)
        train(model, optimizer, batches, seconds)
        parts = {"model": model, "optimizer": optimizer, "loader": loader}
        torch.save({name: part.state_dict() for name, part in parts.items()}, folder / "saved.pt")
        would_be_next = next(batches)

    print("3. Stop, and resume from the checkpoint")
    saved = torch.load(folder / "saved.pt", weights_only=True)
    corpus = ts.open(folder / "corpus")
    model, optimizer = make_model(tokenizer.vocab_size)
    with ts.Loader(corpus.windows(64), batch_size=4, epochs=None, device=DEVICE) as loader:
        for name, part in {"model": model, "optimizer": optimizer, "loader": loader}.items():
            part.load_state_dict(saved[name])
        step, batches = loader.step, iter(loader)
        assert torch.equal(next(batches)["input_ids"], would_be_next["input_ids"])
        print(f"   step {step} is exactly the batch that the stopped run would have had")
        loader.seek(step)
        train(model, optimizer, batches, seconds / 2)

    print("4. The loader alone, at [32, 2048] with input_ids and targets")
    with ts.Loader(corpus.windows(2048), batch_size=32, epochs=None, device=DEVICE) as loader:
        start = time.perf_counter()
        for _ in loader:
            if (elapsed := time.perf_counter() - start) > 1:
                break
        print(f"   {loader.step * 32 * 2048 / elapsed / 1e6:,.0f} M tokens/s")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=6, help="how long to train at first")
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch), parser.parse_args().seconds)
