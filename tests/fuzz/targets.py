"""The parsers to fuzz. A target takes an empty folder, and yields the seeds that it makes there."""

import io
import json
import shutil
import struct
import sys
import tarfile
import tempfile
import zipfile
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import partial
from itertools import islice
from unittest import mock

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch

import torchshards as ts
from torchshards.order import packed_plan
from torchshards.order.state import load_file
from torchshards.storage.remote.http_store import listing_in
from torchshards.text.read.options import TextOptions
from torchshards.text.read.readers import Part, can_be_parted, read_part
from torchshards.text.tokenizers.tokenizer import backend_of
from torchshards.tokens.columns import column_names
from torchshards.tokens.view import view_of

from fuzz import seals
from fuzz.http_answers import http_answers
from fuzz.kept_files import cache_files, prepare_progress
from fuzz.mutations import CODECS, changed_bytes, mutated
from fuzz.rounds import Seed
from support import DATA, histories, sample_texts, write_jsonl, write_tokens
from support.arrays import new_npz_cache, write_arrow
from support.foreign import FIXTURES, HINTS, READABLE, expected_of, write_samples
from support.tokenizer_files import added, bpe, template, write_ranks, write_tokenizer

FROZEN = DATA / "frozen"
DOCUMENTS = [[*range(300 + n, 303 + 4 * n), 0] for n in range(6)]
IDS = np.concatenate(DOCUMENTS)
TEXTS = sample_texts(4, words=8)


def new(folder, name):
    (folder / name).mkdir()
    return folder / name


def copy_of(source, folder):
    ignored = shutil.ignore_patterns("expected.json", "*.sha256", "*.txt", "tiktoken_compact*")
    return shutil.copytree(source, folder / source.name, ignore=ignored)


def one_file(folder, name, content, read, **options):
    """`content` is the file's bytes, or a function that writes to its path."""
    path = new(folder, name.replace(".", "-")) / name
    content(path) if callable(content) else path.write_bytes(content)
    if codec := CODECS.get(path.suffix):
        path.write_bytes(codec.compress(path.read_bytes()))
    return Seed(path.parent, partial(read, path), **options)


def with_limits(limits, *targets):
    """The seeds of `targets`, read with such low limits that they take the paths of large files."""

    def read_with_limits(read):
        modules = [each for name, each in sys.modules.items() if name.startswith("torchshards.")]
        with ExitStack() as patches:
            for name, limit in limits.items():
                holders = [module for module in modules if name in vars(module)]
                assert holders, f"there is no limit named {name}"
                for module in holders:
                    patches.enter_context(mock.patch.object(module, name, limit))
            read()

    def seeds(folder):
        for number, target in enumerate(targets):
            for seed in target(new(folder, str(number))):
                seed.read()  # This imports the modules that hold the limits.
                yield replace(seed, read=partial(read_with_limits, seed.read))

    return seeds


def batches_of(rows, **options):
    """A changed count can be valid and huge, so only the first batches are read."""
    with ts.Loader(rows, 16, drop_last=False, threads=0, **options) as loader:
        return list(islice(loader, 20))


# Tokens


def read_corpus(path, **hints):
    corpus = ts.open(path, **hints)
    assert len(corpus.tokens()) == corpus.num_tokens and corpus.fingerprint
    batches_of(corpus.windows(8, across_files=True), fields=["labels"])
    if view_of(corpus).has_index:
        assert corpus.document_lengths().sum() == corpus.num_tokens
        batches_of(corpus.packed(32, pad_id=0), fields=["labels", "position_ids"])
        for name in column_names(view_of(corpus)):
            assert len(corpus.column(name).to_pylist()) == corpus.num_documents


def fixtures(*prefixes):
    def seeds(folder):
        for name in (name for name in READABLE if name.startswith(prefixes)):
            copy = copy_of(FIXTURES / name, folder)
            path = copy / expected_of(name)["open"]
            yield Seed(copy, partial(read_corpus, path, **HINTS.get(name, {})))

    return seeds


def token_headers(folder):
    """Bare tokens, and the formats that are a header and then tokens."""
    yield from fixtures("nanogpt", "npy", "llmc")(folder)
    header = struct.pack("<7sQBQ", b"LITPKDS", 1, 8, len(IDS))
    yield one_file(folder, "litgpt.bin", header + IDS.astype("<u2").tobytes(), read_corpus)


