import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils import cpp_extension

import torchshards as ts

from support.devices import ON_THE_KERNEL
from support.doubles import host_kernels

gather = ts.gather  # importing it registers the operators
on_devices = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=ON_THE_KERNEL)])


def example(device):
    tokens = torch.from_numpy(np.arange(65000, 65536, dtype=np.uint16)).to(device)
    return tokens, torch.tensor([0, 531, 7], device=device)


@on_devices
@pytest.mark.parametrize("dtype", ["uint16", "int16", "uint32", "int32"])
@given(st.integers(0, 70), st.lists(st.integers(0, 130), max_size=9))
def test_gather_equals_numpy_slices(device, dtype, length, starts):
    unsigned = np.dtype("u" + dtype.removeprefix("u"))
    tokens = np.random.default_rng(0).integers(0, np.iinfo(unsigned).max, 200, unsigned, True)
    arguments = (
        torch.from_numpy(tokens.view(dtype)).to(device),
        torch.tensor(starts, dtype=torch.int64, device=device),
    )
    expected = [tokens[start : start + length].tolist() for start in starts]
    assert gather(*arguments, length).tolist() == expected
    out = torch.full((length, len(starts)), -1, device=device).T  # not contiguous
    assert gather(*arguments, length, out=out) is out and out.tolist() == expected


def test_the_kernel_on_the_host_equals_the_cpu():
    (tokens, starts), out = example("cpu"), torch.full((3, 5), -1)
    host_kernels().gather(
        tokens.data_ptr(), 2, len(tokens), starts.data_ptr(), 3, 5, out.data_ptr(), 0, 0
    )
    assert torch.equal(out, gather(tokens, starts, 5))


@pytest.mark.parametrize("start", [-1, 532, 2**63 - 1, -(2**63)])
def test_a_row_outside_the_tokens_raises(start):
    with pytest.raises(IndexError, match="row 1"):
        gather(example("cpu")[0], torch.tensor([0, start]), 5)


def test_wrong_types_and_shapes_are_refused():
    tokens, starts = example("cpu")
    calls = {
        "tokens must": lambda: gather(tokens.float(), starts, 5),
        "starts must": lambda: gather(tokens, starts.int(), 5),
        "length must": lambda: gather(tokens, starts, -1),
        "out must": lambda: gather(tokens, starts, 5, out=torch.zeros(3, 4, dtype=torch.int64)),
    }
    for message, call in calls.items():
        with pytest.raises(ValueError, match=message):
            call()


@on_devices
def test_both_operators_pass_opcheck(device):
    tokens, starts = example(device)
    out = torch.zeros(3, 5, dtype=torch.int64, device=device)
    for name, extra in (("gather", ()), ("gather_out", (out,))):
        results = torch.library.opcheck(
            getattr(torch.ops.torchshards, name).default, (tokens, starts, 5, *extra)
        )
        assert set(results.values()) == {"SUCCESS"}


@pytest.mark.parametrize(
    "device", ["cpu", pytest.param("cuda", marks=[pytest.mark.gpu, pytest.mark.real_gpu])]
)
@pytest.mark.slow
def test_gather_works_under_torch_compile(device):
    def step(tokens, starts, out):
        return gather(tokens, starts, 5) + gather(tokens, starts // 2, 5, out=out)

    tokens, starts = example(device)
    out, expected_out = torch.zeros(2, 3, 5, dtype=torch.int64, device=device).unbind()
    found = torch.compile(step, fullgraph=True)(tokens, starts, out := out.clone())
    assert torch.equal(found, step(tokens, starts, expected_out)) and torch.equal(out, expected_out)


USER_SOURCE = """
#include <ATen/core/Tensor.h>
#include <torch/library.h>
#include <torchshards/gather.h>

int64_t rows(const at::Tensor& tokens, const at::Tensor& starts, at::Tensor out) {
  return torchshards::gather_cpu(static_cast<const uint16_t*>(tokens.data_ptr()), tokens.numel(),
      starts.data_ptr<int64_t>(), out.size(0), out.size(1), out.data_ptr<int64_t>());
}
TORCH_LIBRARY(users_own, library) { library.def("rows", rows); }
"""


@pytest.mark.slow
def test_a_users_extension_can_use_the_headers(tmp_path):
    (tmp_path / "own.cpp").write_text(USER_SOURCE)
    cpp_extension.load(
        "users_own",
        [str(tmp_path / "own.cpp")],
        extra_include_paths=ts.include_paths(),
        build_directory=str(tmp_path),
        is_python_module=False,
    )
    (tokens, starts), out = example("cpu"), torch.zeros(3, 5, dtype=torch.int64)
    assert torch.ops.users_own.rows(tokens, starts, out) == -1
    assert torch.equal(out, gather(tokens, starts, 5))
