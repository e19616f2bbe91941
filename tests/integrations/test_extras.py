import importlib
import sys

import pytest

from torchshards.integrations.megatron import TrainLoader


@pytest.mark.parametrize("name", ["transformers", "lightning", "torchtitan"])
def test_a_missing_trainer_names_its_extra(monkeypatch, name):
    monkeypatch.setitem(sys.modules, name, None)
    monkeypatch.delitem(sys.modules, f"torchshards.integrations.{name}", raising=False)
    with pytest.raises(ImportError, match=rf"torchshards\[{name}\]"):
        importlib.import_module(f"torchshards.integrations.{name}")


def test_megatron_is_needed_only_for_its_ranks(monkeypatch, counting):
    monkeypatch.setitem(sys.modules, "megatron.core.parallel_state", None)
    assert next(TrainLoader(counting(4), 2, 2, world_size=1))["tokens"].shape == (2, 4)
    with pytest.raises(ImportError, match=r"torchshards\[megatron\]"):
        TrainLoader(counting(4), 2, 2)