def token_sidecars(folder):
    for name, opened in (("manifest_uint16", ""), ("single", "tokens.bin")):
        copy = copy_of(DATA / "packed_tokens" / name, folder)
        yield Seed(copy, partial(read_corpus, copy / opened))
    copy = copy_of(DATA / "padded_rows", folder)
    for path in copy.glob("real_train*"):
        path.unlink()
    yield Seed(copy, partial(read_corpus, copy / "real_val_v5_n50_s48_v1024"))


def mds(folder):
    yield from fixtures("mds")(folder)

    def sample(number, document):
        parts = [b'{"score": %d}' % number, np.array(document, "<i8").tobytes(), b"%d" % number]
        sizes = np.array(list(map(len, parts)), "<u4").tobytes()
        return sizes + struct.pack("<q", number) + b"".join(parts) + struct.pack("<f", number)

    made, samples = new(folder, "columns"), [sample(*each) for each in enumerate(DOCUMENTS)]
    size = write_samples(made / "a.mds", samples, b"{}")
    shard = {"format": "mds", "samples": 6, "raw_data": {"basename": "a.mds", "bytes": size}}
    shard["column_names"] = ["id", "meta", "tokens", "u", "v"]
    shard["column_encodings"] = ["int", "json", "bytes", "str_int", "float32"]
    shard["column_sizes"] = [8, None, None, None, 4]
    (made / "index.json").write_text(json.dumps({"version": 2, "shards": [shard]}))
    yield Seed(made, partial(read_corpus, made, dtype="int64"))


def mask_files(folder):
    flags = IDS % 3 > 0
    saved, olmo, datatrove = (new(folder, name) for name in ("saved", "olmo", "datatrove"))
    np.save(saved / "input_ids.npy", IDS)
    np.save(saved / "label_mask.npy", flags)
    write_tokens(olmo / "token_ids_part_0000.npy", IDS)
    flags.tofile(olmo / "labels_mask_part_0000.npy")
    write_tokens(datatrove / "a.ds", IDS)
    flags.tofile(datatrove / "a.ds.loss")
    for made in (saved, olmo, datatrove):
        yield Seed(made, partial(read_corpus, made))


def arrow_tokens(folder):
    """Our own reader of Arrow's headers, with masks and columns."""
    columns = {
        "meta": [{"score": n / 2, "tags": ["a"]} for n in range(6)],
        "url": list("abcdef"),
        "kind": pa.array(list("aabbcc")).dictionary_encode(),
        "input_ids": DOCUMENTS,
        "labels": [[-100, *document[1:]] for document in DOCUMENTS],
        "completion_mask": [[token % 3 > 0 for token in document] for document in DOCUMENTS],
    }
    for name, stream in (("file.arrow", False), ("stream.arrow", True)):
        write = partial(write_arrow, columns=columns, stream=stream, rows_per_batch=4)
        yield one_file(folder, name, write, read_corpus)


def write_scored(folder):
    records = [
        {"p": "Q", "text": text, "meta": {"score": n, "lang": "en"}}
        for n, text in enumerate(sample_texts(12, words=8))
    ]
    keep = ["meta.score", "meta.lang"]
    ts.prepare(iter(records), folder, "bytes", keep=keep, prompt_field="p", workers=1)
    return folder


def prepared(folder):
    for name in ("corpus-v1", "corpus-v2"):
        copy = copy_of(FROZEN / name, folder)
        yield Seed(copy, partial(read_corpus, copy), seals.manifest)
    made = write_scored(folder / "checked")
    yield Seed(made, partial(read_corpus, made, verify_reads=True), seals.manifest)


# Series


def read_series(path, **options):
    series = ts.open_series(path, **options)
    assert len(series.lengths()) == len(series)
    list(islice(series, 50))
    batches_of(series.padded(4, move_start=True))
    batches_of(series.windows(2, 1))


