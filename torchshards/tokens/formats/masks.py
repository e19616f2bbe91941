"""Columns that mask tokens: which ones do, and a warning where they are not applied."""

from collections.abc import Callable, Iterable
from typing import Any

from numpy.typing import NDArray

from torchshards.tokens.formats.base import Hints

LOSS_MASKS = (
    *("completion_mask", "assistant_mask", "assistant_masks", "loss_mask", "loss_masks"),
    *("label_mask", "labels_mask"),
)
LABELS = ("labels", "label")
TURN_OFF = "To train on every token, pass loss_mask=False."
_IN_THE_LOOP = "Mask them in your training loop, or save the dataset with Hugging Face datasets."


def are_labels(name: str, values: NDArray[Any]) -> bool:
    """Labels mask a token with a negative number, and other masks with 0."""
    return name in LABELS or bool((values < 0).any())


def suspect_if_nothing_counts(mask_name: str, flags: NDArray[Any], hints: Hints) -> None:
    """`flags` is a sample of the mask."""
    if len(flags) and not flags.any():
        hints.suspect(
            "nothing counts",
            f"{mask_name} masks all {len(flags):,} tokens that were looked at, so there may be "
            "nothing to train on. transformers gives such masks if a chat template has no "
            "{% generation %} block: use prepare(chat=...). `torchshards verify` reads them all.",
        )


def misfit(values: NDArray[Any], ids: NDArray[Any], are_labels: bool) -> str | None:
    """Why `values` are not a loss mask of `ids`, or None if they are."""
    if values.shape != ids.shape:
        return f"has {values.size:,} values for {ids.size:,} tokens"
    if are_labels and ((values >= 0) & (values != ids)).any():
        return "has labels that are neither -100 nor the token in the same place"
    if not are_labels and values.dtype != bool and ((values != 0) & (values != 1)).any():
        return "has values other than 0 and 1"
    return None


def check_columns(
    path: object,
    names: Iterable[str],
    chosen: str,
    sample: Callable[[str], NDArray[Any] | None],
    hints: Hints,
    way_out: str = _IN_THE_LOOP,
) -> None:
    """Warns of each mask or label column in `names` that masks something.

    `sample` returns the first values of a column, or None if it cannot read them. Labels that only
    repeat the ids, and masks that are all ones, are common and need no warning.
    """
    for name in names:
        if name == chosen or name not in ("attention_mask", *LOSS_MASKS, *LABELS):
            continue
        values = sample(name)
        if name == "attention_mask":
            if values is not None and not values.all():
                hints.suspect(
                    "padding",
                    f"{path}: its attention_mask has zeros, so its rows are padded, and the "
                    "padding is read as tokens. Tokenise without padding, or keep it out of the "
                    'loss with loss_mask="attention_mask".',
                )
        elif hints.loss_mask is not False and (
            values is None or ((values < 0).any() if name in LABELS else not values.all())
        ):
            hints.suspect(
                "loss",
                f"{path}: its {name!r} column is not applied, so the tokens that it masks count "
                f"towards the loss. {way_out}",
            )
