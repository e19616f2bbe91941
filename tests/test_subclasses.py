"""Users subclass the public classes, and add attributes to their objects."""

import copy
import pickle
import threading

import numpy as np
from torch.utils.data import DataLoader

import torchshards as ts

from support import write_tokens


def test_a_mix_from_a_file_has_the_files_weights_whatever_its_constructor(tmp_path):
    class Even(ts.Mix):
        def __init__(self, sources, weights=None):
            super().__init__(sources, [1] * len(sources))

    text = "length = 4\n"
    for name, weight in (("web", 3), ("code", 1)):
        write_tokens(tmp_path / f"{name}.bin", np.arange(1, 101) * weight)
        text += f'[sources.{name}]\npath = "{name}.bin"\ndtype = "uint16"\nweight = {weight}\n'
    (tmp_path / "mix.toml").write_text(text)
    mix = Even.from_toml(tmp_path / "mix.toml")
    assert isinstance(mix, Even) and mix.weights == {"web": 0.75, "code": 0.25}


def test_rows_and_samples_use_the_items_of_a_series_subclass(tmp_path):
    class Labelled(ts.Series):
        def __getitem__(self, index):
            return super().__getitem__(index) | {"label": index + 10}

    ts.write_series(tmp_path, [[1.0], [2.0]])
    series = Labelled("labelled", sorted(tmp_path.glob("*.arrow")), "values", 2**30)
    assert series.padded(4)[1]["label"] == 11
    assert next(ts.Samples(series, shuffle=False))["label"] == 10


def test_array_rows_keep_their_attributes_and_their_own_items(tmp_path):
    class Negated(ts.ArrayRows):
        def __init__(self, rows):
            vars(self).update(vars(rows))

        def __getitem__(self, index):
            return {"y": -super().__getitem__(index)["y"]}

    cache = ts.RecordCache(tmp_path)
    for key in (1, 2):
        cache.put(key, {"y": key})
    rows = cache.rows()
    rows.split = "train"
    assert pickle.loads(pickle.dumps(rows)).split == "train"
    assert next(iter(DataLoader(copy.deepcopy(Negated(rows)), 2)))["y"].tolist() == [-1, -2]


def test_a_loader_subclass_can_leave_an_attribute_out_of_its_copies():
    class Locked(ts.Loader):
        def __init__(self, rows):
            super().__init__(rows, 1, shuffle=False)
            self.lock, self.note = threading.Lock(), "kept"

        def __getstate__(self):
            attributes = super().__getstate__()
            del attributes["lock"]
            return attributes

        @property
        def step(self):
            return super().step + 100

    loader = Locked(ts.from_tokens([range(8)]).windows(4))
    next(iter(loader))
    twin = copy.deepcopy(loader)
    assert (twin.note, twin.progress()["step"]) == ("kept", 101) and loader.lock
    assert next(iter(twin))["input_ids"].tolist() == [[4, 5, 6, 7]]


def test_a_subset_keeps_the_attributes_of_its_corpus():
    corpus = ts.from_tokens([[1], [2, 3], [4]])
    corpus.name, corpus.pad_id = "web", 9
    head = corpus.head(2)
    assert (head.name, head.pad_id, head.num_tokens) == ("web", 9, 3)
