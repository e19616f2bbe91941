"""torchshards beside litdata and Mosaic Streaming, for one whole cold epoch, opening included.

    python benchmarks/cold_peers.py [slow] [s3] [--rounds N]

The batches, tokens and environments are those of peers.py. `slow` is the simulated shared file
system, at 2 ms a request, and needs FUSE (see slow_file_system.py). `s3` is SeaweedFS on loopback
(see CONTRIBUTING.md). Each turn has a new process, an empty local cache with room for the
whole corpus and, in `slow`, a new mount. Imports are not timed. Both servers share the CPUs with
the loader, so every run needs a machine left alone.
"""

import argparse
import math
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import peers
from peers import OURS
from rivals import checks
from rivals.common import LENGTH, TOKENS
from rivals.process import Process
from rivals.roster import PEERS
from slow_file_system import mounted

import harness

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from support.servers import S3Server, find_weed

RIVALS = ("litdata", "mosaic")
LEAST_SHARE_OF_ROWS = 0.99  # a loader may drop a few to give its workers equal parts
PATIENCE = 1.5  # a trial is cut short at this many times the loader's best time so far
Setting = dict[str, Any]


@dataclass(frozen=True)
class Place:
    title: str
    locate: Callable[[str], AbstractContextManager[str]]  # a loader's data, cold, for one turn
    s3: dict[str, str] | None = None


@contextmanager
def slow(data: dict[str, Path]) -> Iterator[Place]:
    @contextmanager
    def locate(name: str) -> Iterator[str]:
        with mounted(data[name].parent, milliseconds=2) as mount:
            yield str(mount.path / data[name].name)

    for path in data.values():
        harness.settle(path)
    yield Place("A shared file system at 2 ms a request", locate)


@contextmanager
def s3(data: dict[str, Path]) -> Iterator[Place]:
    if not (weed := find_weed()):
        sys.exit("s3 needs SeaweedFS: see CONTRIBUTING.md")
    with (
        tempfile.TemporaryDirectory(dir=harness.DATA) as scratch,
        S3Server(weed, Path(scratch).resolve()) as server,
    ):
        urls = {name: f"s3://bucket/{path.name}" for name, path in data.items()}
        for name, path in data.items():
            if path.is_dir():
                server.put(path, urls[name])
            else:
                server.files.put_file(str(path), urls[name])
        for volume in Path(scratch).glob("*.dat"):
            harness.settle(volume)  # so that no loader waits for the server's disk
        yield Place("S3 on loopback", lambda name: nullcontext(urls[name]), server.options)


PLACES = {"slow": slow, "s3": s3}


@dataclass
class Entrant:
    """One loader in one place."""

    name: str
    process: Process
    place: Place
    token_file: checks.TokenFile
    findings: str = ""  # what the checks saw in its last whole epoch

    def ask(self, job: str, **arguments: Any) -> Any:
        # The cache is beside the data, since the temporary folder may be in memory.
        with (
            tempfile.TemporaryDirectory(dir=peers.HOME) as cache,
            self.place.locate(self.name) as location,
        ):
            source = {"location": location, "cache": cache, "s3": self.place.s3}
            return self.process.ask(job, source=source, **arguments)

    def epoch(self, setting: Setting, patience: float = math.inf) -> tuple[float, bool]:
        """M tokens/s, and whether that is of a whole epoch. Every whole one is checked."""
        with tempfile.TemporaryDirectory() as evidence:
            speed, whole = self.ask(
                "cold_epoch", setting=setting, patience=patience, evidence=evidence
            )
            if whole:
                self.check(Path(evidence))
        return speed, whole

    def check(self, evidence: Path) -> None:
        span = self.token_file.check(evidence / "sample.npy")
        share = self.token_file.share_of_rows(evidence / "keys.npy", LENGTH)
        if share < LEAST_SHARE_OF_ROWS:
            raise ValueError(f"an epoch of {self.name} had only {share:.1%} of the rows")
        self.findings = f"{share:.2%} of the rows, once each; a batch spans {span:.1%} of the file"

    def speed(self, setting: Setting) -> float:
        return self.epoch(setting)[0]

    def tune(self, settings: list[Setting]) -> Setting:
        print(f"  {PEERS[self.name].pin or PEERS[self.name].title}", flush=True)
        self.ask("finish_cold_imports", setting=settings[0])
        fastest, best_speed, patience = settings[0], 0.0, math.inf
        for setting in settings:
            speed, whole = self.epoch(setting, patience)
            remark = "" if whole else " (cut short)"
            print(f"  {speed:9,.1f}   {peers.describe(setting)}{remark}", flush=True)
            if whole and speed > best_speed:
                fastest, best_speed, patience = setting, speed, PATIENCE * TOKENS / 1e6 / speed
        return fastest


def race(key: str, entrants: dict[str, Entrant], rounds: int) -> None:
    title = entrants[OURS].place.title
    print(f"\n{title}. Settings tried, M tokens/s; the fastest is used from here on")
    settings = {
        name: entrant.tune(entrant.process.ask("cold_settings", place=key))
        for name, entrant in entrants.items()
    }
    before = peers.megabytes_from_disk()
    cases = {name: partial(entrant.speed, settings[name]) for name, entrant in entrants.items()}
    speeds = harness.interleave(cases, rounds)
    print(f"\nRead from disk during the rounds: {peers.megabytes_from_disk() - before:,.0f} MB")

    print("\nChecked against the file. One batch spans about 94% of it in a true shuffle")
    for name, entrant in entrants.items():
        print(f"  {PEERS[name].title:<25}{entrant.findings}")
    remarks = {name: peers.describe(setting) for name, setting in settings.items()}
    peers.table(f"{title}, M tokens/s", speeds, 1, remarks)
    faster = harness.best({name: speeds[name] for name in RIVALS}, "")
    for name in RIVALS:
        which = f"the faster peer, {PEERS[name].title}" if name == faster else PEERS[name].title
        harness.compare(f"times {which}", speeds[OURS], speeds[name], "2")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("places", nargs="*", help=f"default: {' and '.join(PLACES)}")
    parser.add_argument("--rounds", type=int, default=3, help="of whole epochs (default: 3)")
    options = parser.parse_args()
    if unknown := set(options.places) - set(PLACES):
        parser.error(f"no such place: {', '.join(sorted(unknown))}. Choose from {list(PLACES)}")
    if options.rounds < 1:
        parser.error("--rounds must be at least 1")

    print(harness.describe_machine(), flush=True)
    tokens = harness.random_tokens(TOKENS).resolve()
    peers.HOME.mkdir(exist_ok=True)
    data = {OURS: tokens, **{name: peers.converted(name) for name in RIVALS}}
    with ExitStack() as stack:
        work = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        processes = {name: peers.launch(name, tokens, work / name, stack) for name in data}
        for key in options.places or PLACES:
            with PLACES[key](data) as place:
                token_file = checks.TokenFile(tokens)
                entrants = {n: Entrant(n, processes[n], place, token_file) for n in data}
                race(key, entrants, options.rounds)


if __name__ == "__main__":
    main()
