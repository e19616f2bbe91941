"""A batch's document boundaries, in the forms that attention implementations take.

None of these waits for the device. Make the batch with `mask_boundaries=True`, so that the loss
stays within documents as attention does.
"""

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

import torch

from torchshards.common import arguments
from torchshards.tokens.fields import IGNORE_INDEX

if TYPE_CHECKING:
    from torch.nn.attention.flex_attention import BlockMask

MaskMod = Callable[[torch.Tensor, torch.Tensor, torch.Tensor, torch.Tensor], torch.Tensor]


def varlen_kwargs(batch: Mapping[str, Any]) -> dict[str, Any]:
    """Arguments for `flash_attn_varlen_func(q, k, v, causal=True, **kwargs)`.

    q, k and v are flattened to [B * T, heads, head_dim]. `batch` needs the fields cu_seqlens and
    max_seqlen.
    """
    cu_seqlens, max_seqlen = _fields(batch, "cu_seqlens", "max_seqlen")
    return {
        "cu_seqlens_q": cu_seqlens,
        "cu_seqlens_k": cu_seqlens,
        "max_seqlen_q": max_seqlen,
        "max_seqlen_k": max_seqlen,
    }


def padding_free_kwargs(batch: Mapping[str, Any]) -> dict[str, Any]:
    """For a Hugging Face causal model: `model(**kwargs).loss`. The batch becomes one long row.

    Needs the fields input_ids, labels, position_ids, cu_seqlens and max_seqlen.
    """
    names = ("input_ids", "labels", "position_ids", "cu_seqlens", "max_seqlen")
    input_ids, labels, position_ids, cu_seqlens, max_seqlen = _fields(batch, *names)
    return {
        "input_ids": input_ids.reshape(1, -1),
        # Right even without mask_boundaries: in one row, each row's start follows another's end.
        "labels": labels.masked_fill(position_ids == 0, IGNORE_INDEX).reshape(1, -1),
        "position_ids": position_ids.reshape(1, -1),
        "cu_seq_lens_q": cu_seqlens,
        "cu_seq_lens_k": cu_seqlens,
        "max_length_q": max_seqlen,
        "max_length_k": max_seqlen,
        # Convolution and state-space layers, as in LFM2 and Bamba, part documents by this alone.
        "seq_idx": (position_ids == 0).flatten().cumsum(0, dtype=torch.int32)[None] - 1,
        # With a cache, or an attention_mask, transformers ignores the boundaries in position_ids.
        "use_cache": False,
    }


def block_mask(
    batch: Mapping[str, Any], *, causal: bool = True, block_size: int = 128
) -> "BlockMask":
    """For `flex_attention(q, k, v, block_mask=...)`: attention stays within each document.

    It equals what `create_block_mask` makes of `document_mask_mod`, but looks only at each block's
    first and last token, so it makes no T x T tensor.

    Args:
        batch: needs the field position_ids.
        causal: whether a token attends only to itself and earlier ones.
        block_size: the side of the blocks that FlexAttention skips or computes whole.
    """
    from torch.nn.attention.flex_attention import BlockMask  # it takes a second to import

    (position_ids,) = _fields(batch, "position_ids")
    block_size = arguments.integer("block_size", block_size, 1)
    if position_ids.dim() != 2:
        raise ValueError(f"position_ids must be [B, T], not {list(position_ids.shape)}")
    length, device = position_ids.shape[1], position_ids.device
    # Where each token's document starts. That tells documents apart, and ascends along a row.
    documents = torch.arange(length, device=device) - position_ids
    firsts = torch.arange(0, length, block_size, device=device)
    lasts = firsts + (block_size - 1)
    first_document = documents[:, None, ::block_size, None]  # [B, 1, blocks, 1]
    last_document = documents.index_select(1, lasts.clamp(max=length - 1))[:, None, :, None]

    # Each of these is [B, 1, query blocks, key blocks]. A block that is cut short is never full.
    in_one_document = (first_document == last_document) & (lasts < length)[:, None]
    touched = (first_document <= last_document.mT) & (first_document.mT <= last_document)
    full = touched & in_one_document & in_one_document.mT
    if causal:
        touched &= lasts[:, None] >= firsts
        full &= firsts[:, None] >= lasts
    partial = touched & ~full
    # The mask_mod reads the batch's own tensor: within a compiled step, flex_attention's CPU kernel
    # cannot read one that was computed there.
    return BlockMask(
        (length, length),
        *_listed(partial),
        *_listed(full),
        *_listed(partial.mT),
        *_listed(full.mT),
        BLOCK_SIZE=(block_size, block_size),
        mask_mod=_within(lambda row, token: token - position_ids[row, token], causal),
    )


def _listed(blocks: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """For each row, how many blocks are set, and all block numbers with the set ones first."""
    flags = blocks.to(torch.uint8, memory_format=torch.contiguous_format)
    order = flags.argsort(dim=-1, descending=True, stable=True)
    return flags.sum(-1, dtype=torch.int32), order.to(torch.int32)


def document_mask_mod(batch: Mapping[str, Any], *, causal: bool = True) -> MaskMod:
    """A FlexAttention `mask_mod`, to combine with others. `batch` needs the field document_ids.

    With `causal`, a token attends only to itself and earlier ones. Padding attends to padding, so
    that no row of the mask is empty.
    """
    (documents,) = _fields(batch, "document_ids")
    return _within(lambda row, token: documents[row, token], causal)


def _within(
    document_of: Callable[[torch.Tensor, torch.Tensor], torch.Tensor], causal: bool
) -> MaskMod:
    def mask_mod(
        row: torch.Tensor, head: torch.Tensor, query: torch.Tensor, key: torch.Tensor
    ) -> torch.Tensor:
        together = document_of(row, query) == document_of(row, key)
        return together & (query >= key) if causal else together

    return mask_mod


def _fields(batch: Mapping[str, Any], *names: str) -> list[Any]:
    if missing := [name for name in names if name not in batch]:
        raise ValueError(
            f"the batch has no {', '.join(missing)}. Add them to the Loader's fields=."
        )
    return [batch[name] for name in names]
