"""Bad arguments to torchshards._C raise, and never crash or hang.

For a longer search, run this file in an empty folder, with a number of seeds.
"""

import mmap
import os
import random
import resource
import signal
import subprocess
import sys
from contextlib import suppress
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from torchshards import _C

EDGES = [0, 1, 2, 3, 7, 2**24, 2**31 - 1, 2**31, 2**32 - 1, 2**32, 2**63 - 1, 2**63, 2**64 - 1]
NEVER_NUMBERS = [-(2**63) - 1, 2**64, "1", None]
ODD = [-1, 0.5, float("nan"), True, b"", b"\0\xff", "\udc80", [], [None], [[1]], (), {}, len]
ODD += [np.zeros(0), np.array(3), np.full((2, 2), -1), np.arange(8)[::-2], np.array(["a"])]
ODD += [np.array([np.nan, np.inf]), np.array([None]), np.broadcast_to(np.uint8(1), 4096)]
NONSENSE = object()
FIELDS = [name for name, *_ in _C.token_fields()]


PACK, SPLIT = (
    _C.RowRule(10, overflow, 0, 1, 10) for overflow in (_C.Overflow.pack, _C.Overflow.split)
)


def plan_of(corpus, rule):
    plan = bytearray()
    _C.write_row_plan(corpus, rule, plan.extend)
    return _C.File.in_memory(b"plan", np.frombuffer(plan, np.uint8))


def planned(corpus, rule, prompt=None):
    prompt = prompt or _C.Prompt(0, 0, 1, False)
    return _C.planned_rows(corpus, rule, plan_of(corpus, rule), 0, 0, prompt, False, True)


def samples():
    """One good object of each kind."""
    Path("tokens.bin").write_bytes(bytes(range(200)))
    s = SimpleNamespace(identity=_C.identify(b"tokens.bin", 2), prompt=_C.Prompt(1, 3, 1, True))
    s.file = _C.File.in_memory(b"tokens", np.arange(100, dtype=np.uint16) % 9)
    s.ends = _C.File.in_memory(b"ends", np.array([3, 3, 40, 100], np.uint64))
    # Lengths, starts and the document table of two sequences.
    s.tables = _C.File.in_memory(b"idx", np.array([40 | 60 << 32, 0, 80, 0, 1, 2], np.uint64))
    s.index = _C.Index.of_ends(s.ends)
    s.shard = _C.Shard(s.file, 2, False, [0], [100], s.index, 32)
    s.corpus = _C.Corpus([s.shard], 8, False)
    s.bare = _C.Corpus([_C.Shard(s.file, 2, False, [0], [100], None, 32)], 8, False)
    s.rows, s.packed = _C.windows(s.corpus, 10, 0, False), planned(s.corpus, PACK)
    s.known = _C.KnownFile(b"tokens.bin", s.identity)
    s.plan = plan_of(s.corpus, PACK)
    s.checksums = _C.File.in_memory(
        b"sums", np.frombuffer(_C.block_checksums([s.file.read(0, 200)]), np.uint8)
    )
    s.blocks, s.order = s.rows.blocks(), _C.Order(10, _C.Shuffle.feistel, 0)
    s.interleave = _C.Interleave([3, 1])
    s.stretch = _C.MixtureInterval(0, 99, s.interleave, [0, 1], [0, 5], "")
    s.mixture = _C.Mixture([s.order, s.order], [s.stretch])
    s.steps = _C.Steps(10, 4, _C.Remainder.carry_over, [0, 0, 0])
    s.schedule = _C.Schedule(s.order, s.steps, 1, 2)
    s.sources = _C.Sources([s.rows, s.packed])
    s.shuffled = _C.Sources([_C.shuffled_windows(s.corpus, 10, 0, 4), s.packed])
    s.request = _C.token_request(s.sources, FIELDS, 2, True, 0, 0, False, False)
    s.narrow = _C.token_request(s.sources, FIELDS, 2, True, 0, 0, True, False)
    s.fetcher = _C.Fetcher(s.sources)
    s.selected = _C.select_ranges(s.corpus, [3, 0, 3], None, True)
    s.search = _C.Search.for_ids([3, 4], 1)
    return s


