"""Warns of columns that mask tokens, since opening a file does not apply them."""

from collections.abc import Callable, Iterable
from typing import Any

from numpy.typing import NDArray

from torchshards.tokens.formats.base import Hints

_LOSS_MASKS = (
    *("completion_mask", "assistant_mask", "assistant_masks", "loss_mask", "loss_masks"),
    *("label_mask", "labels_mask"),
)
_LABELS = ("labels", "label")


def check_columns(
    path: object,
    names: Iterable[str],
    chosen: str,
    sample: Callable[[str], NDArray[Any] | None],
    hints: Hints,
) -> None:
    """Warns of each mask or label column in `names` that masks something.

    `sample` returns the first values of a column, or None if it cannot read them. Labels that only
    repeat the ids, and masks that are all ones, are common and need no warning.
    """
    for name in names:
        if name == chosen or name not in ("attention_mask", *_LOSS_MASKS, *_LABELS):
            continue
        values = sample(name)
        if name == "attention_mask":
            if values is not None and not values.all():
                hints.suspect(
                    "padding",
                    f"{path}: its attention_mask has zeros, so its rows are padded, and the "
                    "padding is read as tokens. Tokenise without padding.",
                )
        elif values is None or ((values < 0).any() if name in _LABELS else not values.all()):
            hints.suspect(
                "loss",
                f"{path}: its {name!r} column is not applied, so the tokens that it masks count "
                f"towards the loss. Labels are made from {chosen!r} alone: mask them in your "
                "training loop, or use prompt_lengths= with mask_prompt=True.",
            )
