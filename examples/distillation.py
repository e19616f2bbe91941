"""Caches a teacher's likeliest next tokens once, and trains a smaller student on them.

    python examples/distillation.py [FOLDER]

The text is Python's own documentation of its language. To keep it quick, the teacher is a table of
which byte follows which. Any model that gives logits can take its place.
"""

import sys
import tempfile
from itertools import islice
from pathlib import Path
from pydoc_data.topics import topics

import torch
import torch.nn.functional as F

import torchshards as ts

VOCABULARY, TOP = 257, 16


def counted_teacher(rows: ts.Rows) -> torch.nn.Module:
    counts = torch.full((VOCABULARY, VOCABULARY), 0.01)
    for batch in ts.Loader(rows, 64):
        known = batch["targets"] >= 0
        pairs = batch["input_ids"][known], batch["targets"][known]
        counts.index_put_(pairs, torch.ones(()), accumulate=True)
    return torch.nn.Embedding.from_pretrained(counts.log())


def main(folder: Path) -> None:
    rows = ts.from_texts(list(topics.values()), "bytes").windows(128)
    teacher = counted_teacher(rows)

    def teach(batch: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        logits, ids = teacher(batch["input_ids"]).topk(TOP)
        return {"top_logits": logits.bfloat16(), "top_ids": ids.int()}

    # Run again, or after a crash, it computes only the rows that have no record yet.
    cache = ts.fill_cache(folder / "teacher", rows, teach, batch_size=64)
    print(f"{len(cache):,} records")

    student = torch.nn.Sequential(
        torch.nn.Embedding(VOCABULARY, 24), torch.nn.Linear(24, VOCABULARY)
    )
    optimizer = torch.optim.Adam(student.parameters(), 2e-2)
    with ts.Loader(rows.attach(cache), 16, epochs=None) as loader:
        for batch in islice(loader, 200):
            predicted = (
                student(batch["input_ids"]).log_softmax(-1).gather(-1, batch["top_ids"].long())
            )
            wanted = batch["top_logits"].float().softmax(-1)
            loss = (
                F.kl_div(predicted, wanted, reduction="none").sum(-1)[batch["targets"] >= 0].mean()
            )
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            if loader.step % 100 == 0 or loader.step == 1:
                print(f"step {loader.step}: loss {loss:.4f}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(sys.argv[1] if len(sys.argv) > 1 else scratch))
