"""Warns if tokenised input has mask columns, and only the ids are to be read."""

from dataclasses import replace
from itertools import islice
from typing import Any

import numpy as np
from numpy.typing import NDArray

from torchshards.common.errors import DataError, warn
from torchshards.storage.remote.path import AnyPath
from torchshards.text.read.detection import format_by_name
from torchshards.text.read.inputs import Inputs, SequentialInput, chunks_of
from torchshards.text.read.options import TextOptions
from torchshards.tokens.formats import masks
from torchshards.tokens.formats.base import Hints

# transformers and TRL save these columns beside input_ids.
_COLUMNS = ("attention_mask", "labels", "completion_mask", "assistant_masks")
_ROWS_TO_SAMPLE = 64


def warn_of_masks(inputs: Inputs, options: TextOptions) -> None:
    """Looks at the first rows of the first input, unless that can be read only once."""
    if options.text_field != "input_ids" or options.mask_field:
        return
    options = replace(options, keep=())
    entry = inputs.entries[0]
    if isinstance(entry, SequentialInput):
        names = [n for n in _COLUMNS if n in (getattr(entry.contents, "column_names", None) or ())]
    else:
        kind = options.format or format_by_name(entry.name)
        names = list(_COLUMNS) if kind in ("jsonl", "parquet", "arrow") else []
    samples = {name: _sample(entry, replace(options, text_field=name)) for name in names}
    present, hints = [name for name in names if len(samples[name])], Hints()
    way_out = "To apply it, use prepare with mask_field= (--mask-field)."
    masks.check_columns(inputs.name, present, options.text_field, samples.get, hints, way_out)
    for suspicion in hints.suspicions.values():
        warn(suspicion)


def _sample(entry: AnyPath | SequentialInput, options: TextOptions) -> NDArray[Any]:
    """The integers in the first rows of a column, or none if there is no such column.

    Other errors are ignored here, because reading the ids will report them.
    """
    try:
        records = (
            record
            for chunk in islice(chunks_of(entry, options), 1)
            for record in chunk.records(options)
        )
        rows = [row for _, row in islice(records, _ROWS_TO_SAMPLE)]
    except DataError:
        rows = []
    values = (value for row in rows if isinstance(row, list | np.ndarray) for value in row)
    return np.array([value for value in values if isinstance(value, int | np.integer)])
