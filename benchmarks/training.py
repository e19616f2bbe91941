"""Trains a small model for several epochs on fixed windows and on shuffled documents.

    python benchmarks/training.py text.jsonl

benchmarks/real_text.py writes such text, sorted by kind. Runs with the same seed start from the
same weights, and all are scored on the same held-out documents. It uses one core.
"""

import argparse
import json
import statistics
import tempfile
from itertools import islice
from pathlib import Path
from unittest.mock import patch

import torch
from tokenizers import ByteLevelBPETokenizer
from torch import nn

import torchshards as ts
from torchshards.tokens.row_kinds import ShuffledWindows

VOCAB_SIZE, WIDTH, LAYERS, LENGTH, BATCH = 1024, 64, 2, 128, 32
# A corpus that one core can train on is a single lane. With short strips it has over a hundred.
SHORT_STRIP_TOKENS = 2**12


class Model(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.tokens = nn.Parameter(0.02 * torch.randn(VOCAB_SIZE, WIDTH))
        self.positions = nn.Parameter(0.02 * torch.randn(LENGTH, WIDTH))
        self.layers = nn.ModuleList(
            nn.TransformerEncoderLayer(WIDTH, 2, 4 * WIDTH, 0, batch_first=True, norm_first=True)
            for _ in range(LAYERS)
        )
        self.norm = nn.LayerNorm(WIDTH)
        self.mask = nn.Transformer.generate_square_subsequent_mask(LENGTH)

    def forward(self, batch: dict[str, torch.Tensor]) -> torch.Tensor:
        hidden = nn.functional.embedding(batch["input_ids"], self.tokens) + self.positions
        for layer in self.layers:
            hidden = layer(hidden, self.mask, is_causal=True)
        logits = self.norm(hidden) @ self.tokens.T
        return nn.functional.cross_entropy(logits.flatten(0, 1), batch["targets"].flatten())


def corpora(path: Path, every: int, folder: Path) -> tuple[ts.Corpus, ts.Corpus]:
    """Training and validation documents, both in the order of the file."""
    with path.open() as lines:
        texts = [json.loads(line)["text"] for line in islice(lines, 0, None, every)]
    tokenizer = ByteLevelBPETokenizer()
    tokenizer.train_from_iterator(texts, VOCAB_SIZE, 2, False, ["<|endoftext|>"])
    tokenizer.save(str(folder / "tokenizer.json"))
    corpus = ts.prepare(iter(texts), folder / "corpus", folder / "tokenizer.json", workers=1)
    return corpus.split(0.15)


def validation_loss(rows: ts.Rows, validation: ts.Rows, epochs: int, seed: int) -> float:
    torch.manual_seed(seed)
    model, loader = Model(), ts.Loader(rows, BATCH, seed=seed, epochs=epochs, threads=0)
    optimizer = torch.optim.AdamW(model.parameters(), betas=(0.9, 0.95), weight_decay=0.1)
    schedule = torch.optim.lr_scheduler.OneCycleLR(
        optimizer, 6e-3, len(loader), pct_start=0.05, cycle_momentum=False
    )
    for batch in loader:
        optimizer.zero_grad()
        model(batch).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1)
        optimizer.step()
        schedule.step()
    with torch.no_grad():
        batches = ts.Loader(validation, BATCH, shuffle=False, threads=0)
        return statistics.mean(model(batch).item() for batch in batches)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("text", type=Path)
    parser.add_argument("--every", type=int, default=40, help="take every n-th document")
    parser.add_argument("--epochs", type=int, default=6)
    parser.add_argument("--seeds", type=int, default=5)
    options = parser.parse_args()
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as folder:
        train, validation = corpora(options.text, options.every, Path(folder))
        print(f"{train.num_tokens:,} tokens to train on, {validation.num_tokens:,} held out")
        orders = {
            "fixed windows": train.windows(LENGTH),
            "shuffled documents": train.windows(LENGTH, shuffle_documents=True),
        }
        with patch.object(ShuffledWindows, "strip_tokens", SHORT_STRIP_TOKENS):
            orders["the same, in short strips"] = train.windows(LENGTH, shuffle_documents=True)
        losses: dict[str, list[float]] = {name: [] for name in orders}
        for seed in range(options.seeds):
            for name, rows in orders.items():
                loss = validation_loss(rows, validation.windows(LENGTH), options.epochs, seed)
                losses[name].append(loss)
                print(f"seed {seed}, {name}: {loss:.4f}", flush=True)
    for name, values in losses.items():
        gaps = [a - b for a, b in zip(values, losses["fixed windows"], strict=True)]
        error = statistics.stdev(gaps) / len(gaps) ** 0.5
        print(
            f"{name}: {statistics.mean(values):.4f} nats a token, which is "
            f"{statistics.mean(gaps):+.4f} over fixed windows (standard error {error:.4f})"
        )


if __name__ == "__main__":
    main()
