"""torchshards show, plan and info, and mixture files."""

import json
import shutil
from itertools import islice, takewhile

import numpy as np
import pytest

import torchshards as ts
from torchshards.cli import main

from support import no_warnings_shown, run_python, sample_texts, write_tokens
from support.foreign import FIXTURES, expected_of, write_mds, write_megatron

MIXTURE = """
length = 32
[sources.web]
path = "web"
weight = 3
[sources.code]
path = "code"
rows = "packed"
weight = 1
max_epochs = 2
[[stages]]
from_tokens = 32e3
weights = { web = 1, code = 0 }
"""
HOSTILE = "\x1b]0;title\x07\x1b[2J\x9b31m\u202e[bold]\rStep 9\n"


@pytest.fixture
def folder(tmp_path, monkeypatch):
    ts.prepare(iter(sample_texts(300)), tmp_path / "web", "bytes", shard_size=9000)
    ts.prepare(iter([HOSTILE, *sample_texts(9, 1)]), tmp_path / "code", "bytes")
    (tmp_path / "mix.toml").write_text(MIXTURE)
    monkeypatch.chdir(tmp_path)
    return tmp_path


@pytest.fixture
def run(capsys):
    def call(*arguments, status=0):
        assert main(list(map(str, arguments))) == status
        output, errors = capsys.readouterr()
        return errors if status else json.loads(output) if "--json" in arguments else output

    return call


def unpadded(batch):
    return [ids[:n] for ids, n in zip(batch["input_ids"].tolist(), batch["lengths"], strict=True)]


def test_show_gives_any_step_of_a_run_that_changed_its_plan_and_ranks(folder, run):
    write_tokens(folder / "bare.bin", np.arange(1, 2001) % 50)
    web, bare = ts.open("web"), ts.open("bare.bin", eos_id=0)
    with no_warnings_shown():
        mixes = [
            ts.Mix({"web": web.windows(32, across_files=True), "old": bare.split(5)[0].packed(32)}),
            ts.Mix(
                {
                    "web": web.windows(32, across_files=True),
                    "new": web.head(99).padded(32, min_length=40),
                }
            ),
        ]
    state, batches = None, []
    for mix, size in zip(mixes, (6, 4), strict=True):
        loader = ts.Loader(mix, size, seed=9, fields=["input_ids", "lengths", "source_ids"])
        loader.load_state_dict(state or loader.state_dict())
        batches += [(list(mix.sources), batch) for batch in islice(loader, 3)]
        state = loader.state_dict()
    (folder / "state.json").write_text(json.dumps(state))

    for step, (names, batch) in enumerate(batches):
        rows = run("show", "bare.bin", "web", "--state", "state.json", "--step", step, "--json")[
            "rows"
        ]
        assert [row["ids"] for row in rows] == unpadded(batch)
        assert [row["source"] for row in rows] == [names[i] for i in batch["source_ids"]]
        for row in rows:
            in_files = [
                np.fromfile(p["file"], "u2")[p["first_token"] :][: p["num_tokens"]]
                for p in row["pieces"]
            ]
            assert np.concatenate(in_files).tolist() == row["ids"]
            if row["source"] == "new":
                assert row["text"].startswith(f"Text {row['pieces'][0]['documents'][0]}:")
    assert "Step 6: 4 rows" in run("show", "web", "--state", "state.json")
    assert "source 'old'" in run("show", "web", "--state", "state.json", "--step", 0, status=1)
    assert "not data of the saved run" in run("show", "code", "--state", "state.json", status=1)


def test_python_and_the_commands_read_the_same_mixture_file(folder, run):
    loader = ts.Loader(
        ts.Mix.from_toml("mix.toml"), 8, seed=2, epochs=None, fields=["input_ids", "lengths"]
    )
    loader.seek(11)
    shown = run("show", "mix.toml", "--step", 11, "--batch-size", 8, "--seed", 2, "--json")
    assert [row["ids"] for row in shown["rows"]] == unpadded(next(iter(loader)))
    loader.seek(250)
    planned = run("plan", "mix.toml", "--tokens", "64K", "--json")["sources"]
    assert {n: s["rows"] for n, s in planned.items()} == {
        n: s["rows"] for n, s in loader.progress()["sources"].items()
    }
    assert (
        planned["code"]["epochs"] == 2
        and planned["code"]["tokens"] == 2 * ts.open("code").num_tokens
    )
    assert sum(source["share"] for source in planned.values()) == pytest.approx(1)
    assert run("plan", "mix.toml", "--tokens", "64e3").splitlines()[2].split()[::4] == [
        "code",
        "2.00",
    ]


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("weight = 1", "wieght = 1", "source 'code'.*wieght"),
        ("weight = 1", "", "leave out 'code'"),
        ("length = 32", "", "needs the key 'length'"),
        ("length", "lenght", "unknown key 'lenght'"),
        ('"packed"', '"pack"', "rows must be one of"),
        ('"web"', '"missing"', "source 'web'.*no such file"),
        ("[[stages]]", "[[stages]", "line 11"),
    ],
)
def test_a_bad_mixture_file_is_refused_with_the_place(folder, old, new, message):
    (folder / "mix.toml").write_text(MIXTURE.replace(old, new))
    with pytest.raises(ts.DataError, match=rf"mix\.toml.*{message}"):
        ts.Mix.from_toml("mix.toml")


