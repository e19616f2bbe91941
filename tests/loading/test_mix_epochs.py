"""A Mix as a Dataset, over several epochs."""

import multiprocessing
import pickle
import warnings

import pytest
from torch.utils.data import DataLoader

import torchshards as ts

pytestmark = pytest.mark.filterwarnings("error", "ignore:This DataLoader will create")


def mix_of(weights=(1, 1), **options):
    """Each row is one token, which no other row has."""
    tokens = {"large": range(18), "small": range(100, 106)}
    sources = {name: ts.from_tokens([ids]).windows(1) for name, ids in tokens.items()}
    return ts.Mix(sources, weights, **options)


def read(batches):
    return [token for batch in batches for token in batch.flatten().tolist()]


def loaders_epochs(mix, count):
    loader = ts.Loader(mix, 1)
    return [read(batch["input_ids"] for batch in loader) for _ in range(count)]


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"num_workers": 2},
        {"num_workers": 2, "persistent_workers": True},
        pytest.param(
            {"num_workers": 1, "persistent_workers": True, "multiprocessing_context": "spawn"},
            marks=pytest.mark.slow,
        ),
    ],
    ids=["no workers", "workers", "persistent workers", "a spawned worker"],
)
def test_set_epoch_gives_the_loaders_epochs(options):
    mix = mix_of()
    batches = DataLoader(mix, 5, **options)
    epochs = [read(batches)]  # workers that persist start before the first call
    for epoch in (1, 2):
        mix.set_epoch(epoch)
        epochs.append(read(batches))
    assert epochs == loaders_epochs(mix, 3)
    assert set(epochs[0] + epochs[1]) == {*range(18), *range(100, 106)}


def test_a_copy_keeps_the_epoch_and_then_has_its_own():
    mix = mix_of()
    mix.set_epoch(1)
    copy = pickle.loads(pickle.dumps(mix))
    mix.set_epoch(2)
    assert [read(copy), read(mix)] == loaders_epochs(mix, 3)[1:]


def test_a_forked_rank_does_not_change_its_parents_epoch():
    mix = mix_of()
    rank = multiprocessing.get_context("fork").Process(target=mix.set_epoch, args=[1])
    rank.start(), rank.join()
    assert rank.exitcode == 0 and read(mix) == loaders_epochs(mix, 1)[0]


def test_the_last_epoch_of_a_capped_mix_is_short_and_there_is_none_after_it():
    mix = mix_of(max_epochs=1.5)
    mix.set_epoch(1)
    assert len(mix) == 12 and read(DataLoader(mix, 5)) == loaders_epochs(mix, 2)[1]
    assert len(ts.Loader(mix, 20)) == 1
    with pytest.raises(ts.DataError, match="no rows for epoch 2"):
        mix.set_epoch(2)


def test_a_capped_mix_that_fits_in_one_epoch_gives_that_epoch_every_time():
    mix = mix_of(max_epochs=1)
    first = read(mix)
    mix.set_epoch(3)
    assert read(mix) == first and sorted(first) == [*range(18), *range(100, 106)]


def prepared_by_accelerate(mix):
    from accelerate.data_loader import prepare_data_loader

    return prepare_data_loader(DataLoader(mix, 4), num_processes=1, process_index=0)


def test_accelerates_own_count_of_loops_does_not_move_a_validation_mix():
    batches = prepared_by_accelerate(mix_of())
    first = read(batches)
    with pytest.warns(UserWarning, match="6 others never appear"):
        assert read(batches) == first == loaders_epochs(mix_of(), 1)[0]


def test_under_accelerate_the_chosen_epoch_holds():
    batches, epochs = prepared_by_accelerate(mix := mix_of()), loaders_epochs(mix, 4)
    mix.set_epoch(2)  # as after a resume, when Accelerate counts from 0 again
    assert read(batches) == read(batches) == epochs[2]
    batches.set_epoch(3)  # as transformers' Trainer does, for training only
    assert read(batches) == epochs[3]


def test_a_second_epoch_without_set_epoch_is_warned_of_once():
    batches = DataLoader(mix_of(), 5, shuffle=True)
    next(iter(batches)), read(batches)
    with pytest.warns(UserWarning, match=r"6 others never appear.*set_epoch"):
        read(batches)
    read(batches)


def test_the_main_process_warns_of_what_workers_have_repeated():
    batches = DataLoader(mix_of(), 5, num_workers=1)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(3):
            read(batches)
    assert sum("set_epoch" in str(warning.message) for warning in caught) == 1


def test_repeating_an_epoch_is_not_warned_of_if_it_was_chosen_or_holds_every_row():
    chosen = mix_of()
    chosen.set_epoch(0)
    for mix in (chosen, mix_of(None), mix_of([1, 0]), mix_of(max_epochs=0.5)):
        assert read(mix) == read(mix) == read(mix)
