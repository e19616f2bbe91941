"""Real consumers of the document fields."""

import inspect
from itertools import pairwise

import numpy as np
import pytest
import torch
from torch.nn.attention.flex_attention import create_block_mask, flex_attention
from torch.nn.functional import conv1d, cross_entropy, pad, scaled_dot_product_attention

import torchshards as ts

from support import reference

LENGTHS = [2, 31, 7, 1, 18, 25, 12, 40, 9]
DOCUMENTS = [np.random.default_rng(n).integers(1, 100, n).tolist() for n in LENGTHS]


def whole_batch(rows, mask_boundaries=True):
    (batch,) = ts.Loader(rows, len(rows), fields=reference.FIELDS, mask_boundaries=mask_boundaries)
    return batch


@pytest.fixture(scope="module", params=["eager", "sdpa"])
def model(request):
    import transformers

    torch.manual_seed(0)
    sizes = {
        "hidden_size": 32,
        "intermediate_size": 64,
        "num_attention_heads": 2,
        "num_hidden_layers": 2,
    }
    config = transformers.LlamaConfig(vocab_size=100, initializer_range=0.3, **sizes)
    made = transformers.AutoModelForCausalLM.from_config(config, attn_implementation=request.param)
    return made.eval().requires_grad_(False)


@pytest.fixture
def separate_loss(model):
    """The token-weighted loss of the documents, run one by one."""
    runs = [torch.tensor([document]) for document in DOCUMENTS if len(document) > 1]
    total = sum(model(ids, labels=ids).loss * (ids.numel() - 1) for ids in runs)
    return pytest.approx(float(total) / sum(ids.numel() - 1 for ids in runs), rel=1e-5)


@pytest.mark.parametrize("mask_boundaries", [True, False])
def test_padding_free_loss_equals_that_of_separate_documents(model, separate_loss, mask_boundaries):
    batch = whole_batch(ts.from_tokens(DOCUMENTS).packed(40), mask_boundaries)
    assert not batch["attention_mask"].all()
    assert float(model(**ts.padding_free_kwargs(batch)).loss) == separate_loss


def convolve_documents_apart(states, weight, bias=None, activation=None, seq_idx=None, **unused):
    """What the causal_conv1d package does, which runs only on a GPU."""
    assert activation is None
    counts = [states.shape[-1]] if seq_idx is None else seq_idx[0].bincount().tolist()
    parts = [pad(part, (weight.shape[-1] - 1, 0)) for part in states.split(counts, -1)]
    return torch.cat([conv1d(p, weight[:, None], bias, groups=len(weight)) for p in parts], -1)