def series_columns():
    return {
        "values": [[[1.0, 2.0, None, 4.0]], [[5.0, 6.0, 7.0], [8.0, 9.0, 1.0]], [[1.0, 2.0]]],
        "start": pa.array([0, 10**9, 86_400], pa.timestamp("s")),
        "frequency": ["15min", "MS", "W-SUN"],
        "series_id": [1, 2, 3],
        "generator_type": pa.array(["a", "b", "a"]).dictionary_encode(),
    }


def arrow_series(*compressions):
    def seeds(folder):
        for codec in compressions:
            for stream in (False, True):
                write = partial(write_arrow, columns=series_columns(), compression=codec)
                write = partial(write, stream=stream, rows_per_batch=2)
                yield one_file(folder, f"{codec}-{stream}.arrow", write, read_series)
            made = folder / f"written-{codec}"
            ts.write_series(made, np.ones((3, 2, 5)), compression=codec)
            yield Seed(made, partial(read_series, made))
        for name in ["flat", "nested"] if None in compressions else ["lz4_stream", "zstd_counts"]:
            content = (DATA / f"gluonts/{name}.arrow").read_bytes()
            yield one_file(folder, f"{name}.arrow", content, partial(read_series, frequency="D"))

    return seeds


def parquet_series(folder):
    for codec in ("none", "snappy"):
        write = partial(pq.write_table, pa.table(series_columns()), compression=codec)
        yield one_file(folder, f"{codec}.parquet", write, read_series)


def json_series(folder):
    rows = [
        {"target": [1, "NaN", 3.5], "start": start, "item_id": "a", "feat_static_cat": [1]}
        | {"frequency": frequency, "feat_dynamic_real": [[1, 2, "NaN"]]}
        for start, frequency in (("2020-01-31 12:00", "2h"), ("2021Q3", "QS"))
    ]
    content = "".join(json.dumps(row) + "\n" for row in rows).encode()
    for name in ("a.jsonl", "a.jsonl.gz"):
        yield one_file(folder, name, content, read_series)


def frequencies(folder):
    def read(path):
        columns = series_columns()
        columns["frequency"] = [path.read_bytes().decode(errors="replace")] * 3
        (folder / "a.arrow").unlink(missing_ok=True)
        read_series(write_arrow(folder / "a.arrow", columns))

    for name in ("15min", "2W-SUN", "3QS-JAN", "1YE", "5B", "10s", "2M"):
        yield one_file(folder, name, name.encode(), read)


# Records


def record(number):
    return {
        "tensor": torch.ones(2, number + 1, dtype=torch.bfloat16),
        "array": np.arange(3, dtype=">i2"),
        "times": np.zeros(2, "M8[s]"),
        "scalar": np.float32(1),
        "list": [[1, 2], [3, 4]],
        "words": ["a", "é"],
        "count": number,
        "text": "é",
        "bytes": b"x",
    }


def read_records(path):
    cache = ts.RecordCache(path, readonly=True)
    cache.get_many(cache.keys())
    batches_of(cache.rows())


def records(folder):
    def only_numbers(number):
        return {"x": torch.ones(number + 1, 2), "list": [1, 2], "flag": True}

    for name, make, count, compression in (
        ("one", record, 1, None),
        ("several", only_numbers, 3, None),
        ("packed", record, 2, "zstd"),
    ):
        cache = ts.RecordCache(folder / name, num_shards=1, compression=compression)
        for number in range(count):
            cache.put(number, make(number))
        yield Seed(folder / name, partial(read_records, folder / name), seals.records)


def npz_records(folder):
    for name in ("compressed", "text_index_only", "string_field"):
        copy = copy_of(DATA / "record_cache" / name, folder)
        yield Seed(copy, partial(read_records, copy))

    def change_a_member(name, data, random):
        if name != "data-00000.bin":
            return mutated(name, data, random)
        with (
            zipfile.ZipFile(io.BytesIO(data)) as old,
            zipfile.ZipFile(out := io.BytesIO(), "w") as to,
        ):
            chosen = random.choice(old.namelist())
            for member in old.infolist():
                content = old.read(member)
                is_chosen = member.filename == chosen
                to.writestr(member, changed_bytes(content, random) if is_chosen else content)
        return out.getvalue()

    def list_its_size(before, after):
        if after["data-00000.bin"] != before["data-00000.bin"]:
            after["data-00000.idx.bin"] = struct.pack("<3q", 0, 0, len(after["data-00000.bin"]))

    made = new_npz_cache(folder / "members")
    ts.RecordCache(made).put(0, {"x": torch.ones(2, 3), "n": 1, "text": "é"})
    yield Seed(made, partial(read_records, made), list_its_size, change_a_member)


