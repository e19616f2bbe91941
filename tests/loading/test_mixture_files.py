"""What a mixture file may hold, and the limits on it and on states."""

import inspect
import json

import pytest

import torchshards as ts
from torchshards.loading import mixture_schema as schema
from torchshards.tokens.row_kinds import BY_METHOD

from support import run_python, write_tokens

pytestmark = pytest.mark.filterwarnings("error")

START = "length = 4\n[sources.web]\n"
WEB = f'{START}path = "a.bin"\n'


@pytest.fixture
def mix_from(tmp_path):
    def read(text, folder=tmp_path):
        folder.mkdir(exist_ok=True)
        write_tokens(folder / "a.bin", [1, 2, 0, 3, 4, 5, 6, 0])
        (folder / "mix.toml").write_text(text)
        return ts.Mix.from_toml(folder / "mix.toml")

    return read


@pytest.mark.parametrize(
    ("text", "message"),
    [
        *((f"{START}path = {p}", "'web': the key 'path' is empty") for p in ('""', "[]", '" "')),
        (f'{START}path = ["a.bin", ""]', "'path' is empty, or has an empty entry"),
        (f"{START}path = 3", "'web': the key 'path' has a wrong value.*string or array, got int"),
        (f'{START}path = ["a.bin", 3]', r"the key 'path\[1\]' has a wrong value"),
        (START, "'web': needs the key 'path'"),
        (f'{WEB}eos_first = "false"', "'web': the key 'eos_first'.*true or false.*got string"),
        (f'{WEB}use_index = "no"', "the key 'use_index'"),
        (f'{WEB}across_files = "false"', "the key 'across_files'"),
        (f'{WEB}rows = "padded"\nmask_prompt = "false"', "the key 'mask_prompt'"),
        (f"{WEB}rows = []", "the key 'rows'"),
        (f"{WEB}storage_options = 1", "the key 'storage_options'"),
        (f'{WEB}weight = "3"', "the key 'weight'"),
        (f"{WEB}min_length = 3", "unknown key 'min_length'"),
        (f"{WEB}[stages]\nfrom_tokens = 9", r"the key 'stages'.*\[\[stages\]\]"),
        (f'{WEB}[[stages]]\nfrom_tokens = "9B"\nweights = [1]', "stage 1: the key 'from_tokens'"),
        (f"{WEB}[[stages]]\nfrom_tokens = 9", "stage 1: needs the key 'weights'"),
        (WEB + "[[stages]]\nfrom_tokens = 9\nweights = [1]\n" * 2, "two stages start at 9"),
        (f"temperature = true\n{WEB}", "the key 'temperature'"),
        ('length = 4\n[[sources]]\npath = "a.bin"', r"the key 'sources'.*\[sources.NAME\]"),
        ('length = 4\n[sources]\nweb = "a.bin"', "'web': must be a table"),
        (WEB.replace("4", '"4"'), "the key 'length'"),
    ],
)
def test_a_wrong_value_is_refused_by_its_key(mix_from, text, message):
    with pytest.raises(ts.DataError, match=rf"mix\.toml.*{message}"):
        mix_from(text)


@pytest.mark.parametrize(
    ("value", "first_row"),
    [("false", [1, 2, 0, 9]), ("0", [1, 2, 0, 9]), ("true", [1, 2, 9, 9]), ("1", [1, 2, 9, 9])],
)
def test_a_flag_is_true_or_false_or_else_1_or_0(mix_from, value, first_row):
    options = (
        f'rows = "padded"\npad_id = 9\nprompt_lengths = [0, 1]\neos_id = 0\neos_first = {value}'
    )
    assert mix_from(WEB + options).sources["web"][0].tolist() == first_row


@pytest.mark.parametrize("kind", BY_METHOD)
def test_a_source_takes_every_argument_of_its_kind_of_rows(kind):
    arguments = list(inspect.signature(BY_METHOD[kind]).parameters)
    assert sorted(schema.ROW_OPTIONS[kind].__annotations__) == sorted(arguments)


def test_the_files_folder_is_never_taken_for_a_pattern_and_a_file_url_is_understood(
    mix_from, tmp_path
):
    (tmp_path / "run1").mkdir()
    other = write_tokens(tmp_path / "run1/b.bin", [7, 8, 9, 10])
    for path, row in (("*.bin", [1, 2, 0, 3]), (other.as_uri(), [7, 8, 9, 10])):
        mix = mix_from(f'{START}path = "{path}"', tmp_path / "run[1]")
        assert mix.sources["web"][0].tolist() == row


@pytest.mark.parametrize("path", ['"a.bin"', '"./a.bin"', '["*.bin"]\nrows = "windows"'])
def test_a_source_that_repeats_another_is_warned_of(mix_from, path):
    with pytest.warns(UserWarning, match="'web' and 'code' have the same files"):
        mix_from(f"{WEB}weight = 1\n[sources.code]\nweight = 2\npath = {path}")
    assert len(mix_from(f'{WEB}[sources.code]\npath = "a.bin"\nrows = "packed"\neos_id = 0')) == 4


def test_input_past_the_limits_is_refused_within_a_gigabyte(tmp_path):
    code = r"""
        import json, os, pathlib, resource, sys
        os.environ["OPENBLAS_NUM_THREADS"] = "1"
        from torchshards import DataError
        from torchshards.order import state
        from torchshards.loading.mixture_file import read_mixture
        resource.setrlimit(resource.RLIMIT_AS, (10**9, 10**9))

        def written(text):
            pathlib.Path(sys.argv[1]).write_text(text)
            return sys.argv[1]

        def attempt(function, argument):
            try:
                function(argument)
            except DataError as error:
                print(json.dumps(str(error)))

        attempt(read_mixture, "/dev/zero")
        for text in (
            "".join(f"[t{n}.a.b.c]\n" for n in range(400_000)),
            "a" + ".a" * 100_000 + " = 1",
            "a" + r' . "\""' * 100_000 + " = 1",
            "a = " + "[" * 100_000,
            "a = " + "[" * 32 + "]" * 32,
        ):
            attempt(read_mixture, written(text))
        attempt(state.load_file, "/dev/zero")
        attempt(state.load_file, written("[" + "[]," * 2**24))
        attempt(state.load_file, written("[" * 100_000))
        old = dict(format="torchshards-loader-state", version=1)
        old |= dict(step=0, epoch=0, offset=0, position=0)
        wide, endless = [], []
        endless.append(endless)
        for _ in range(9):
            wide = [wide] * 100
        for run in (" " * (2**25 + 1), "[" + "[]," * 10**7, "[" * 100_000, wide, endless):
            attempt(state.load, old | {"run": run})
    """
    messages = map(json.loads, run_python(code, tmp_path / "input").splitlines())
    expected = [
        *("more than 8,388,608 bytes", "more than 250,000", *["more than 32 deep"] * 4),
        *("too large", "too large", "recursion", "more than 33,554,432 characters"),
        *("more than 2,000,000 values", "recursion", "10,000 values", "more than 16 deep"),
    ]
    for message, part in zip(messages, expected, strict=True):
        assert part in message


@pytest.mark.parametrize("name", BY_METHOD)
def test_a_file_and_the_methods_of_a_corpus_have_the_same_defaults(name):
    defaults = {n: p.default for n, p in inspect.signature(BY_METHOD[name]).parameters.items()}
    assert defaults == getattr(ts.Corpus, name).__kwdefaults__