def test_padding_free_documents_do_not_leak_through_convolutions(monkeypatch):
    from transformers.models.lfm2 import Lfm2Config, Lfm2ForCausalLM, modeling_lfm2

    monkeypatch.setattr(modeling_lfm2, "causal_conv1d_fn", convolve_documents_apart)
    torch.manual_seed(0)
    sizes = {"vocab_size": 100, "hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2}
    sizes |= {"num_attention_heads": 2, "num_key_value_heads": 2, "initializer_range": 0.3}
    config = Lfm2Config(**sizes, layer_types=["conv", "full_attention"], use_cache=False)
    model = Lfm2ForCausalLM(config).eval().requires_grad_(False)
    inputs = ts.padding_free_kwargs(whole_batch(ts.from_tokens(DOCUMENTS).windows(sum(LENGTHS))))
    apart = torch.cat([model(torch.tensor([document])).logits for document in DOCUMENTS], 1)
    torch.testing.assert_close(model(**inputs).logits, apart, atol=1e-4, rtol=1e-4)
    del inputs["seq_idx"]
    assert not torch.allclose(model(**inputs).logits, apart, atol=1e-2)


def test_packed_rows_give_that_loss_through_labels_and_through_targets(model, separate_loss):
    batch = whole_batch(ts.from_tokens(DOCUMENTS).packed(40))
    ids, labels = batch["input_ids"], batch["labels"]
    output = model(ids, position_ids=batch["position_ids"], labels=labels, use_cache=False)
    assert float(output.loss) == separate_loss
    assert (
        float(cross_entropy(output.logits.flatten(0, 1), batch["targets"].flatten()))
        == separate_loss
    )
    assert float(model(ids, labels=labels).loss) != separate_loss  # attention leaks without them


def test_padded_rows_give_that_loss(model, separate_loss):
    batch = whole_batch(ts.from_tokens(DOCUMENTS).padded(64, trim_to_multiple=8))
    inputs = {name: batch[name] for name in ("input_ids", "attention_mask", "labels")}
    assert float(model(**inputs).loss) == separate_loss


def test_padding_free_kwargs_equal_hugging_faces_own_collator():
    from transformers import DataCollatorWithFlattening

    collator = DataCollatorWithFlattening(return_flash_attn_kwargs=True, return_seq_idx=True)
    expected = collator([{"input_ids": document} for document in DOCUMENTS])
    found = ts.padding_free_kwargs(whole_batch(ts.from_tokens(DOCUMENTS).windows(sum(LENGTHS))))
    assert found.keys() - expected.keys() == {"use_cache"}
    for name, value in expected.items():
        torch.testing.assert_close(found[name], value)


def attend_separately(q, k, v, cu_seqlens, causal):
    parts = [[x[:, a:b] for x in (q, k, v)] for a, b in pairwise(cu_seqlens.tolist())]
    return torch.cat([scaled_dot_product_attention(*part, is_causal=causal) for part in parts], 1)


@pytest.mark.filterwarnings("ignore:flex_attention called without")
@pytest.mark.parametrize("causal", [True, False])
def test_flex_attention_equals_attention_within_each_cu_seqlens_segment(causal):
    batch = whole_batch(ts.from_tokens(DOCUMENTS).packed(40))
    count = len(batch["lengths"])
    q, k, v = torch.randn(3, count, 2, 40, 16, generator=torch.Generator().manual_seed(0))
    mask = create_block_mask(ts.document_mask_mod(batch, causal=causal), count, None, 40, 40, "cpu")
    flat = [
        x.transpose(0, 1).flatten(1, 2) for x in (q, k, v, flex_attention(q, k, v, block_mask=mask))
    ]
    torch.testing.assert_close(flat[3], attend_separately(*flat[:3], batch["cu_seqlens"], causal))


def test_a_step_with_max_segments_compiles_once():
    def count_graphs(**options):
        graphs = []

        @torch.compile(backend=lambda graph, inputs: graphs.append(graph) or graph, dynamic=False)
        def step(cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k):
            return cu_seqlens_q.diff() / max_seqlen_q

        rows = ts.from_tokens(DOCUMENTS).windows(29)
        for batch in ts.Loader(rows, 1, fields=["cu_seqlens", "max_seqlen"], **options):
            step(**ts.varlen_kwargs(batch))
        torch.compiler.reset()
        return len(graphs)

    assert count_graphs(max_segments=7) == 1 < count_graphs()


def test_varlen_kwargs_are_what_transformers_hands_to_flash_attn():
    from transformers import modeling_flash_attention_utils as flash

    batch = whole_batch(ts.from_tokens(DOCUMENTS).packed(40))
    found = ts.varlen_kwargs(batch)
    (cu_q, cu_k), (max_q, max_k) = flash.prepare_fa_kwargs_from_position_ids(batch["position_ids"])
    expected = {
        "cu_seqlens_q": cu_q,
        "cu_seqlens_k": cu_k,
        "max_seqlen_q": int(max_q),
        "max_seqlen_k": int(max_k),
    }
    torch.testing.assert_close(found, expected)
    assert all(name in inspect.getsource(flash) for name in found)


def test_a_missing_field_is_named():
    with pytest.raises(ValueError, match="no max_seqlen"):
        ts.varlen_kwargs({"cu_seqlens": None})