def attached_records(folder):
    copy = copy_of(FROZEN / "filled-cache-v1", folder)
    rows = ts.from_tokens([range(1, 4), range(4, 9)]).padded(4)

    def read():
        attached = rows.attach(ts.RecordCache(copy, readonly=True))
        list(attached), batches_of(attached)

    yield Seed(copy, read, seals.records)


# States


def state_seed(folder, name, state, resume):
    def read(path):
        try:
            saved = json.loads(path.read_bytes())
        except (ValueError, RecursionError):
            saved = load_file(path)  # as `torchshards show --state` reads it
        resume(saved)

    path = new(folder, name) / "state.json"
    path.write_text(json.dumps(state))
    return Seed(path.parent, partial(read, path), seals.state)


def resume_loader(make, state):
    with make() as loader:
        loader.load_state_dict(state)
        # A valid state can skip past the last step there can be, as `skip(1, 2**62)` does.
        if any(stop > 2**40 for _, stop in json.loads(loader.state_dict()["run"])["skips"]):
            return
        list(islice(loader, 3))
        loader.progress(), loader.state_dict()
        # Earlier steps may draw on a source that this loader lacks.
        with suppress(ts.DataError):
            loader.seek(0)
            list(islice(loader, 3))


def loader_states(folder):
    runs = {
        "mix": histories.changing_mix(),
        "block": histories.plain_rows(shuffle="block", shuffle_window=50),
    }
    for name, phases in runs.items():
        state = histories.live_through(phases).state_dict()
        for number, make in enumerate(phases):  # with other settings, and with the saved ones
            yield state_seed(folder, f"{name}-{number}", state, partial(resume_loader, make))
    with mock.patch.object(packed_plan, "_MOST_PLAIN_NUMBERS", 0):
        state = histories.live_through(runs["mix"]).state_dict()
    assert "zlib" in state["run"]
    yield state_seed(folder, "packed", state, partial(resume_loader, runs["mix"][-1]))


def changed_loader_states(folder):
    """Runs with exclusions, changes of length, and series that grew."""
    corpus = histories.corpus(60)
    for name, rows in (
        ("excluded", corpus.packed(8)),
        ("lengths", corpus.windows({0: 4, 32: 8}, shuffle_documents=True)),
    ):
        make = partial(ts.Loader, rows, 2, epochs=None, threads=0)
        with make() as loader:
            list(islice(loader, 6))
            loader.exclude([3, 9, 20])
            state = loader.state_dict()
        yield state_seed(folder, name, state, partial(resume_loader, make))
    rows = ts.open_series(FROZEN / "grown-series", memory=1000).windows(2, 2, random_shift=True)
    make = partial(ts.Loader, rows, 3, epochs=None, fields=["future"], threads=0)
    state = json.loads((FROZEN / "grown-series/state.json").read_text())["state"]
    yield state_seed(folder, "grown", state, partial(resume_loader, make))


def stream_states(folder):
    def stream(**options):
        return ts.stream(FROZEN / "text.jsonl", "bytes", 8, shuffle_buffer=5, **options)

    def mix():
        return ts.StreamMix({"a": stream(epochs=None), "b": stream(rows="documents")}, [2, 1])

    def resume(make, state):
        (reader := make()).load_state_dict(state)
        list(islice(reader, 4))
        reader.state_dict()

    for name, make in (("stream", stream), ("mix", mix)):
        list(islice(reader := make(), 7))
        yield state_seed(folder, name, reader.state_dict(), partial(resume, make))


# Mixtures

