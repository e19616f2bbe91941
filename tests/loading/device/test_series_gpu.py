"""Apart from the other tests of series, which need pyarrow."""

import pytest
import torch

import torchshards as ts

from support import DATA


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_series_on_a_gpu_are_those_on_the_cpu(dtype):
    rows = ts.open_series(DATA / "arrow_series/multivariate_ragged").padded(9, dtype=dtype)
    fields = ["values", "observed", "lengths", "start"]
    on_gpu, on_cpu = (
        ts.Loader(rows, 3, epochs=9, fields=fields, device=d) for d in ("cuda", "cpu")
    )
    for found, expected in zip(list(on_gpu), on_cpu, strict=True):
        assert found["values"].is_cuda
        found = {name: tensor.cpu() for name, tensor in found.items()}
        torch.testing.assert_close(found, expected, rtol=0, atol=0, equal_nan=True)
