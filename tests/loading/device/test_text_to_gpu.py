"""Real text, from `prepare` to the device. It is a file of its own because it needs orjson."""

import json
from pydoc_data.topics import topics

import pytest
import torch

import torchshards as ts

from support.devices import ON_THE_KERNEL

pytestmark = ON_THE_KERNEL


@pytest.mark.parametrize("resident", [False, True])
def test_every_paragraph_of_pythons_manual_arrives_once_across_a_resume(tmp_path, resident):
    paragraphs = [part for text in topics.values() for part in text.split("\n\n") if part.strip()]
    source = tmp_path / "manual.jsonl"
    source.write_text("".join(json.dumps({"text": text}) + "\n" for text in paragraphs))
    rows = ts.prepare(source, tmp_path / "corpus", "bytes", workers=1).packed(8192)

    def make_loader():
        fields = ["input_ids", "attention_mask", "cu_seqlens"]
        return ts.Loader(rows, 4, device="cuda", fields=fields, drop_last=False, resident=resident)

    first, second = make_loader(), make_loader()
    batches = [batch for _, batch in zip(range(3), first, strict=False)]
    second.load_state_dict(first.state_dict())
    found = []
    for batch in [*batches, *second]:
        assert all(tensor.is_cuda for tensor in batch.values())
        ids, is_real, bounds = (tensor.cpu().flatten() for tensor in batch.values())
        for segment, real in zip(
            torch.tensor_split(ids, bounds[1:-1].long()), is_real[bounds[:-1]], strict=True
        ):
            if real:
                assert segment[-1] == 256
                found.append(bytes(segment[:-1].tolist()).decode())
    assert len(found) > 1000 and sorted(found) == sorted(paragraphs)
