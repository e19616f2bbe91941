"""Which BOS and EOS were chosen is always said."""

import json
import warnings

import pytest
from tokenizers import Tokenizer, models, processors

import torchshards as ts
from torchshards.cli import main

from support import write_jsonl


@pytest.fixture
def adds_bos(tmp_path):
    tokenizer = Tokenizer(models.BPE({"a": 0}, []))
    tokenizer.add_special_tokens(["<s>", "</s>"])
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    return tmp_path / "tokenizer.json"


@pytest.mark.parametrize(("options", "count"), [({}, 1), ({"bos": True}, 0), ({"bos": False}, 0)])
def test_a_bos_that_is_left_out_is_warned_of_unless_that_was_chosen(
    adds_bos, tmp_path, options, count
):
    for call in (
        lambda: ts.prepare(iter(["a"]), tmp_path / "out", adds_bos, **options),
        lambda: ts.from_texts(["a"], adds_bos, **options),
        lambda: ts.stream(iter(["a"]), adds_bos, **options),
    ):
        with warnings.catch_warnings(record=True) as said:
            warnings.simplefilter("always")
            call()
        assert sum("bos=True" in str(warning.message) for warning in said) == count


def test_the_summary_names_bos_and_eos(adds_bos, tmp_path, capsys):
    source = write_jsonl(tmp_path / "a.jsonl", ["a"])
    command = ["prepare", str(source), "-o", str(tmp_path / "out"), f"--tokenizer={adds_bos}"]
    assert main([*command, "--no-bos"]) == 0
    lines = [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()]
    assert {"bos <s> (1), not added", "eos </s> (2), added after each text"} <= set(lines)
    assert main([*command, "--bos", "--eos-id=7", "--json"]) == 0
    facts = json.loads(capsys.readouterr().out)
    assert facts["bos"] == "<s> (1), added before each text"
    assert facts["eos"] == "7, added after each text"