MIXTURE = """length = 8
[sources.a]
path = "../corpus"
weight = 3
max_epochs = 2.5
split = "train"
validation = 0.25
split_seed = 1
where = ["meta.score >= 2", "meta.lang == 'en'"]
rows = "packed"
pad_id = 0
pad_to_multiple = 2
max_documents = 3
[sources.b]
path = ["../corpus"]
weight = 1
eos_id = 256
vocab_size = 257
rows = "padded"
overflow = "truncate"
min_length = 1
trim_to_multiple = 2
prompt_lengths = [1, 3]
min_completion = 1
[[stages]]
from_tokens = 64
weights = { a = 1, b = 2 }
"""
LENGTHS = """length = 8
temperature = 2.0
[sources.a]
path = "../corpus"
shuffle_documents = true
dtype = "uint16"
reads = "explicit"
loss_mask = false
where = "meta.score != 3.5"
[[stages]]
from_tokens = 64
length = 16
"""


def mixtures(folder):
    def read(path):
        mix = ts.Mix.from_toml(path)
        # Long rows take the memory that the file asks for.
        if all(len(rows) and len(rows[0]) <= 64 for rows in mix.sources.values()):
            with ts.Loader(mix, 2, epochs=None, threads=0) as loader:
                list(islice(loader, 3)), loader.state_dict()

    def read_condition(path):
        where = json.dumps(path.read_bytes().decode(errors="replace"))
        text = f'length = 8\n[sources.a]\npath = "corpus"\nwhere = {where}\n'
        (folder / "where.toml").write_text(text)
        read(folder / "where.toml")

    write_scored(folder / "corpus")
    yield one_file(folder, "mix.toml", MIXTURE.encode(), read)
    yield one_file(folder, "lengths.toml", LENGTHS.encode(), read)
    yield one_file(folder, "number", b"meta.score >= 2", read_condition)
    yield one_file(folder, "text", b'meta.lang == "en"', read_condition)


# Text


def read_text(path, **options):
    list(ts.stream(path, "bytes", 16, rows="documents", shuffle_buffer=0, **options))


def prepare_text(inputs, tokenizer="bytes", **options):
    with tempfile.TemporaryDirectory() as output:
        ts.prepare(inputs, output, tokenizer, workers=1, **options)
        read_corpus(output)


def json_text(folder):
    rows = [{"text": text, "meta": {"text": text, "n": [1, 2.5]}} for text in TEXTS]
    lines = "".join(json.dumps(row) + "\n" for row in rows).encode()
    yield one_file(folder, "a.jsonl", lines, read_text)
    nested = partial(read_text, text_field="meta.text", on_error="skip")
    yield one_file(folder, "nested.jsonl", lines, nested)
    yield one_file(folder, "a.json", json.dumps(rows, indent=1).encode(), read_text)
    yield one_file(folder, "ids.jsonl", b'{"text": [1, 2, 3]}\n{"text": [4]}\n', read_text)


def kept_fields(folder):
    """What only `prepare` reads of a record: metadata, prompts and masks."""
    row = b'{"text": "some text here", "p": "Q", "meta": {"n": 1, "tags": ["a"]}, "score": 0.5}\n'
    read = partial(prepare_text, keep=["meta", "score"], prompt_field="p")
    yield one_file(folder, "kept.jsonl", row * 3, read)
    row = b'{"text": [1, 2, 3, 4], "mask": [0, 1, 1, 1]}\n'
    yield one_file(folder, "masks.jsonl", row * 3, partial(prepare_text, mask_field="mask"))


def conversations(folder):
    """Records of messages, and the templates in whose output we find the assistant's turns."""
    from transformers import PreTrainedTokenizerFast

    model = bpe([*map(chr, range(32, 127)), "\n", "<unk>"], unk_token="<unk>")
    made = write_tokenizer(folder / "tokenizer", model, [added(97, "<s>"), added(98, "</s>")])
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_file=str(made / "tokenizer.json"), bos_token="<s>", eos_token="</s>"
    )
    turn = "{{ m.content }}{{ m.tool_calls | tojson if m.tool_calls }}</s>"
    marked_turn = "{% generation %}" + turn + "{% endgeneration %}"
    messages = [
        {"role": "user", "content": [{"type": "text", "text": "Hi </s>"}]},
        {"role": "assistant", "content": "Wait.", "tool_calls": [{"name": "look"}]},
        {"role": "tool", "content": "sun"},
        {"role": "assistant", "content": "No.", "weight": 0},
        {"role": "assistant", "content": "Sun."},
    ]
    record = json.dumps({"messages": messages, "tools": [{"name": "look"}]}).encode() + b"\n"
    (folder / "a.jsonl").write_bytes(record)

    def read(path, template):
        prepare_text(path, tokenizer, chat="messages", chat_template=template)

    def read_template(path):
        template = path.read_bytes().decode(errors="replace")
        if "{" not in template:  # That is a wrong argument, and so a ValueError.
            raise ts.DataError("no template")
        read(folder / "a.jsonl", template)

    for name, assistant in (("plain", turn), ("marked", marked_turn)):
        template = (
            "{% for m in messages %}<s>{{ m.role }}:{% if m.role == 'assistant' %}"
            + (assistant + "{% else %}" + turn + "{% endif %}{% endfor %}")
            + "{% if add_generation_prompt %}<s>assistant:{% endif %}"
        )
        yield one_file(folder, f"{name}.jsonl", record, partial(read, template=template))
        yield one_file(folder, f"{name}.jinja", template.encode(), read_template)


