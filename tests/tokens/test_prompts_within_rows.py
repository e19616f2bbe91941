"""Prompt lengths that are drawn from what fits each row."""

from collections import Counter

import pytest

import torchshards as ts


def test_prompts_are_drawn_evenly_from_what_fits():
    corpus = ts.from_tokens([range(length) for length in (3, 9, 40)] * 900)

    def drawn(**options):
        rows = corpus.padded(64, prompt_lengths=(4, 28), min_completion=2, **options)
        (batch,) = ts.Loader(rows, len(rows), shuffle=False, fields=["prompt_lengths"])
        return batch["prompt_lengths"].view(-1, 3).T.tolist()

    capped, (too_short, short, long) = drawn(), drawn(prompt_within_row=True)
    assert set(too_short) == {1} and long == capped[2] and capped[1].count(7) > 750
    assert set(short) == {4, 5, 6, 7} and all(180 < n < 270 for n in Counter(short).values())
    with pytest.raises(ValueError, match="needs prompt_lengths="):
        corpus.padded(64, prompt_within_row=True)
