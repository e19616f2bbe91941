"""The fields of a batch of tokens. Their one declaration is in csrc/tokens/fields.h."""

from typing import NamedTuple

from torchshards import _C


class Field(NamedTuple):
    number: int  # its place among the kernel's outputs
    dtype: str
    per: _C.Per  # what it has one item for
    needs_boundaries: bool


FIELDS = {
    name: Field(number, dtype, per, needs_boundaries)
    for number, (name, dtype, per, needs_boundaries) in enumerate(_C.token_fields())
}
USUAL_FIELDS = ("input_ids", "targets")
IGNORE_INDEX = -100  # a target or a label that does not count in the loss


def shapes(rows: int, width: int, num_segments: int) -> tuple[tuple[int, ...], ...]:
    """The shape of a field in one batch, at the index `int(field.per)`."""
    return (rows, width), (rows,), (num_segments + 1,), ()