def appends(folder):
    """What `prepare` reads of a corpus that is there: its recipe, tasks and list of inputs."""

    def read(append):
        # Appending changes the corpus, so it works on a copy.
        copy = shutil.copytree(folder / f"append-{append}", folder / "copy")
        try:
            ts.prepare(inputs[: 1 + append], copy, "bytes", append=append, keep=["n"], workers=1)
        finally:
            shutil.rmtree(copy)

    inputs = [folder / "a.jsonl", folder / "b.jsonl"]
    for path in inputs:
        path.write_text(json.dumps({"text": path.name, "n": 1}) + "\n")
    for append in (False, True):
        ts.prepare(inputs[:1], made := folder / f"append-{append}", "bytes", keep=["n"], workers=1)
        yield Seed(made, partial(read, append), seals.manifest)


def plain_text(folder):
    table = "id,text\r\n" + "".join(f'{n},"{text} ""a"""\r\n' for n, text in enumerate(TEXTS))
    yield one_file(folder, "a.csv", table.encode(), read_text)
    yield one_file(folder, "utf16.csv", table.encode("utf-16"), read_text)
    yield one_file(folder, "a.tsv", b"text\tid\none\t1\ntwo\t2\n", read_text)
    text = "\n\n<end>".join(TEXTS).encode()
    yield one_file(folder, "a.txt", text, partial(read_text, split="paragraph"))
    yield one_file(folder, "marked.txt", text, partial(read_text, marker="<end>"))
    yield one_file(folder, "unnamed", text, partial(read_text, split="line"))


def archives(folder):
    def write_tar(layout, path):
        with tarfile.open(path, "w", format=layout) as archive:
            for name, data in (("é" * 60 + ".txt", b"one"), ("a/b.jsonl", b'{"text": "two"}\n')):
                (member := tarfile.TarInfo(name)).size = len(data)
                archive.addfile(member, io.BytesIO(data))
        path.write_bytes(path.read_bytes()[:4096])  # The rest is padding.

    for name, layout in (("pax.tar", tarfile.PAX_FORMAT), ("gnu.tar", tarfile.GNU_FORMAT)):
        yield one_file(folder, name, partial(write_tar, layout), read_text, reseal=seals.tar)
    header = b"WARC/1.0\r\nWARC-Type: %s\r\nWARC-Target-URI: <a>\r\nContent-Length: 4\r\n\r\n"
    wet = b"".join(header % kind + b"text\r\n\r\n" for kind in (b"warcinfo", *[b"conversion"] * 2))
    yield one_file(folder, "a.warc.wet", wet, read_text)
    for ending in (".gz", ".bz2", ".xz", ".zst"):
        yield one_file(folder, f"a.jsonl{ending}", partial(write_jsonl, texts=TEXTS), read_text)


def text_tables(folder):
    """Parquet and Arrow, whose unpacked sizes we read from their headers."""
    columns = {"id": range(4), "text": TEXTS}
    for codec, version in (("none", "1.0"), ("zstd", "2.0")):
        options = {"compression": codec, "data_page_version": version, "row_group_size": 2}
        write = partial(pq.write_table, pa.table(columns), **options)
        yield one_file(folder, f"{codec}.parquet", write, read_text)
    for codec, stream in ((None, False), ("zstd", False), ("lz4", True)):
        write = partial(write_arrow, columns=columns, compression=codec, stream=stream)
        yield one_file(folder, f"{codec}.arrow", write, read_text)


