"""ts.block_mask against FlexAttention's own create_block_mask."""

import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st
from torch.nn.attention.flex_attention import create_block_mask, flex_attention
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import torchshards as ts

from support.devices import no_host_sync, random_corpus

FIELDS = ["position_ids", "document_ids"]
TABLES = [
    f"{kind}{axis}_{table}"
    for kind in ("", "full_")
    for axis in ("kv", "q")
    for table in ("num_blocks", "indices")
]


def torchs_mask(batch, causal=True, block_size=128):
    documents = batch["document_ids"]
    rows, length = documents.shape

    def mask_mod(row, head, query, key):
        return (documents[row, query] == documents[row, key]) & ((query >= key) | (not causal))

    return create_block_mask(mask_mod, rows, None, length, length, "cpu", block_size)


def assert_same_tables(found, expected):
    assert (found.shape, found.BLOCK_SIZE) == (expected.shape, expected.BLOCK_SIZE)
    for name in TABLES:
        assert getattr(found, name).is_contiguous()
        torch.testing.assert_close(getattr(found, name).cpu(), getattr(expected, name), msg=name)


@settings(max_examples=80)
@given(
    lengths=st.lists(st.integers(1, 9) | st.sampled_from([8, 16, 24, 70, 400]), min_size=1),
    length=st.integers(1, 100),
    block_size=st.sampled_from([1, 4, 8, 128]),
    causal=st.booleans(),
)
@example(lengths=[128, 384, 1, 511, 700, 300], length=1024, block_size=128, causal=True)
@example(lengths=[128, 384, 1, 511, 700, 300], length=1000, block_size=128, causal=False)
def test_the_tables_equal_those_of_create_block_mask(lengths, length, block_size, causal):
    rows = ts.from_tokens(range(n) for n in lengths).packed(length)
    batch = next(iter(ts.Loader(rows, 3, fields=FIELDS, drop_last=False)))
    found = ts.block_mask(batch, causal=causal, block_size=block_size)
    assert_same_tables(found, torchs_mask(batch, causal, block_size))


@pytest.mark.filterwarnings("ignore:flex_attention called without")
@pytest.mark.parametrize(
    ("causal", "compiled"),
    [(True, False), (False, False), pytest.param(True, True, marks=pytest.mark.slow)],
)
def test_attention_equals_that_under_a_dense_mask(causal, compiled):
    """Only the compiled kernel reads the tables."""
    batch = next(iter(ts.Loader(random_corpus(20, 500).packed(700), 2, fields=FIELDS)))
    q, k, v = torch.randn(3, 2, 2, 700, 16, generator=torch.Generator().manual_seed(0))
    dense = batch["document_ids"][:, None, :, None] == batch["document_ids"][:, None, None, :]
    expected = torch.nn.functional.scaled_dot_product_attention(
        q, k, v, dense.tril() if causal else dense
    )

    def step(q, k, v, batch):
        return flex_attention(q, k, v, block_mask=ts.block_mask(batch, causal=causal))

    found = (torch.compile(step, fullgraph=True) if compiled else step)(q, k, v, batch)
    torch.testing.assert_close(found, expected)


def test_no_tensor_reaches_16_mib_at_131072_tokens():
    sizes = []

    class RecordSizes(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            result = operator(*args, **kwargs or {})
            sizes.extend(tensor.untyped_storage().nbytes() for tensor in tree_leaves(result))
            return result

    batch = next(iter(ts.Loader(random_corpus(60, 9000).packed(131072), 1, fields=FIELDS)))
    with RecordSizes():
        mask = ts.block_mask(batch)
    assert mask.shape == (1, 1, 131072, 131072) and mask.kv_indices.nbytes <= max(sizes) < 16 << 20


@pytest.mark.gpu
def test_on_a_device_it_does_not_wait():
    rows = random_corpus(20).packed(700)
    batch = next(iter(ts.Loader(rows, 2, fields=FIELDS, device="cuda")))
    with no_host_sync():
        found = ts.block_mask(batch)
    assert found.kv_indices.is_cuda
    assert_same_tables(found, torchs_mask(next(iter(ts.Loader(rows, 2, fields=FIELDS)))))


def test_a_batch_without_usable_positions_is_refused():
    with pytest.raises(ValueError, match="no position_ids"):
        ts.block_mask({"document_ids": torch.zeros(1, 4)})
    with pytest.raises(ValueError, match=r"must be \[B, T\], not \[4\]"):
        ts.block_mask({"position_ids": torch.arange(4)})
