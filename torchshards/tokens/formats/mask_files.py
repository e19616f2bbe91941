"""Loss masks in a file of their own, with a number for each token: OLMo's and datatrove's."""

import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace

import numpy as np

from torchshards.common.errors import DataError
from torchshards.storage.reading import AnyPath, is_file, read_bytes, size_of
from torchshards.storage.remote.path import RemotePath
from torchshards.tokens.formats import bare, masks, npy, prepared
from torchshards.tokens.formats.base import (
    WIDTHS,
    Description,
    Hints,
    LossMask,
    TokenFile,
    with_loss_masks,
)

_TOKENS_IN_NAME = re.compile(r"token_ids|input_ids")
_MASK_WORDS = ("labels_mask", "label_mask", "loss_mask")
_BYTES_TO_SAMPLE = 1 << 16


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
        checked = None if mask is None else _checked(mask, file, hints)
        return with_loss_masks(file, [checked]) if checked else file

    if hints.loss_mask is False:
        return list(descriptions)
    found = [replace(each, files=list(map(with_mask, each.files))) for each in descriptions]
    for description in descriptions:
        if description.format == bare.NAME:
            _suspect_prepared_shard(description.files[0].source, hints)
    if hidden := [path for path in unmasked if isinstance(path, RemotePath) and path.store.remark]:
        hints.suspect(
            "hidden masks",
            f"{hidden[0]}: no loss mask could be seen beside it, so all of its tokens count in the "
            f"loss.{hidden[0].store.remark} If it has none, pass loss_mask=False.",
        )
    if masked and unmasked:
        hints.suspect(
            "some masks",
            f"{unmasked[0]}: has no loss mask, though {masked[0].name} has one, so all of its "
            "tokens count in the loss. If its mask is missing, restore it.",
        )
    return found


def _suspect_prepared_shard(path: object, hints: Hints) -> None:
    """Only its manifest leads from a prepared shard to its mask."""
    if not isinstance(path, AnyPath) or not prepared.is_own_name(path):
        return
    listing = path.with_name(prepared.MANIFEST)
    with suppress(DataError):  # The shards of a damaged corpus can still be read one by one.
        manifest = hints.once(("prepared", listing), lambda: prepared.load_manifest(listing))
        if manifest and manifest.content["version"] == prepared.VERSION_WITH_MASKS:
            hints.suspect(
                "loss",
                f"{path}: is read without the loss masks of its corpus, so every token counts "
                "towards the loss. Open the folder, or pass loss_mask=False.",
            )


def _checked(mask: AnyPath, file: TokenFile, hints: Hints) -> LossMask | None:
    """None if it is an array that cannot be read in place."""
    head, tokens, start = read_bytes(mask, _BYTES_TO_SAMPLE), int(np.sum(file.run_tokens)), 0
    widths = [1, 2, 4, 8]
    if head.startswith(npy.MAGIC):
        code, items, by_columns, start = npy.read_header(mask, head)
        if by_columns or not re.fullmatch(r"[<|][biu][1248]", code):
            hints.suspect(
                "loss",
                f"{mask}: is not applied, so the tokens that it masks count towards the loss. "
                'Save array.astype(bool, order="C").',
            )
            return None
        if items != tokens:
            raise DataError(
                f"{mask}: has {items:,} values, but a loss mask for {file.source} needs one for "
                f"each of its {tokens:,} tokens. Check that they belong together, and the tokens' "
                f"dtype=. {masks.TURN_OFF}"
            )
        widths = [int(code[-1])]
    size = size_of(mask) - start
    width = next((each for each in widths if size == each * tokens), None)
    if width is None:
        is_wider = 4 * size == tokens * WIDTHS[file.dtype]
        way_out = 'If the tokens are uint32, pass dtype="uint32"' if is_wider else "Restore both"
        raise DataError(
            f"{mask}: has {size:,} bytes, but a loss mask for {file.source} needs one for each of "
            f"its {tokens:,} tokens. {way_out}. {masks.TURN_OFF}"
        )
    flags = np.frombuffer(head, f"<u{width}", (len(head) - start) // width, start)
    if flags.max(initial=0) > 1:
        raise DataError(
            f"{mask}: holds values other than 0 and 1, so it is no loss mask. {masks.TURN_OFF}"
        )
    masks.suspect_if_nothing_counts(f"{mask}:", flags, hints)
    return LossMask(mask, item_bits=8 * width, run_tokens=[tokens], run_bits=[8 * start])
