"""assign= changes which rank gets which of a step's rows, and nothing else."""

import itertools

import numpy as np
import pytest

import torchshards as ts

from support import write_tokens

EOS = 0
FIELDS = ["input_ids", "row_ids", "source_ids", "cu_seqlens"]


def counting_documents(lengths, first=1):
    """Every token is its own position, so a batch says where it came from."""
    return np.split(np.arange(first, first + sum(lengths)), np.cumsum(lengths)[:-1])


def skewed_lengths(seed, count=300):
    return 1 + np.random.default_rng(seed).lognormal(2, 1.2, count).astype(int)


def job(rows, batch_size, ranks, **options):
    return [
        ts.Loader(rows, batch_size, rank=rank, world_size=ranks, threads=0, **options)
        for rank in range(ranks)
    ]


def steps_of(loaders, count=None):
    return itertools.islice(zip(*loaders, strict=True), count)


def rows_in(step):
    columns = [[batch[name].tolist() for name in FIELDS[:3]] for batch in step]
    return sorted(row for of_rank in columns for row in zip(*of_rank, strict=True))


def make_rows(kind):
    web, code = (ts.from_tokens(counting_documents(skewed_lengths(n), 10**4 * n)) for n in (1, 2))
    if kind == "mix":
        return ts.Mix({"web": web.packed(32), "code": code.windows(32, shuffle_documents=True)})
    if kind == "shuffled documents":
        return web.windows(32, shuffle_documents=True)
    return getattr(web, kind)(32)


@pytest.mark.parametrize("assign", ["locality", "cost"])
@pytest.mark.parametrize("kind", ["windows", "padded", "packed", "shuffled documents", "mix"])
def test_each_step_has_the_same_rows_and_state(kind, assign):
    rows, generator = make_rows(kind), np.random.default_rng(len(kind))
    for shuffle, options in zip(
        (True, "block", False), ({"drop_last": False}, {"epochs": None}, {"epochs": 2}), strict=True
    ):
        batch_size, ranks = generator.integers(2, 6, 2).tolist()
        options |= {"shuffle": shuffle, "fields": FIELDS}
        usual, assigned = (
            job(rows, batch_size, ranks, assign=a, **options) for a in ("position", assign)
        )
        for expected, step in zip(steps_of(usual, 80), steps_of(assigned, 80), strict=True):
            assert rows_in(step) == rows_in(expected)
        assert assigned[-1].state_dict() == usual[0].state_dict()


def test_a_run_resumes_on_other_ranks_with_another_assignment():
    rows = make_rows("mix")
    expected = list(map(rows_in, steps_of(job(rows, 12, 1, fields=FIELDS), 9)))
    found, state = [], None
    for assign, ranks in (("locality", 4), ("cost", 3), ("position", 2)):
        loaders = job(rows, 12 // ranks, ranks, assign=assign, fields=FIELDS)
        for loader in loaders if state else ():
            loader.load_state_dict(state)
        found += map(rows_in, steps_of(loaders, 3))
        state = loaders[0].state_dict()
    assert found == expected


@pytest.mark.parametrize("assign", ["locality", "cost"])
def test_ranks_agree_whatever_order_they_list_their_sources_in(assign):
    corpora = {name: ts.from_tokens([range(n, n + 400)]) for name, n in (("a", 0), ("b", 1000))}
    mixes = [ts.Mix({name: corpora[name].windows(4) for name in names}) for names in ("ab", "ba")]
    loaders = [ts.Loader(mixes[r], 5, rank=r, world_size=2, assign=assign) for r in range(2)]
    firsts = [int(row[0]) for step in steps_of(loaders) for b in step for row in b["input_ids"]]
    assert sorted(firsts) == [*range(0, 400, 4), *range(1000, 1400, 4)]


@pytest.mark.parametrize(
    ("shuffle_documents", "shuffle", "most_copies"), [(True, True, 1.3), (False, "block", 2)]
)
def test_each_machine_keeps_to_its_share(shuffle_documents, shuffle, most_copies, monkeypatch):
    monkeypatch.setattr("torchshards.tokens.row_kinds.ShuffledWindows.strip_tokens", 2**11)
    corpus = ts.from_tokens(np.arange(2**21, dtype=np.uint32).reshape(-1, 2**9))
    rows = corpus.windows(16, shuffle_documents=shuffle_documents)

    def copies(assign):
        """How many of 8 machines touch each range of 2,048 tokens, on average."""
        loaders = job(rows, 256, 8, shuffle=shuffle, assign=assign, fields=["input_ids"])
        touched = np.zeros((8, 2**10), bool)
        for step in steps_of(loaders):
            for machine, batch in enumerate(step):
                touched[machine, batch["input_ids"].numpy().ravel() >> 11] = True
        return touched.sum(0).mean()

    assert copies("locality") < most_copies
    assert copies("position") > (1.9 if shuffle_documents else 7)


def attention_work(batch):
    return int((batch["cu_seqlens"].diff().long() ** 2).sum())


@pytest.mark.parametrize("kind", ["windows", "packed", "padded", "shuffled documents"])
def test_two_rows_a_rank_are_paired_as_well_as_they_can_be(kind):
    """The best pairing puts the costliest row with the cheapest, and so on inwards."""
    rows = make_rows(kind)
    singles, pairs = job(rows, 1, 8, fields=FIELDS), job(rows, 2, 4, assign="cost", fields=FIELDS)
    for alone, paired in zip(steps_of(singles), steps_of(pairs), strict=True):
        costs = sorted(map(attention_work, alone))
        assert max(map(attention_work, paired)) == max(np.add(costs, costs[::-1]))


@pytest.mark.parametrize("shuffle_documents", [False, True])
def test_costs_of_files_with_no_index_are_those_of_their_documents(tmp_path, shuffle_documents):
    documents = [np.append(each, EOS) for each in counting_documents(skewed_lengths(3))]
    bare = ts.open(write_tokens(tmp_path / "a.bin", np.concatenate(documents)), eos_id=EOS)
    found, expected = (
        [
            [batch["input_ids"].tolist() for batch in step]
            for step in steps_of(job(rows, 3, 2, assign="cost"))
        ]
        for corpus in (bare, ts.from_tokens(documents, eos_id=EOS))
        for rows in [corpus.windows(32, shuffle_documents=shuffle_documents)]
    )
    assert found == expected and len(found) > 10


def test_what_cannot_be_assigned_says_why(tmp_path):
    bare = ts.open(write_tokens(tmp_path / "a.bin", range(100))).windows(4)
    with pytest.raises(ValueError, match="assign must be"):
        ts.Loader(bare, 2, assign="nearest")
    with pytest.raises(ts.DataError, match="Pass eos_id="):
        ts.Loader(bare, 2, assign="cost")
    ts.write_series(tmp_path / "series", (np.arange(8) for _ in range(4)))
    with pytest.raises(ValueError, match="only for tokens"):
        ts.Loader(ts.open_series(tmp_path / "series").padded(8), 2, assign="cost")
