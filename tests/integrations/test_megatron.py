"""Megatron trains only on a GPU. Its dataset and its context-parallel slicing are the reference."""

from itertools import islice
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import torchshards as ts
from torchshards.integrations.megatron import TrainLoader, ValidationLoader

from support import plain, torchrun

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]
ALONE, EOD, LENGTH = {"rank": 0, "world_size": 1}, 0, 16


def documents(count=60):
    """Their ids all differ, so that a row is known by any token but the last of a document."""
    ends = np.cumsum(np.random.default_rng(0).integers(1, 25, count))
    return [[*each.tolist(), EOD] for each in np.split(np.arange(1, ends[-1] + 1), ends[:-1])]


def megatrons_samples(folder, **options):
    """Writes the documents with Megatron's writer, and gives its dataset's samples."""
    from megatron.core.datasets.blended_megatron_dataset_builder import (
        BlendedMegatronDatasetBuilder,
    )
    from megatron.core.datasets.gpt_dataset import GPTDataset, GPTDatasetConfig
    from megatron.core.datasets.indexed_dataset import IndexedDatasetBuilder

    writer = IndexedDatasetBuilder(str(folder / "text.bin"), np.uint16)
    for document in documents():
        writer.add_document(torch.tensor(document), [len(document)])
    writer.finalize(str(folder / "text.idx"))
    tokenizer = SimpleNamespace(eod=EOD, vocab_size=60_000, unique_identifiers={})
    config = GPTDatasetConfig(
        1,
        LENGTH,
        blend=([str(folder / "text")], None),
        split="1,0,0",
        tokenizer=tokenizer,
        **options,
    )
    sizes = [None] * 3
    return BlendedMegatronDatasetBuilder(GPTDataset, sizes, lambda: True, config).build()[0]


@pytest.mark.parametrize("masks_loss", [False, True])
@pytest.mark.parametrize("masks_attention", [False, True])
def test_fields_are_those_of_megatrons_dataset(tmp_path, masks_attention, masks_loss):
    resets = dict.fromkeys(["reset_position_ids", "reset_attention_mask"], masks_attention)
    theirs = megatrons_samples(tmp_path, eod_mask_loss=masks_loss, **resets)
    # The same order of documents gives the same windows.
    rows = ts.open(tmp_path / "text").select(np.asarray(theirs.document_index)).windows(LENGTH)
    options = {"document_masks": masks_attention, "mask_boundaries": masks_loss}
    ours = TrainLoader(rows, 2, 4, attention_mask=True, shuffle=False, **options, **ALONE)
    in_order = np.argsort(theirs.shuffle_index)
    assert len(in_order) > 40
    for pair, found in zip(in_order[:40].reshape(-1, 2), ours, strict=False):
        expected = torch.utils.data.default_collate([theirs[number] for number in pair])
        expected["labels"] *= expected["loss_mask"].long()
        torch.testing.assert_close(
            {key: found.pop(key) for key in expected}, expected, rtol=0, atol=0
        )
        assert found.keys() == ({"cu_seqlens", "max_seqlen"} if masks_attention else set())
        for row, tokens in enumerate(expected["tokens"].tolist() if masks_attention else []):
            bounds = [0, *(i + 1 for i, token in enumerate(tokens) if token == EOD)]
            bounds = (bounds + [LENGTH] * LENGTH)[: LENGTH + 1]
            assert found["cu_seqlens"][row].tolist() == bounds
            assert found["max_seqlen"][row] == max(np.diff(bounds))
            assert found["cu_seqlens"].dtype == found["max_seqlen"].dtype == torch.int32


def test_padded_documents_have_real_and_padded_bounds():
    rows = ts.from_tokens([[1, 2, 3], [4, 5, 6, 7, 8]]).packed(16, pad_to_multiple=4)
    batch = plain(next(TrainLoader(rows, 1, 1, document_masks=True, **ALONE)))
    assert batch["tokens"] == [[1, 2, 3, 0, 4, 5, 6, 7, 8, 0, 0, 0, 0, 0, 0, 0]]
    assert batch["loss_mask"] == [[1, 1, 0, 0, 1, 1, 1, 1, 0, 0, 0, 0, 0, 0, 0, 0]]
    assert batch["cu_seqlens_padded"] == [[0, 4, 12, 16]] and batch["max_seqlen"] == [8]
    assert batch["cu_seqlens"] == [[0, 3, 8, 12]]
    options = {"document_masks": True, "pad_to_multiple": 4}
    assert plain(next(ValidationLoader(rows.corpus, 16, 1, 1, **options, **ALONE))) == batch
    batch = plain(next(TrainLoader(rows, 2, 2, document_masks=True, **ALONE)))
    assert batch["cu_seqlens"] == batch["cu_seqlens_padded"] == [[0, 4, 12, *[16] * 14]] * 2


def test_every_validation_scores_every_target_once():
    corpus = ts.from_tokens(documents(9))
    loader = ValidationLoader(corpus, LENGTH, 2, 30, document_masks=True, **ALONE)
    first, second = (list(islice(loader, 15)) for _ in range(2))
    assert list(map(plain, first)) == list(map(plain, second))
    scored = [label for b in first for label in b["labels"][b["loss_mask"] > 0].tolist()]
    assert sorted(scored) == sorted(token for each in documents(9) for token in each[1:])
    with pytest.warns(UserWarning, match="Raise --eval-iters"):
        ValidationLoader(corpus, LENGTH, 2, 4, **ALONE)


def test_a_state_that_would_be_wrong_or_is_missing_is_refused(tmp_path, counting):
    next(loader := TrainLoader(counting(8), 2, 4, **ALONE))
    with pytest.raises(ValueError, match="same global batch size"):
        loader.save_state()
    with pytest.raises(ts.DataError, match="dataloader_save"):
        loader.restore(tmp_path, 5)
    with pytest.raises(ValueError, match="no multiple"):
        TrainLoader(counting(8), 2, 5, **ALONE)


@pytest.mark.torchrun
def test_two_data_ranks_resume_as_two_context_parallel_partners(tmp_path):
    result = torchrun(2, Path(__file__).parent / "jobs/on_megatron.py", tmp_path)
    assert result.returncode == 0, result.stderr
    steps = list(islice(ts.Loader(ts.from_tokens([range(1000)]).windows(8), 12, epochs=None), 12))
    for rank, columns in enumerate([[0, 1, 6, 7], [2, 3, 4, 5]]):
        taken, sliced, scored = torch.load(tmp_path / f"{rank}.pt")
        assert scored == 29
        for key, field in {"tokens": "input_ids", "labels": "targets"}.items():
            whole = torch.stack([step[field] for step in steps]).clamp(min=0)
            before, after = (torch.cat([b[key] for b in each]) for each in (taken, sliced))
            assert torch.equal(before, whole[:10, 6 * rank : 6 * rank + 6].flatten(0, 1))
            assert torch.equal(after, whole[10:, :, columns].flatten(0, 1))
