import gzip
import json
import os
import subprocess
import sys

import pytest

import torchshards as ts
from torchshards.cli import main

from support import DATA, run_python, texts_of, write_jsonl, write_tokens


@pytest.fixture
def run(capsys):
    def call(*arguments):
        status = main(list(map(str, arguments)))
        return status, *capsys.readouterr()

    return call


def test_prepare_shows_progress_and_a_summary_and_info_agrees(run, tmp_path):
    source = write_jsonl(tmp_path / "a.jsonl", ["one", "", "three"])
    status, output, errors = run(
        "prepare", source, "-o", tmp_path / "out", "--tokenizer", "bytes", "--bos", "--no-eos"
    )
    assert status == 0 and "100%" in errors
    assert ["skipped", "empty", "1"] in map(str.split, output.splitlines())
    facts = json.loads(run("info", tmp_path / "out", "--json")[1])
    assert (facts["num_tokens"], facts["num_documents"], facts["dtype"]) == (10, 2, "uint16")


def test_prepare_reads_compressed_standard_input(tmp_path):
    command = [
        sys.executable,
        "-m",
        "torchshards",
        "prepare",
        "-",
        "-o",
        tmp_path,
        "--tokenizer=bytes",
    ]
    subprocess.run(
        command,
        input=gzip.compress(b'{"text": "a"}\n{"text": "b"}'),
        check=True,
        capture_output=True,
    )
    assert texts_of(ts.open(tmp_path)) == ["a", "b"]


def test_errors_are_one_line_and_data_cannot_reach_the_terminal(run, tmp_path):
    status, output, errors = run("info", tmp_path / "\x1b[2Jmissing")
    assert (status, output) == (1, "")
    assert errors.count("\n") == 1 and "\x1b" not in errors and "missing: no " in errors


def test_vocab_builds_a_tokenizer_for_prepare(run, tmp_path, gpt2):
    text = (DATA / "padded_rows/train.txt", "--marker", "<|endoftext|>")
    assert run("vocab", *text, "--size", 300, "-o", tmp_path / "v.json")[0] == 0
    assert run("prepare", *text, "--tokenizer", tmp_path / "v.json", "-o", tmp_path / "out")[0] == 0
    assert ts.open(tmp_path / "out").tokens().max() < 300


def test_verify_finds_a_flipped_bit_and_an_id_out_of_range(run, tmp_path):
    (shard,) = ts.prepare(iter(["some text"]), tmp_path / "out", "bytes").files
    assert run("verify", tmp_path / "out")[0] == 0
    for place, messages in ((0, ["checksum"]), (3, ["token 1 is 623", "checksum"])):
        data = bytearray(shard.read_bytes())
        data[place] ^= 2
        shard.write_bytes(data)
        status, output, _ = run("verify", tmp_path / "out", "--json")
        faults = json.loads(output)["faults"]
        assert status == 1 and all(m in fault for m, fault in zip(messages, faults, strict=True))


def test_verify_says_what_it_could_not_check_in_bare_files(run, tmp_path):
    path = write_tokens(tmp_path / "a.bin", [1, 500, 2])
    assert "not checked: checksums, index, id range" in run("verify", path)[1]
    assert "token 1 is 500" in run("verify", path, "--vocab-size", 500)[2]


def test_doctor_names_the_back_ends(run):
    status, output, _ = run("doctor", "--json")
    facts = json.loads(output)
    assert status == 0 and facts["reader"].startswith("native") and "kernel" in facts["cuda"]


def test_commands_that_need_no_tensors_do_not_import_torch(tmp_path):
    code = """
        import os, sys
        from torchshards.cli import main
        source, out = sys.argv[1:]
        commands = [["prepare", source, "-o", out, "--tokenizer=bytes"]]
        commands += [["info", out], ["verify", out]]
        for command in commands + [["doctor"]] * (not os.path.exists("/dev/nvidiactl")):
            assert main(command) == 0
        print("torch" in sys.modules)
    """
    assert run_python(code, write_jsonl(tmp_path / "a.jsonl", ["a"]), tmp_path / "out").endswith(
        "False\n"
    )


def test_every_public_name_resolves():
    assert all(getattr(ts, name).__name__ == name for name in ts.__all__)


def test_bench_measures_the_users_own_files(tmp_path, capsys):
    path = write_tokens(tmp_path / "a.bin", range(100, 40_100))
    command = ["bench", str(path), "--length=100", "--batch-size=4", "--seconds=0.02", "--evict"]
    assert main([*command, "--json"]) == 0
    facts = json.loads(capsys.readouterr().out)
    names = {f"{who}, {how}" for who in ("torchshards", "NumPy") for how in ("cold", "cached")}
    assert facts["speeds"].keys() == names
    assert all(row["million_tokens_a_second"] > 0 for row in facts["speeds"].values())
    command[1] = str(DATA / "token_files/mds_fixed_uint32/data")
    assert main([*command, "--block"]) == 0
    assert "torchshards, cached" in (shown := capsys.readouterr().out) and "NumPy" not in shown


def test_commands_work_in_an_ascii_locale(tmp_path):
    (tmp_path / "a.txt").write_text("naïve§你好", encoding="utf-8")
    (tmp_path / "mix.toml").write_text('length = 2\nsources."é".path = "é"', encoding="utf-8")
    (tmp_path / "é").symlink_to("out")
    code = r"""
        import os, sys
        from torchshards.cli import main
        marker = os.fsdecode(b"\xc2\xa7")  # as the shell hands it over
        assert main([*"prepare a.txt -o out --tokenizer bytes --marker".split(), marker]) == 0
        for line in ("show out", "plan mix.toml --tokens 9", "info out", "verify out"):
            assert main(line.split()) == 0
        print(sys.stdout.encoding, sys.stdout.errors)
    """
    locale = {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0", "PYTHONIOENCODING": ""}
    output = run_python(code, cwd=tmp_path, env=os.environ | locale)
    assert all(text in output for text in (r"| na\xefve<", r"| \u4f60\u597d<", "\n\\xe9 "))
    assert output.endswith("ascii surrogateescape\n")
