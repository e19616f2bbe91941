"""Long runs that exit with an error if a row is lost or repeated, or if a resource leaks.

python benchmarks/soak.py kills      # SIGKILL and resume, with every row accounted for
python benchmarks/soak.py lengths    # the same with other lengths and exclusions, for every token
python benchmarks/soak.py steps      # one loader, ten million steps
python benchmarks/soak.py loaders    # thousands of corpora and loaders, opened and dropped
"""

import argparse
import ctypes
import json
import multiprocessing
import os
import random
import re
import signal
import sys
import tempfile
import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import islice, pairwise
from multiprocessing.synchronize import Barrier
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

import torchshards as ts
from torchshards import Loader, Mix

LENGTH, PAD, EOS, IGNORED = 16, 0, 0, -100
KINDS = ("windows", "padded", "packed")
SHUFFLED_KINDS = ("indexed", "bare", "small")
FIELDS = ("source_ids", "row_ids", "input_ids", "targets")
# Three sources are two levels of half a row each, and that at both ends of a stretch.
DRIFT = 2
PATIENCE = 60  # seconds
FORK = multiprocessing.get_context("fork")
LIBC, M_ARENA_MAX = ctypes.CDLL(None), -8


class Failure(Exception):
    pass


def require(condition: object, message: str) -> None:
    if not condition:
        raise Failure(message)


