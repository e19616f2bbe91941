"""A few fixed rounds of each target. `python tests/fuzz/run.py` runs as many as time allows."""

import pytest

from fuzz.rounds import confined, is_accepted
from fuzz.targets import TARGETS


@pytest.mark.parametrize("name", TARGETS)
def test_a_target_accepts_its_seeds_and_refuses_some_changes(name, tmp_path):
    with confined(tmp_path):
        seeds = list(TARGETS[name](tmp_path))
        for seed in seeds:
            seed.read()
        outcomes = [is_accepted(seeds, number) for number in range(8)]
        # Some formats take nearly any bytes, so a refusal may need more rounds.
        assert not all(outcomes) or not all(is_accepted(seeds, number) for number in range(8, 200))
