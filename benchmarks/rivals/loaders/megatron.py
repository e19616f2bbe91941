"""Megatron's GPTDataset in a DataLoader."""

from pathlib import Path
from types import SimpleNamespace

import numpy as np
import torch
from megatron.core.datasets.gpt_dataset import GPTDataset, GPTDatasetConfig
from megatron.core.datasets.indexed_dataset import IndexedDatasetBuilder
from megatron.core.datasets.utils import Split

from ..common import LENGTH, Data, Run, int64_rows_loader, rows_in_order
from harness import EOS_ID, VOCAB_SIZE

SETTINGS = [{"workers": 0}, {"workers": 2}, {"workers": 4}]


def convert(tokens: Path, folder: Path) -> None:
    """One document, so that no row has to be joined from pieces."""
    builder = IndexedDatasetBuilder(str(folder / "tokens.bin"), np.uint16)
    builder.add_item(torch.from_numpy(np.fromfile(tokens, np.uint16)))
    builder.end_document()
    builder.finalize(str(folder / "tokens.idx"))


def start(data: Data, state: int | None, workers: int) -> Run:
    prefix = str(data.folder / "tokens")
    config = GPTDatasetConfig(
        random_seed=0,
        sequence_length=LENGTH,
        blend=([prefix], None),
        split="1,0,0",
        path_to_cache=str(data.scratch),
        tokenizer=SimpleNamespace(vocab_size=VOCAB_SIZE, eod=EOS_ID, unique_identifiers={}),
        # All of the optional work is off.
        create_attention_mask=False,
        reset_attention_mask=False,
        reset_position_ids=False,
        eod_mask_loss=False,
    )
    stored = GPTDataset.build_low_level_dataset(prefix, config)
    documents = np.arange(len(stored), dtype=np.int32)
    dataset = GPTDataset(stored, prefix, documents, None, Split.train, config)
    # Megatron's trainer also counts up from the rows consumed.
    order = rows_in_order(state, len(dataset))
    return Run(
        int64_rows_loader(dataset, "tokens", order, workers),
        note="a true shuffle; always makes labels and a loss mask for each row, dropped here",
        index="three index files",
        resume="from the count of rows consumed, with its index files kept",
    )
