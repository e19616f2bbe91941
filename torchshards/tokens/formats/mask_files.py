"""Loss masks in a file of their own, with a byte for each token: OLMo's and datatrove's."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from torchshards.common.errors import DataError
from torchshards.storage.reading import AnyPath, is_file, read_bytes, size_of
from torchshards.tokens.formats.base import (
    WIDTHS,
    Description,
    Hints,
    LossMask,
    TokenFile,
    with_loss_masks,
)
from torchshards.tokens.formats.masks import TURN_OFF

_TOKENS_IN_NAME = re.compile(r"token_ids|input_ids")
_MASK_WORDS = ("labels_mask", "label_mask", "loss_mask")
_NUMPY_MAGIC = b"\x93NUMPY\x01"


def names_beside(name: str) -> Iterator[str]:
    """What the mask of a token file may be called."""
    if name.endswith(".ds"):
        yield f"{name}.loss"
    elif name.endswith((".npy", ".bin")) and _TOKENS_IN_NAME.search(name):
        yield from (_TOKENS_IN_NAME.sub(word, name, count=1) for word in _MASK_WORDS)


def with_masks_beside(descriptions: Sequence[Description], hints: Hints) -> list[Description]:
    masked: list[AnyPath] = []
    unmasked: list[AnyPath] = []

    def with_mask(file: TokenFile) -> TokenFile:
        path = file.source
        if not isinstance(path, AnyPath) or not (names := list(names_beside(path.name))):
            return file
        mask = next((path.with_name(name) for name in names if is_file(path.with_name(name))), None)
        (unmasked if mask is None else masked).append(path)
        return file if mask is None else with_loss_masks(file, [_checked(mask, file)])

    if hints.loss_mask is False:
        return list(descriptions)
    found = [replace(each, files=list(map(with_mask, each.files))) for each in descriptions]
    if masked and unmasked:
        hints.suspect(
            "some masks",
            f"{unmasked[0]}: has no loss mask, though {masked[0].name} has one, so all of its "
            "tokens count in the loss. If its mask is missing, restore it.",
        )
    return found


def _checked(mask: AnyPath, file: TokenFile) -> LossMask:
    head, tokens = read_bytes(mask, 4096), int(np.sum(file.run_tokens))
    start = 10 + int.from_bytes(head[8:10], "little") if head.startswith(_NUMPY_MAGIC) else 0
    if (size := size_of(mask) - start) != tokens:
        is_wider = 4 * size == tokens * WIDTHS[file.dtype]
        way_out = 'If the tokens are uint32, pass dtype="uint32"' if is_wider else "Restore both"
        raise DataError(
            f"{mask}: has {size:,} bytes, but a loss mask for {file.source} needs one for each of "
            f"its {tokens:,} tokens. {way_out}. {TURN_OFF}"
        )
    if max(head[start:], default=0) > 1:
        raise DataError(
            f"{mask}: holds bytes other than 0 and 1, so it is no loss mask. {TURN_OFF}"
        )
    return LossMask(mask, item_bits=8, run_tokens=[tokens], run_bits=[8 * start])
