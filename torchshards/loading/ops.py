"""The gather as torch operators: torchshards::gather and torchshards::gather_out."""

import torch

from torchshards import _C
from torchshards.loading.kernel import checked_kernels

# Signed types are read as their unsigned bits: torch could long hold uint16 no other way.
_TOKEN_DTYPES = (torch.uint16, torch.int16, torch.uint32, torch.int32)


def gather(
    tokens: torch.Tensor, starts: torch.Tensor, length: int, *, out: torch.Tensor | None = None
) -> torch.Tensor:
    """Rows of a narrow corpus as int64: `result[i] = tokens[starts[i] : starts[i] + length]`.

    On a GPU it is one kernel and no sync, so there a row outside `tokens` aborts the kernel, as
    with torch's own indexing. On the CPU it raises IndexError.

    Args:
        tokens: [N] uint16 or uint32. int16 and int32 are read as the same bits, unsigned.
        starts: [B] int64, on the same device.
        out: a contiguous int64 [B, length] tensor to write to, as CUDA graphs need.
    """
    if out is None:
        rows: torch.Tensor = torch.ops.torchshards.gather(tokens, starts, length)
        return rows
    torch.ops.torchshards.gather_out(tokens, starts, length, out)
    return out


def _check(
    tokens: torch.Tensor, starts: torch.Tensor, length: int, out: torch.Tensor | None = None
) -> None:
    if tokens.dim() != 1 or tokens.dtype not in _TOKEN_DTYPES:
        raise ValueError(f"tokens must be 1-D uint16 or uint32, not {_describe(tokens)}")
    if starts.dim() != 1 or starts.dtype != torch.int64 or starts.device != tokens.device:
        raise ValueError(f"starts must be 1-D int64 on {tokens.device}, not {_describe(starts)}")
    if length < 0:
        raise ValueError(f"length must be at least 0, not {length}")
    if out is not None and not (
        out.shape == (starts.shape[0], length)
        and (out.dtype, out.device) == (torch.int64, tokens.device)
    ):
        raise ValueError(
            f"out must be int64 [{starts.shape[0]}, {length}] on {tokens.device}, "
            f"not {_describe(out)}"
        )


def _describe(tensor: torch.Tensor) -> str:
    return f"{tensor.dtype} {list(tensor.shape)} on {tensor.device}"


def _allocate(tokens: torch.Tensor, starts: torch.Tensor, length: int) -> torch.Tensor:
    _check(tokens, starts, length)
    return starts.new_empty((starts.shape[0], length))


def _gather(tokens: torch.Tensor, starts: torch.Tensor, length: int) -> torch.Tensor:
    out = _allocate(tokens, starts, length)
    _run(tokens.contiguous(), starts.contiguous(), length, out)
    return out


def _gather_out(tokens: torch.Tensor, starts: torch.Tensor, length: int, out: torch.Tensor) -> None:
    _check(tokens, starts, length, out)
    if out.is_contiguous():
        _run(tokens.contiguous(), starts.contiguous(), length, out)
    else:
        out.copy_(_gather(tokens, starts, length))


def _run(tokens: torch.Tensor, starts: torch.Tensor, length: int, out: torch.Tensor) -> None:
    if out.numel() == 0:
        return
    device, token_bytes = tokens.device, tokens.element_size()
    source = (tokens.data_ptr(), token_bytes, len(tokens))
    call = (*source, starts.data_ptr(), len(starts), length, out.data_ptr())
    if device.type == "cpu":
        if (row := _C.gather(*call)) >= 0:
            raise IndexError(
                f"row {row} needs {length:,} tokens from {int(starts[row]):,} on, "
                f"but there are {len(tokens):,}"
            )
    elif device.type == "cuda" and (kernels := checked_kernels(device)):
        with torch.cuda.device(device):
            kernels.gather(*call, device.index, torch.cuda.current_stream(device).cuda_stream)
    else:
        # Unsigned types lack most operators, so this picks from signed ones and masks the result.
        signed = tokens.view(torch.int16 if token_bytes == 2 else torch.int32)
        places = starts[:, None] + torch.arange(length, device=device)
        out.copy_(signed.index_select(0, places.flatten()).view_as(out))
        out.bitwise_and_(256**token_bytes - 1)


torch.library.custom_op("torchshards::gather", _gather, mutates_args=()).register_fake(_allocate)
torch.library.custom_op("torchshards::gather_out", _gather_out, mutates_args=["out"]).register_fake(
    _check
)