def conversions_for(request):
    return [(np.dtype(dtype or "u1"), np.copy) for dtype in request.outputs().values()]


def good_calls(s):
    """Each function, with arguments that work."""
    slots = [np.zeros(s.request.usual_step_bytes, np.uint8) for _ in range(2)]
    descriptor = os.open("tokens.bin", os.O_RDONLY)

    def masked_shard(*mask):
        shard = _C.Shard(s.file, 2, False, [0], [100], s.index, 32)
        shard.add_loss_mask(*mask)
        return shard

    return [
        (_C.Order, 10, _C.Shuffle.affine, 1, 2),
        (_C.Order, s.blocks, 2, 1, 2),
        (_C.Order.of_documents, 100, 10, 2, 3, 1, [(7, 3)], False, 1, 2),
        (s.order.rows, 1, 2, 3),
        (s.order.key, 1),
        (_C.Interleave, [3, 1]),
        (s.interleave.counts, 9),
        (s.interleave.longest_within, [4, 4], 99),
        (_C.MixtureInterval, 0, 99, s.interleave, [0, 1], [0, 5], ""),
        (_C.Mixture, [s.order, s.order], [s.stretch]),
        (s.mixture.draw, 2, 3),
        *[
            (_C.Steps, 10, 4, remainder, [0, 2, 2])
            for remainder in _C.Remainder.__members__.values()
        ],
        (s.steps.start_of, 3),
        (s.steps.after, 3),
        (_C.Schedule, s.order, s.steps, 1, 2),
        (_C.Schedule, s.mixture, s.steps, 1, 2, _C.Assign.locality, 2, 1),
        (_C.set_simd_level, _C.simd_level()),
        (_C.identify, b"tokens.bin", 2),
        (_C.hold_open, descriptor),
        (_C.probe_offsets, 10_000, 2),
        (_C.sample_of, 9, [b"123456789"]),
        (_C.set_mapping_budget, 5),
        (_C.KnownFile, b"tokens.bin", 200),
        (s.known.sample, 2),
        *[(_C.File, s.known, True, reads) for reads in _C.Reads.__members__.values()],
        (s.file.read, 10, 10),
        (_C.File.pinned, b"tokens.bin"),
        (s.file.checked, 200, s.checksums, 0, _C.CheckedBlocks.once, "", "Restore it."),
        (_C.Index.of_some_ends, s.ends, 1, 3),
        (s.bare.write_ends, 0, len),
        (_C.File.in_memory, b"name", np.arange(100, dtype=np.uint16)),
        (_C.File.remote, b"name", b"piece-", 200, 64, 8, 0),
        (_C.Index.of_ends, s.ends),
        (_C.Index.listed, b"name", [3, 100]),
        (_C.Index.of_sequences, s.tables, 2, 2, 0, 8, 24, 2),
        (_C.Shard, s.file, 2, True, [0, 90], [40, 50], _C.Index.listed(b"name", [9, 90]), 32),
        (_C.Corpus, [s.shard, s.shard], 8, True),
        (s.corpus.place_of, 5),
        (s.corpus.document_at, 5),
        (s.corpus.tokens, 5, 5),
        (s.corpus.document_starts, 1, 2),
        (s.bare.with_indexes, [s.index]),
        (_C.select_ranges, s.corpus, [0, 2], [1, 2], False),
        (_C.select_mask, s.corpus, np.array([True, False, True, True])),
        (_C.selection_hash, s.selected),
        (_C.stored_numbers, s.selected, 1, 2),
        (_C.Search.for_ids, [3, 4], 1),
        (_C.Search.for_bytes, b"bc", [b"a", b"b", b"", b"cd"]),
        (s.search.run, s.corpus, 1, 3),
        (_C.draws_holding, s.rows, s.order, s.corpus, 2, 0, 30),
        (_C.count_untrained, s.corpus, 1, 2),
        (_C.documents_in, s.corpus, [(5, 50)]),
        (_C.Exclusions, s.corpus, [0, 2]),
        (masked_shard, s.file, 1, False, [0], [100]),
        (s.steps.step_of, 3),
        (_C.Prompt, 1, 3, 1, True),
        (_C.shuffled_windows, s.bare, 10, 0, 4),
        (_C.windows, s.corpus, 10, 0, True),
        (_C.RowRule, 10, _C.Overflow.truncate, 2, 5, 3),
        (_C.planned_rows, s.corpus, PACK, s.plan, 0, 4, s.prompt, True, False),
        (_C.Sources, [s.rows, s.packed], [99, 99], 10),
        (s.sources.rows_of_step, s.schedule, 3),
        (s.sources.narrow_bytes, 1, 5, 5),
        (_C.token_request, s.sources, ["input_ids", "cu_seqlens"], 2, True, 30, 0, False, False),
        (_C.Pipeline, s.request, s.schedule, 1, [None, None], conversions_for(s.request)),
        *[(_C.Pipeline, request, s.schedule, 1, slots, []) for request in (s.request, s.narrow)],
        (_C.Fetcher, s.sources),
        (s.fetcher.fetch, [0, 1], [9, 9], [5, 5]),
    ]


