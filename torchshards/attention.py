"""A batch's document boundaries, in the forms that attention implementations take.

None of these waits for the device. Make the batch with `mask_boundaries=True`, so that the loss
stays within documents as attention does.
"""

from collections.abc import Callable, Mapping
from typing import Any

import torch


def varlen_kwargs(batch: Mapping[str, Any]) -> dict[str, Any]:
    """For `flash_attn_varlen_func(q, k, v, causal=True, **kwargs)`, with q, k and v flattened
    to [B * T, heads, head_dim]. Needs the fields cu_seqlens and max_seqlen."""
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
        "labels": labels.masked_fill(position_ids == 0, -100).reshape(1, -1),
        "position_ids": position_ids.reshape(1, -1),
        "cu_seq_lens_q": cu_seqlens,
        "cu_seq_lens_k": cu_seqlens,
        "max_length_q": max_seqlen,
        "max_length_k": max_seqlen,
        # With a cache, or an attention_mask, transformers ignores the boundaries in position_ids.
        "use_cache": False,
    }


def document_mask_mod(
    batch: Mapping[str, Any], *, causal: bool = True
) -> Callable[[torch.Tensor, torch.Tensor, torch.Tensor, torch.Tensor], torch.Tensor]:
    """For FlexAttention's `create_block_mask(mask_mod, B, None, T, T)`. Needs document_ids.

    Padding attends to padding, so that no row of the mask is empty.
    """
    (documents,) = _fields(batch, "document_ids")

    def mask_mod(
        row: torch.Tensor, head: torch.Tensor, query: torch.Tensor, key: torch.Tensor
    ) -> torch.Tensor:
        together: torch.Tensor = documents[row, query] == documents[row, key]
        return together & (query >= key) if causal else together

    return mask_mod


def _fields(batch: Mapping[str, Any], *names: str) -> list[Any]:
    if missing := [name for name in names if name not in batch]:
        raise ValueError(
            f"the batch has no {', '.join(missing)}. Add them to the Loader's fields=."
        )
    return [batch[name] for name in names]
