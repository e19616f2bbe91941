"""Checks a loader's batches against the token file, trusting nothing that the loader says."""

from pathlib import Path

import numpy as np

KEY = 4  # random tokens, which together are as good as unique in the file
STEP = 512  # a row is found from any of its keys, so the file is sampled at this interval


class TokenFile:
    def __init__(self, path: Path) -> None:
        self.tokens = np.memmap(path, np.uint16, "r")
        keys = np.array(self.tokens.view(np.uint64)[:: STEP // KEY])
        self.order = np.argsort(keys)
        self.keys = keys[self.order]

    def find(self, row: np.ndarray) -> int:
        """Where in the file `row` starts."""
        windows = np.lib.stride_tricks.sliding_window_view(row.astype(np.uint16), KEY)[:STEP]
        keys = windows.copy().view(np.uint64).ravel()
        places = np.searchsorted(self.keys, keys) % len(self.keys)
        for shift in np.flatnonzero(self.keys[places] == keys):
            offset = int(self.order[places[shift]] * STEP - shift)
            if np.array_equal(self.tokens[offset : offset + len(row)], row):
                return offset
        raise ValueError("a row is not a stretch of the token file")

    def check(self, saved_batches: Path) -> float:
        """Returns the share of the file that a batch spans: 31/33 in a true shuffle of 32 rows."""
        offsets = np.array([[self.find(row) for row in batch] for batch in np.load(saved_batches)])
        if (np.diff(offsets) > 0).mean() > 0.75:
            raise ValueError("the rows are in the order of the file")
        if len(np.unique(offsets[:-1])) < offsets[:-1].size:  # the last may be of a later epoch
            raise ValueError("rows are repeated")
        return float(np.median(np.ptp(offsets, axis=1))) / len(self.tokens)

    def share_of_rows(self, saved_keys: Path, length: int) -> float:
        """Of the file's rows, how many an epoch had, judged by the first KEY tokens of each."""
        keys = np.load(saved_keys).astype(np.uint16).view(np.uint64).ravel()
        expected = np.array(self.tokens.view(np.uint64)[:: length // KEY])
        if not np.isin(keys, expected).all():
            raise ValueError("a row does not start as any row of the token file does")
        if len(np.unique(keys)) < len(keys):
            raise ValueError("rows are repeated")
        return len(keys) / len(expected)