def test_corpus_text_cannot_reach_the_terminal(folder, run):
    output = run("show", "code", "--count", 1)
    assert all(character.isprintable() for character in output.replace("\n", ""))
    assert len(output.splitlines()) == 5 and r"\x1b[2J" in output
    assert run("show", "code", "--json")["documents"][0]["text"] == HOSTILE + "<|endoftext|>"


def test_info_gives_a_histogram_and_the_waste_of_each_kind_of_rows(tmp_path, run):
    path = write_tokens(tmp_path / "a.bin", [t for n in (1, 3, 3, 10) for t in [5] * (n - 1) + [0]])
    facts = run("info", path, "--eos-id", 0, "--length", 4, "--json")
    assert [(e["longest"], e["documents"]) for e in facts["document_lengths"]] == [
        (1, 1),
        (3, 2),
        (7, 0),
        (15, 1),
    ]
    assert {kind: list(values.values()) for kind, values in facts["rows"].items()} == {
        "windows": pytest.approx([4, 0, 1 / 17]),
        "padded, truncated": pytest.approx([4, 5 / 16, 6 / 17]),
        "padded, split": pytest.approx([6, 7 / 24, 0]),
        "packed": pytest.approx([5, 3 / 20, 0]),
    }
    assert "#" * 40 in run("info", path, "--eos-id", 0) and "--eos-id" in run("info", path)


def test_show_and_plan_do_not_import_torch(folder):
    code = """
        import sys
        from torchshards.cli import main
        for line in ("show web", "show mix.toml --batch-size 2", "plan mix.toml --tokens 1M"):
            assert main(line.split()) == 0
        print("torch" in sys.modules)
    """
    assert run_python(code).endswith("False\n")


def test_show_finds_how_each_source_of_a_run_was_opened(tmp_path, monkeypatch, run):
    monkeypatch.chdir(tmp_path)
    ids = np.random.default_rng(0).integers(0, 9, 600).astype("u2")
    write_megatron(tmp_path / "packed", ids, [100] * 6)
    write_mds(tmp_path / "mds", [np.split(ids.astype("i4"), 6)])
    shutil.copytree(FIXTURES / "mds_bytes_int64" / expected_of("mds_bytes_int64")["open"], "bytes")
    sources = {name: ts.open(name, eos_id=5, use_index=False) for name in ("packed", "mds")}
    sources["bytes"] = ts.open("bytes", dtype="int64")
    mix = ts.Mix({name: corpus.packed(8) for name, corpus in sources.items()}, [1, 1, 1])
    loader = ts.Loader(mix, 9, fields=["input_ids", "lengths"])
    (tmp_path / "state.json").write_text(json.dumps(loader.state_dict()))
    shown = run("show", *sources, "--state", "state.json", "--json")
    assert [row["ids"] for row in shown["rows"]] == unpadded(next(iter(loader)))


def test_an_error_that_names_an_argument_names_its_flag(tmp_path, run):
    write_tokens(tmp_path / "a.bin", range(9))
    assert "(As flags: --eos-id, --eos-first.)" in run("show", tmp_path / "a.bin", status=1)


@pytest.mark.parametrize("kind", ["windows", "padded", "packed"])
@pytest.mark.parametrize("part", [0, 1], ids=["train", "validation"])
def test_show_numbers_the_documents_of_a_split_as_the_opened_corpus_does(folder, run, kind, part):
    whole = ts.open("web")
    with no_warnings_shown():
        rows = getattr(whole.head(280).split(0.3, seed=1)[part], kind)(400)
    loader = ts.Loader(rows, 12, fields=["input_ids", "lengths"])
    (folder / "state.json").write_text(json.dumps(loader.state_dict()))
    shown = run("show", "web", "--state", "state.json", "--json")["rows"]
    assert [row["ids"] for row in shown] == unpadded(next(iter(loader)))
    tokens = {str(file): np.fromfile(file, "u2") for file in whole.files}
    ends = np.cumsum(whole.document_lengths())
    for row in shown:
        ids = []
        for piece in row["pieces"]:
            start, count = piece["first_token"], piece["num_tokens"]
            ids += tokens[piece["file"]][start : start + count].tolist()
            start += sum(len(tokens[file]) for file in takewhile(piece["file"].__ne__, tokens))
            numbers = np.searchsorted(ends, [start, start + count - 1], "right")
            assert piece["documents"] == numbers.tolist()
        assert ids == row["ids"]


def test_show_names_a_state_file_that_is_damaged(folder, run):
    state = ts.Loader(ts.open("web").packed(32), 2).state_dict()
    unchecked = state | {"format": "torchshards-loader-state", "version": 1}
    for text, message in {
        json.dumps(state | {"step": 1}): "state.json: the loader state is damaged",
        json.dumps(state)[:-9]: "state.json: is not a state in JSON",
        json.dumps(unchecked).replace("length", "l"): "the loader state is damaged",
        json.dumps(unchecked).replace("index", "l x"): "source 'rows' is damaged",
    }.items():
        (folder / "state.json").write_text(text)
        assert message in run("show", "web", "--state", "state.json", status=1)