def uses_of(made, s):
    """What takes an object further, since a bad argument may do its harm only when it is read."""
    match made:
        case _C.File():
            return [lambda: _C.Shard(made, 2, False, [0], [100], None, 32)]
        case _C.Index():
            return [lambda: s.bare.with_indexes([made])]
        case _C.Shard():
            return [lambda: _C.Corpus([made], 8, False)]
        case _C.Corpus():
            return [
                lambda: made.tokens(0, made.num_tokens),
                lambda: made.document_at(made.num_tokens // 2),
                lambda: _C.windows(made, 10, 0, False),
                lambda: _C.shuffled_windows(made, 10, 0, 4),
                lambda: planned(_C.select_ranges(made.indexed(), [1], [1], False), PACK),
                lambda: planned(made.indexed(), SPLIT, s.prompt),
            ]
        case _C.Search():
            return [lambda: made.run(s.corpus, 0, 4)]
        case _C.Exclusions():
            return [lambda: _C.token_request(s.sources, FIELDS, 2, 1, 0, 0, 0, 0, [made, None])]
        case _C.Prompt():
            return [lambda: planned(s.corpus, SPLIT, made)]
        case _C.RowRule():
            return [lambda: planned(s.corpus, made)]
        case _C.KnownFile():
            return [lambda: _C.File(made, True, _C.Reads.explicit)]
        case _C.Rows():
            return [lambda: _C.Sources([made]), lambda: _C.Order(made.blocks(), 2, 0, 0)]
        case _C.Sources():
            return [
                lambda: _C.Fetcher(made),
                lambda: _C.token_request(made, FIELDS, 2, 1, 0, 0, 0, 0),
            ]
        case _C.Fetcher():
            return [lambda: made.fetch([0], [0], [5])]
        case _C.Request():
            steps = _C.Steps(2, 2, _C.Remainder.carry_over, [0, 0, 0])
            schedule = _C.Schedule(_C.Order(2, _C.Shuffle.none, 0), steps, 0, 1)
            return [lambda: _C.Pipeline(made, schedule, 0, [None], conversions_for(made))]
        case _C.Order():
            return [
                lambda: made.rows(1, 0, 1),
                lambda: _C.Mixture([made, made], [s.stretch]),
                lambda: _C.Schedule(made, s.steps, 0, 1),
            ]
        case _C.Interleave():
            return [lambda: _C.MixtureInterval(0, 99, made, [0, 1], [0, 5], "")]
        case _C.MixtureInterval():
            return [lambda: _C.Mixture([s.order, s.order], [made])]
        case _C.Mixture():
            return [lambda: _C.Schedule(made, s.steps, 0, 1)]
        case _C.Steps():
            return [lambda: made.after(3), lambda: _C.Schedule(s.mixture, made, 0, 2)]
        case _C.Schedule():
            return [partial(s.shuffled.rows_of_step, made, step) for step in (0, 2**61)]
        case _C.Pipeline():
            moves = [partial(made.move_to, np.zeros(size, np.uint8)) for size in (16, 1 << 16)]
            taking = [made.release, made.take, *moves, made.take, made.take, made.release]
            return [made.next, made.next, *moves, *taking, made.close, made.next]
    return []


def use(made, s):
    for further in uses_of(made, s):
        with suppress(Exception):
            use(further(), s)


def variants(good, s):
    """What could be passed in place of `good`."""
    found = [*EDGES, *NEVER_NUMBERS, *ODD, *vars(s).values()]
    if isinstance(good, list) and good:
        found += [good[:-1], good * 2, *([*good[:-1], last] for last in variants(good[-1], s))]
    if isinstance(good, np.ndarray):
        found += [good[1:], good[:-1], np.frombuffer(good.tobytes(), good.dtype)]
        found += [good.astype(object)]
    if isinstance(good, _C.Shuffle | _C.Remainder):
        found += [type(good)(number) for number in (-1, 3, 4)]
    return found


def cases_of(good, s, seeds):
    """Changes to the arguments, by place: every single one, and then seeded pairs and triples."""
    choices = [variants(argument, s) for argument in good]
    yield from ({place: bad} for place, each in enumerate(choices) for bad in [NONSENSE, *each])
    for seed in range(seeds if len(good) > 1 else 0):
        dice = random.Random(seed)
        yield {
            place: dice.choice(EDGES if type(good[place]) is int else choices[place])
            for place in dice.choices(range(len(good)), k=3)
        }


def must_raise(function, good, bad):
    optional = function is _C.Corpus and bad is None
    is_no_number = any(bad is each for each in NEVER_NUMBERS) and not optional
    return bad is NONSENSE or (type(good) is int and is_no_number)


def try_case(function, good, changes, s):
    try:
        made = function(*(changes.get(place, argument) for place, argument in enumerate(good)))
    except Exception:
        assert changes, "the good arguments were refused"
        return
    assert not any(must_raise(function, good[place], bad) for place, bad in changes.items())
    if function is not _C.File.remote:  # a read would wait for a piece that nobody fetches
        use(made, s)


def faults_in(cases):
    """Runs them in a child, and after each death goes on in another."""
    reached = memoryview(mmap.mmap(-1, 8)).cast("Q")
    while reached[0] < len(cases):
        if (child := os.fork()) == 0:
            try:
                while reached[0] < len(cases):
                    signal.alarm(20)
                    cases[reached[0]]()
                    reached[0] += 1
            finally:
                os._exit(0)
        status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        if status or reached[0] < len(cases):
            yield reached[0], signal.Signals(-status).name if status < 0 else "wrong outcome"
            reached[0] += 1


def search(seeds):
    # Huge counts of rows or threads must fail here, and not take the machine's memory.
    in_use = int(Path("/proc/self/statm").read_text().split()[0]) * mmap.PAGESIZE
    resource.setrlimit(resource.RLIMIT_AS, (in_use + 2**27,) * 2)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    s, total = samples(), 0
    for function, *good in good_calls(s):
        cases = [{}, *cases_of(good, s, seeds)]
        for number, fault in faults_in([partial(try_case, function, good, c, s) for c in cases]):
            changes = " ".join(repr(cases[number]).split())[:200]
            print(f"{fault}: {function.__name__} with {changes}", flush=True)
        total += len(cases)
    print(f"{total} cases")


@pytest.mark.slow
def test_bad_arguments_raise_and_never_crash(tmp_path):
    command = [sys.executable, "-W", "ignore", __file__, "100"]
    result = subprocess.run(command, capture_output=True, text=True, timeout=300, cwd=tmp_path)
    assert result.returncode == 0, result.stderr
    *faults, total = result.stdout.splitlines()
    assert faults == [] and int(total.split()[0]) > 10_000


if __name__ == "__main__":
    search(int(sys.argv[1]))