def parquet_pages(folder):
    """Page headers are read only for a column that may unpack to more than the limit."""
    table = pa.table({"text": [f"{number} " * 100 for number in range(6)]})
    for version, has_dictionary in (("1.0", True), ("1.0", False), ("2.0", False)):
        options = {"data_page_version": version, "use_dictionary": has_dictionary}
        options |= {"compression": "zstd", "data_page_size": 1, "write_batch_size": 2}
        write = partial(pq.write_table, table, **options)
        yield one_file(folder, f"{version}-{has_dictionary}.parquet", write, read_text)


def text_in_parts(folder):
    """Tasks divide a large file at any byte, and together must read what one task would."""

    def texts_in(*parts):
        chunks = (chunk for part in parts for chunk in read_part(part, options, lambda _: None))
        values = (value for chunk in chunks for _, value in chunk.records(options))
        return [value for value in values if isinstance(value, str) and value.strip()]

    def read(path):
        whole, size = texts_in(Part(path)), path.stat().st_size
        for middle in range(1, size, 23) if can_be_parted(path, options) else ():
            assert texts_in(Part(path, 0, middle), Part(path, middle, size)) == whole

    options = TextOptions(split="line")
    lines = "".join(json.dumps({"text": text}) + "\r\n" for text in TEXTS)
    yield one_file(folder, "a.jsonl", lines.encode("utf-8-sig"), read)
    yield one_file(folder, "a.txt", "\n".join(TEXTS).encode(), read)


def spooled_records(folder):
    """`prepare` keeps an iterator's records in a file of its own, and reads them back."""

    def read(path):
        records = []
        for line in path.read_bytes().splitlines():
            with suppress(ValueError, RecursionError):
                records.append(json.loads(line))
        prepare_text(iter(records), keep=["meta"])

    rows = b'{"text": "one", "meta": {"n": 1}}\n{"text": [1, 2], "meta": {"n": 2}}\n"three"\n'
    yield one_file(folder, "a.jsonl", rows, read)


def skipped_text(folder):
    """Documents over the limit, which are passed over without being kept in memory."""
    long, read = "long\n" * 60, partial(read_text, on_error="skip")
    yield one_file(folder, "a.csv", f'id,text\n1,one\n2,"{long}"""\n3,"a,b"\n'.encode(), read)
    marked = f"one<end>{long}<end>two".encode()
    yield one_file(folder, "a.txt", marked, partial(read, marker="<end>"))
    rows = [{"text": "one"}, {"text": long, "n": [[1], {"a": "]"}]}, {"text": "two," * 20}]
    yield one_file(folder, "a.json", json.dumps(rows).encode(), read)
    yield one_file(folder, "a.jsonl", "\n".join(map(json.dumps, rows)).encode(), read)


# Tokenizers


def read_tokenizer(path, **options):
    tokenizer = ts.load_tokenizer(path, **options)
    ids = tokenizer.encode("ab a <s> the naïve</s>")
    backend_of(tokenizer).pieces()
    # A corpus's manifest states the size, and `decode` takes a larger id for a wrong argument.
    tokenizer.decode([number for number in ids if number < tokenizer.vocab_size])


def tokenizer_json(folder):
    for name in ("config", "encoder", "gemma", "untyped"):
        copy = copy_of(FROZEN / "tokenizers-v1" / name, folder)
        yield Seed(copy, partial(read_tokenizer, copy))
    start, end = added(4, "<s>"), added(5, "</s>")
    config = {"bos_token": start, "eos_token": "</s>", "add_bos_token": True}
    model, around = bpe(["a", "b", " ", "ab"], ["a b"]), template([start], [end])
    for name, files in (
        ("listed", {"config": config | {"added_tokens_decoder": {"6": added(6, "<x>", False)}}}),
        ("mapped", {"config": config, "tokens_map": {"pad_token": end}}),
    ):
        made = write_tokenizer(folder / name, model, [start, end], post_processor=around, **files)
        yield Seed(made, partial(read_tokenizer, made))