class Source:
    """Writes ids that all differ, and accounts for rows by their content alone.

    A piece is what the manual says stays together: a window, a document cut to a row, or a packed
    document's full row or remainder. An epoch is every piece once.
    """

    def __init__(self, folder: Path, kind: str, documents: int, seed: int) -> None:
        self.kind, self.epochs, self.rows = kind, 0, 0
        self.pieces: dict[int, int] = {}  # first id: length
        self.file_ends: set[int] = set()
        lengths = np.random.default_rng([seed, KINDS.index(kind)]).integers(1, 40, documents)
        starts = (np.append(0, np.cumsum(lengths)) + (KINDS.index(kind) << 28) + 1).tolist()
        if kind == "windows":
            self._write_files(folder / kind, starts[0], lengths[:5] * documents // 5)
        else:
            self._write_documents(folder / kind, starts)
        self.numbers = {first: number for number, first in enumerate(self.pieces)}
        self.left = set(self.pieces)
        self.contents: dict[int, list[int]] = {}

    def _write_files(self, folder: Path, first: int, sizes: NDArray[np.int64]) -> None:
        folder.mkdir()
        for number, size in enumerate((sizes // LENGTH * LENGTH + LENGTH).tolist()):
            np.arange(first, first + size, dtype=np.uint32).tofile(folder / f"{number}.bin")
            self.pieces |= dict.fromkeys(range(first, first + size, LENGTH), LENGTH)
            self.file_ends.add(first := first + size)

    def _write_documents(self, folder: Path, starts: list[int]) -> None:
        documents = (np.arange(start, end) for start, end in pairwise(starts))
        shard_size = (starts[-1] - starts[0]) * 2 // 3
        ts.prepare(documents, folder, None, dtype="uint32", shard_size=shard_size, workers=1)
        for start, end in pairwise(starts):
            for first in range(start, end, LENGTH) if self.kind == "packed" else [start]:
                self.pieces[first] = min(LENGTH, end - first)

    def account(self, row_id: int, row: NDArray[np.int64], row_targets: NDArray[np.int64]) -> None:
        ids, targets = row.tolist(), row_targets.tolist()
        name, firsts, true_ids = f"{self.kind} row {row_id}", [], []
        while len(true_ids) < LENGTH and (first := ids[len(true_ids)]) in self.pieces:
            firsts.append(first)
            true_ids += range(first, first + self.pieces[first])
        padding = LENGTH - len(true_ids)
        require(firsts and ids == true_ids + [PAD] * padding, f"{name} has wrong ids: {ids}")
        runs_on = self.kind == "windows" and ids[-1] + 1 not in self.file_ends
        true_targets = true_ids[1:] + [ids[-1] + 1 if runs_on else IGNORED] + [IGNORED] * padding
        require(targets == true_targets, f"{name} has wrong targets: {targets}")
        if self.kind == "packed":
            require(self.contents.setdefault(row_id, firsts) == firsts, f"{name} has changed")
        else:
            require([self.numbers[first] for first in firsts] == [row_id], f"{name} is another")
        for first in firsts:
            require(first in self.left, f"{name} came again, with {len(self.left)} still to come")
            self.left.remove(first)
        self.rows += 1
        if not self.left:
            self.epochs, self.left = self.epochs + 1, set(self.pieces)


def write_sources(folder: Path, documents: Sequence[int], seed: int) -> list[Source]:
    return [Source(folder, kind, count, seed) for kind, count in zip(KINDS, documents, strict=True)]


class ShuffledSource:
    """Writes ids that all differ, and accounts for each token. Rows may be of any length.

    An epoch ends when it has too few tokens left for a row. Padding has the end-of-text id, so that
    is the one id that is not counted.
    """

    def __init__(self, folder: Path, kind: str, tokens: int, seed: int) -> None:
        self.kind, self.epochs, self.rows, self.tokens, self.left_out = kind, 0, 0, 0, 0
        ends = np.cumsum(np.random.default_rng([seed, tokens]).integers(2, 600, tokens // 300))
        self.ids = np.arange(1, ends[-1] + 1, dtype=np.uint32)
        self.ids[ends - 1] = EOS
        if kind == "indexed":
            ts.prepare(iter(np.split(self.ids, ends[:-1])), folder / kind, None, dtype="uint32")
        else:
            (folder / kind).mkdir()
            for number, part in enumerate(np.array_split(self.ids, 3)):
                part.tofile(folder / kind / f"{number}.bin")
            ends = np.union1d(ends, np.cumsum(list(map(len, np.array_split(self.ids, 3)))))
        self.starts = np.append(0, ends)  # of its documents, which never span two files
        self.is_excluded, self.exclusions = np.zeros(len(self.ids) + 1, bool), 0
        self._begin_epoch()

    def _begin_epoch(self) -> None:
        self.counts_left, self.left = (
            np.bincount(self.ids, minlength=len(self.ids) + 1),
            len(self.ids),
        )
        self.counts_left[EOS] = 0

    def exclude(self, numbers: Sequence[int]) -> None:
        for number in numbers:
            self.is_excluded[self.ids[self.starts[number] : self.starts[number + 1]]] = True
        self.exclusions += len(numbers)

    def account(self, row_id: int, ids: NDArray[np.int64], targets: NDArray[np.int64]) -> None:
        name = f"{self.kind} row {row_id}"
        self._end_epoch_if_short_of(len(ids))
        counted = ids[ids != EOS]
        np.subtract.at(self.counts_left, counted, 1)
        require(
            (self.counts_left[counted] >= 0).all(), f"{name} came again, with {self.left} to come"
        )
        require(not self.is_excluded[counted].any(), f"{name} has an excluded document")
        may_be_padding = (ids == EOS) & (self.exclusions > 0)
        is_masked = (targets[:-1] == IGNORED) & (may_be_padding[:-1] | may_be_padding[1:])
        require(((targets[:-1] == ids[1:]) | is_masked).all(), f"{name} has wrong targets")
        self.rows, self.tokens, self.left = (
            self.rows + 1,
            self.tokens + len(ids),
            self.left - len(ids),
        )
        self._end_epoch_if_short_of(len(ids))

    def _end_epoch_if_short_of(self, length: int) -> None:
        if self.left < length:
            lost = int(self.counts_left[~self.is_excluded].sum()) - self.left
            require(lost <= 0, f"an epoch of {self.kind} lost {lost} tokens")
            self.epochs, self.left_out = self.epochs + 1, max(self.left_out, self.left)
            self._begin_epoch()


def open_shuffled_mix(folder: Path, weights: Sequence[int], length: int) -> Mix:
    corpora = {kind: ts.open(folder / kind, dtype="uint32", eos_id=EOS) for kind in SHUFFLED_KINDS}
    return Mix({k: c.windows(length, shuffle_documents=True) for k, c in corpora.items()}, weights)


def open_mix(folder: Path, weights: Sequence[int]) -> Mix:
    rows = {
        "windows": ts.open(folder / "windows", dtype="uint32", eos_id=2).windows(LENGTH),
        "padded": ts.open(folder / "padded").padded(LENGTH, pad_id=PAD),
        "packed": ts.open(folder / "packed").packed(LENGTH, pad_id=PAD),
    }
    return Mix(rows, weights)


@dataclass(frozen=True)
class Job:
    """The ranks that run from one start to the next kill."""

    folder: Path
    number: int
    options: dict[str, Any]  # the same for every job of a run
    world_size: int
    batch_size: int
    threads: int
    weights: Sequence[int]
    checkpoint_every: int
    steps: int | None = None
    late: bool = False
    shuffled_length: int | None = None  # None for the fixed kinds of rows
    exclusions: Sequence[Sequence[int]] = ()  # the documents that it adds, for each shuffled source

    @property
    def length(self) -> int:
        return self.shuffled_length or LENGTH

    def log(self, rank: int) -> Path:
        return self.folder / f"rank-{rank}.log"

    def checkpoint(self) -> dict[str, Any]:
        path = self.folder / "checkpoint.json"
        return json.loads(path.read_text()) if path.exists() else {}

    def committed_steps(self) -> int:
        checkpoint = self.checkpoint()
        return checkpoint["steps"] if checkpoint.get("job") == self.number else 0

    def train(self, rank: int, barrier: Barrier) -> None:
        parent = os.getppid()
        place = {"rank": rank, "world_size": self.world_size, "threads": self.threads}
        if self.shuffled_length:
            mix = open_shuffled_mix(self.folder, self.weights, self.shuffled_length)
        else:
            mix = open_mix(self.folder, self.weights)
        loader = Loader(mix, self.batch_size, epochs=None, fields=FIELDS, **place, **self.options)
        if checkpoint := self.checkpoint():
            loader.load_state_dict(checkpoint["state"])
        for kind, numbers in zip(SHUFFLED_KINDS, self.exclusions, strict=False):
            if numbers:
                loader.exclude(numbers, kind)
        if self.late:
            loader.seek(loader.step + 1)
        with self.log(rank).open("wb", buffering=0) as log:
            for steps, batch in enumerate(islice(loader, self.steps), 1):
                log.write(np.column_stack([batch[field].numpy() for field in FIELDS]).tobytes())
                if steps % self.checkpoint_every:
                    continue
                if os.getppid() != parent:
                    return  # nobody is left to kill this rank
                # Whichever rank gets the 0 saves, since states are said to be equal on all.
                if barrier.wait(PATIENCE) == 0:
                    saved = {"job": self.number, "steps": steps, "state": loader.state_dict()}
                    (self.folder / "checkpoint.part").write_text(json.dumps(saved))
                    (self.folder / "checkpoint.part").replace(self.folder / "checkpoint.json")

    def run(self, dice: random.Random) -> None:
        """Until its steps are done, or if it has no end, until a random moment."""
        barrier = FORK.Barrier(self.world_size)
        ranks = [FORK.Process(target=self.train, args=(r, barrier)) for r in range(self.world_size)]
        started = []
        try:
            for rank in ranks:
                rank.start()
                started.append(rank)
            if self.steps:
                wait_until("the ranks to end", lambda: not any(rank.is_alive() for rank in ranks))
            elif dice.random() < 0.8:  # the others may die while they open files or load the state
                wait_until(
                    "a checkpoint",
                    lambda: self.committed_steps() or not all(r.is_alive() for r in ranks),
                )
            time.sleep(dice.uniform(0, 0.02))
        finally:
            for rank in dice.sample(started, len(started)):
                rank.kill()
                rank.join()  # meanwhile the others run on, and may still save
        statuses = {rank.exitcode for rank in ranks}
        require(statuses == {0 if self.steps else -signal.SIGKILL}, f"ranks ended with {statuses}")

    def committed_rows(self) -> NDArray[np.int64]:
        """In the order of the run: by step, then by rank."""
        shape = (self.committed_steps(), self.batch_size, 2 + 2 * self.length)
        if not shape[0]:
            return np.empty((0, shape[2]), np.int64)
        logs = [np.fromfile(self.log(r), np.int64, np.prod(shape)) for r in range(self.world_size)]
        return np.stack([log.reshape(shape) for log in logs], axis=1).reshape(-1, shape[2])


def wait_until(what: str, condition: Callable[[], object]) -> None:
    deadline = time.monotonic() + PATIENCE
    while not condition():
        require(time.monotonic() < deadline, f"waited {PATIENCE} seconds for {what}")
        time.sleep(0.002)


def account(job: Job, sources: Sequence[Source | ShuffledSource]) -> float:
    """Gives how far any source got from its share, in rows."""
    rows = job.committed_rows()
    require(np.isin(rows[:, 0], np.flatnonzero(job.weights)).all(), "a source with no weight")
    for row in rows:
        sources[row[0]].account(int(row[1]), *row[2:].reshape(2, job.length))
    counts = np.cumsum(rows[:, :1] == np.arange(len(sources)), axis=0)
    shares = np.outer(np.arange(1, len(rows) + 1), job.weights) / sum(job.weights)
    drift = float(np.abs(counts - shares).max(initial=0))
    require(drift <= DRIFT, f"a source was {drift:.1f} rows off its share of {job.weights}")
    return drift


def random_job(
    folder: Path, number: int, options: dict[str, Any], dice: random.Random, weights: Sequence[int]
) -> Job:
    """It keeps the weights of the job before it three times in ten."""
    if dice.random() < 0.7:
        weights = dice.sample([dice.randint(1, 9), dice.randint(0, 9), dice.randint(0, 99)], 3)
    shape = dice.randint(1, 4), dice.randint(1, 24), dice.randint(0, 3)
    return Job(folder, number, options, *shape, weights, checkpoint_every=dice.randint(1, 12))


def kill_and_resume(folder: Path, shuffle: bool | str, arguments: argparse.Namespace) -> None:
    dice, size = random.Random(f"{arguments.seed} {shuffle}"), arguments.documents
    sources = write_sources(folder, [size // 4, size // 16, size], arguments.seed)
    window = 3 * size if shuffle == "block" else None  # narrower than the larger sources
    options = {"shuffle": shuffle, "shuffle_window": window, "seed": arguments.seed}
    drift, killed, steps, fruitless, weights = 0.0, 0, 0, 0, [1, 1, 1]
    for number in range(arguments.kills):
        job = random_job(folder, number, options, dice, weights)
        job.run(dice)
        drift, weights = max(drift, account(job, sources)), job.weights
        killed += job.world_size
        steps += job.committed_steps()
        fruitless += not job.committed_steps()

    # A skipped row shows only when its epoch ends, so every source is read past that.
    epochs, weights = [source.epochs for source in sources], [len(s.pieces) for s in sources]
    last = sum(weights) // 16 + 2
    job = Job(folder, arguments.kills, options, 2, 8, 1, weights, last, last, arguments.late)
    job.run(dice)
    drift = max(drift, account(job, sources))
    require(all(s.epochs > n for s, n in zip(sources, epochs, strict=True)), "an epoch never ended")
    print(
        f"shuffle={shuffle}: {arguments.kills} kills of {killed} ranks, {fruitless} before a first "
        f"checkpoint; {steps + last:,} committed steps; drift of at most {drift:.2f} rows"
    )
    for source in sources:
        print(f"  {source.kind}: {source.rows:,} rows, {source.epochs} whole epochs", flush=True)


def kills(folder: Path, arguments: argparse.Namespace) -> None:
    for shuffle in (True, "block"):
        (folder / str(shuffle)).mkdir()
        kill_and_resume(folder / str(shuffle), shuffle, arguments)


def lengths(folder: Path, arguments: argparse.Namespace) -> None:
    dice, options, weights = random.Random(arguments.seed), {"seed": arguments.seed}, [1, 1, 1]
    sizes = [arguments.tokens, arguments.tokens * 9 // 10, max(100_000, arguments.tokens // 50)]
    sources = [
        ShuffledSource(folder, kind, size, arguments.seed)
        for kind, size in zip(SHUFFLED_KINDS, sizes, strict=True)
    ]
    used = set()
    for number in range(arguments.lengths):
        job = random_job(folder, number, options, dice, weights)
        job = replace(job, shuffled_length=dice.randint(1, dice.choice([30, 900])))
        excluded = [dice.sample(range(len(s.starts) - 1), dice.choice([0, 0, 1])) for s in sources]
        job = replace(job, exclusions=() if arguments.forget else excluded)
        job.run(dice)
        for source, numbers in zip(sources, excluded, strict=True):
            source.exclude(numbers if job.committed_steps() else [])
        account(job, sources)
        weights = job.weights
        used |= {job.length} if job.committed_steps() else set()

    # A lost token shows only when its epoch ends, so every source is read past that.
    epochs, last = [source.epochs for source in sources], sum(sizes) // (16 * 900) + 9
    job = Job(folder, arguments.lengths, options, 2, 8, 1, sizes, last, last, arguments.late, 900)
    job.run(dice)
    account(job, sources)
    require(all(s.epochs > n for s, n in zip(sources, epochs, strict=True)), "an epoch never ended")
    print(f"{arguments.lengths} kills, and steps at {len(used)} different lengths")
    for source in sources:
        print(
            f"  {source.kind}: {source.tokens:,} tokens, {source.epochs} whole epochs, which left "
            f"out at most {source.left_out} of {len(source.ids):,}; {source.exclusions} exclusions"
        )


class Usage(NamedTuple):
    memory_kib: int  # anonymous: cached pages of files are the kernel's to drop
    descriptors: int
    threads: int
    mappings: int


# Python keeps some freed memory, and libc a few stacks for threads to come.
SLACK = Usage(memory_kib=4096, descriptors=0, threads=0, mappings=16)


def usage() -> Usage:
    LIBC.malloc_trim(0)  # what is free does not count
    return Usage(
        int(re.findall(r"RssAnon:\s*(\d+)", Path("/proc/self/status").read_text())[0]),
        len(os.listdir("/proc/self/fd")),
        len(os.listdir("/proc/self/task")),
        Path("/proc/self/maps").read_bytes().count(b"\n"),
    )


def watch(unit: str, progress: Iterator[int], allowed: Usage = SLACK) -> None:
    """Prints the usage at each count. The first stretch warms up, and sets the level."""
    print("".join(f"{name:>14}" for name in (unit, "seconds", *Usage._fields)))
    began, level = time.monotonic(), None
    for done in progress:
        now = usage()
        level = level or now
        figures = (done, round(time.monotonic() - began), *now)
        print("".join(f"{figure:>14,}" for figure in figures), flush=True)
        for name, first, latest, slack in zip(Usage._fields, level, now, allowed, strict=True):
            require(latest <= first + slack, f"{name} grew from {first:,} to {latest:,}")


def steps(folder: Path, arguments: argparse.Namespace) -> None:
    write_sources(folder, [2000] * 3, arguments.seed)
    threads = usage().threads
    mix, fields = open_mix(folder, [3, 2, 1]), ("input_ids", "targets", "cu_seqlens")
    options = {"seed": arguments.seed, "fields": fields, "threads": 2}

    def run() -> Iterator[int]:
        with Loader(mix, 4, epochs=None, **options) as loader:
            # The threads that opened the files are not waited for.
            wait_until("threads to end", lambda: usage().threads <= threads)
            for _ in range(10):
                for _ in islice(loader, arguments.steps // 10):
                    if loader.step % 1000 == 0:
                        json.dumps([loader.state_dict(), loader.progress()])
                yield loader.step

    watch("steps", run())


def use_and_drop(folder: Path, dice: random.Random) -> torch.Tensor | None:
    """Gives part of a batch, which outlives its loader."""
    mix = open_mix(folder, [1, 2, 3])
    rows = dice.choice([mix, *mix.sources.values()])
    options = {"shuffle": dice.choice([True, False, "block"]), "threads": dice.randint(0, 3)}
    loader = Loader(rows, dice.randint(8, 32), fields=FIELDS, **options)
    fate = dice.choice(["never started", "left in mid-pass", "closed", "finished"])
    if fate == "never started":
        return None
    batches = iter(loader)
    kept = [batch["row_ids"] for batch in islice(batches, None if fate == "finished" else 3)]
    if fate == "closed":
        loader.close()
    return kept[-1]


def loaders(folder: Path, arguments: argparse.Namespace) -> None:
    # Or else malloc adds an arena whenever more threads than before happen to overlap.
    LIBC.mallopt(M_ARENA_MAX, 1)
    write_sources(folder, [300] * 3, arguments.seed)
    dice, threads = random.Random(arguments.seed), usage().threads

    def run() -> Iterator[int]:
        for tenth in range(1, 11):
            for _ in range(arguments.loaders // 10):
                _kept = use_and_drop(folder, dice)
            wait_until("threads to end", lambda: usage().threads <= threads)
            require(str(folder) not in Path("/proc/self/maps").read_text(), "a file is mapped")
            yield tenth * (arguments.loaders // 10)

    watch("loaders", run())


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    commands = parser.add_subparsers(required=True)

    def add(run: Callable[[Path, argparse.Namespace], None], count: int) -> argparse.ArgumentParser:
        command = commands.add_parser(run.__name__)
        command.add_argument(f"--{run.__name__}", type=int, default=count, help="how many")
        command.add_argument("--seed", type=int, default=0)
        command.set_defaults(run=run)
        return command

    of_rows, of_tokens = add(kills, 200), add(lengths, 200)  # kills are for each shuffle
    of_rows.add_argument("--documents", type=int, default=70_000, help="over one packing group")
    of_tokens.add_argument("--tokens", type=int, default=20_000_000, help="enough for many lanes")
    of_tokens.add_argument("--forget", action="store_true", help="exclude nothing, to fail")
    for command in (of_rows, of_tokens):
        command.add_argument("--late", action="store_true", help="resume a step late, to fail")
    add(steps, 10**7)
    add(loaders, 5000)
    arguments = parser.parse_args()
    warnings.filterwarnings("ignore", ".*look like uint16")  # as ids that count upwards do
    with tempfile.TemporaryDirectory() as folder:
        try:
            arguments.run(Path(folder), arguments)
        except Failure as failure:
            sys.exit(f"failed: {failure}")
    print("passed")


if __name__ == "__main__":
    main()