def vocabularies(folder):
    """Rank files, compact vocabularies, and the tokenizers that corpora store."""

    def read_compact(path):
        # Without the pieces, GPT-2's own tokenizer would be loaded.
        if (vocabulary := ts.load_tokenizer(path)) and json.loads(path.read_bytes()).get(
            "pieces_hex"
        ):
            vocabulary.decode(range(vocabulary.vocab_size))

    write = partial(write_ranks, longer_pieces=[b"ab", b"th", b"the"])
    yield one_file(folder, "a.tiktoken", write, partial(read_tokenizer, pattern=r"\S+|\s+"))
    compact = {"compact_to_gpt2": [-1, -2, -3, -4, 64, 65], "pieces_hex": [*[""] * 4, "61", "62"]}
    yield one_file(folder, "compact.json", json.dumps(compact).encode(), read_compact)
    for name in ("ranks", "config"):
        copy = copy_of(FROZEN / "tokenizers-v1/corpora" / name, folder)
        for path in copy.glob("shard-*"):
            path.unlink()
        yield Seed(copy, partial(read_tokenizer, copy), seals.manifest)


# Listings


def http_listings(folder):
    def read(path):
        names = listing_in(path.read_bytes().decode(errors="replace"), "http://127.0.0.1/a%20b/")
        assert not any(name in ("", ".", "..") or "/" in name for name in names)
        # The parser passes over what it cannot read, so a page with no files is its refusal.
        if not names:
            raise ts.DataError("no files")

    links = ["../", "a.bin?x=1", "sub/", "/a%20b/%C3%A9&amp;.bin", "http://[::1]:80/a", "c&#46;d"]
    page = "".join(f'<a href="{link}">x</a>\n' for link in links)
    yield one_file(folder, "many.html", page.encode(), read)
    yield one_file(folder, "one.html", b"<A HREF='a.bin'>", read)


TARGETS = {
    "token-headers": token_headers,
    "token-indexes": fixtures("megatron", "fairseq", "datatrove", "dolma"),
    "token-sidecars": token_sidecars,
    "mds": mds,
    "litdata": fixtures("litdata"),
    "huggingface": fixtures("hf"),
    "arrow-tokens": arrow_tokens,
    "mask-files": mask_files,
    "prepared": prepared,
    "prepared-appends": appends,
    "large-tokens": with_limits(
        {"INDEX_BYTES_TO_CHECK": 0, "MOST_SHARDS_TO_EXAMINE": 0, "_SAMPLE": 1},
        *(fixtures("megatron", "datatrove", "dolma", "litdata"), mds, prepared),
    ),
    "series-arrow": arrow_series(None),
    "series-compressed": arrow_series("lz4", "zstd"),
    "series-parquet": parquet_series,
    "series-jsonl": json_series,
    "frequencies": frequencies,
    "records": records,
    "records-npz": npz_records,
    "records-attached": attached_records,
    "loader-states": loader_states,
    "changed-loader-states": changed_loader_states,
    "stream-states": stream_states,
    "mixtures": mixtures,
    "text-json": json_text,
    "text-fields": kept_fields,
    "text-chat": conversations,
    "text-plain": plain_text,
    "text-archives": archives,
    "text-tables": text_tables,
    "text-parts": text_in_parts,
    "text-spools": spooled_records,
    "long-values": with_limits({"_LONG_VALUE": 8, "BUFFER_BYTES": 64}, json_text, plain_text),
    "skipped-values": with_limits(
        {"MAX_DOCUMENT_BYTES": 100, "MAX_RECORD_BYTES": 128, "BUFFER_BYTES": 64}
        | {"MAX_CSV_CELLS": 16, "MAX_JSON_VALUES": 16, "_LONG_VALUE": 8},
        skipped_text,
    ),
    "parquet-pages": with_limits({"MAX_DOCUMENT_BYTES": 512, "_USUAL_EXPANSION": 1}, parquet_pages),
    "tokenizer-json": tokenizer_json,
    "vocabularies": vocabularies,
    "http-listings": http_listings,
    "http-answers": http_answers,
    "prepare-progress": prepare_progress,
    "cache-files": cache_files,
}
