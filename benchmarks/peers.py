"""torchshards beside other loaders, for shuffled int64 [32, 2048] batches from the page cache.

    python benchmarks/peers.py [names...] [--chart FILE.svg]

The first run installs each peer from PyPI and converts the tokens for it, which takes 5 GiB under
build/bench (or TORCHSHARDS_BENCH_DATA). Every run needs a machine left alone.
"""

import argparse
import json
import mmap
import os
import statistics
import tempfile
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

from rivals import chart, checks, environments
from rivals.common import TOKENS
from rivals.process import Process
from rivals.roster import PEERS

import harness

HOME = harness.DATA.resolve() / "peers"
OURS = "torchshards"
START_ROUNDS = 3
Samples = dict[str, list[float]]


def converted(name: str) -> Path:
    return HOME / "data" / name


def launch(name: str, tokens: Path, work: Path, stack: ExitStack) -> Process:
    """Installs the loader and converts the tokens for it, unless an earlier run did."""
    peer, folder = PEERS[name], converted(name)
    python = environments.python_for(peer, HOME / "envs" / name)
    work.mkdir()
    process = Process(python, peer.module, tokens, folder, work)
    stack.callback(process.close)
    process.ask("convert", again=peer.kind == "limit")  # its source or the CPU may have changed
    return process


def launch_cached(name: str, tokens: Path, work: Path, stack: ExitStack) -> Process:
    process = launch(name, tokens, work, stack)
    for path in converted(name).rglob("*"):
        if path.is_file() and path.stat().st_size:
            stack.enter_context(keep_cached(path))
    return process


def keep_cached(path: Path) -> mmap.mmap:
    """Some virtual machines drop idle pages within seconds, unless they are mapped."""
    with path.open("rb") as file:
        return mmap.mmap(file.fileno(), 0, mmap.MAP_SHARED | mmap.MAP_POPULATE, mmap.PROT_READ)


def megabytes_from_disk() -> float:
    counters = dict(map(str.split, Path("/proc/vmstat").read_text().splitlines()))
    return int(counters["pgpgin"]) * 1024 / 1e6


def describe(setting: dict[str, Any]) -> str:
    return ", ".join(f"{key}={value}" for key, value in setting.items()) or "defaults"


def tune(name: str, process: Process, seconds: float) -> dict[str, Any]:
    settings = process.ask("settings")

    def trial(setting: dict[str, Any]) -> float:
        return process.ask("trial", setting=setting, seconds=seconds)

    speeds = list(map(trial, settings))
    # Noise only slows a trial, so those near the lead get a second one and keep the better.
    close = [number for number, speed in enumerate(speeds) if speed > 0.7 * max(speeds)]
    for number in close if len(close) > 1 else ():
        speeds[number] = max(speeds[number], trial(settings[number]))
    fastest = settings[speeds.index(max(speeds))]
    print(f"  {PEERS[name].pin or PEERS[name].title}")
    for setting, speed in zip(settings, speeds, strict=True):
        mark = "*" if setting is fastest else " "
        print(f"  {speed:9,.0f} {mark} {describe(setting)}", flush=True)
    return fastest


def time_starts(
    processes: dict[str, Process], settings: dict[str, Any]
) -> tuple[Samples, Samples, set[str]]:
    """Milliseconds to a first batch and to a resumed one, and who resumed on a wrong batch."""
    names = [name for name in processes if PEERS[name].kind != "limit"]
    inexact = set()

    def run(job: str, name: str) -> Any:
        return processes[name].ask(job, setting=settings[name])

    def resume(name: str) -> float:
        milliseconds, exact = run("resume", name)
        if not exact:
            inexact.add(name)
        return milliseconds

    for name in names:
        run("finish_imports", name)
    first = harness.interleave({n: partial(run, "first_batch", n) for n in names}, START_ROUNDS)
    for name in names:
        run("save_halfway", name)
    resumed = harness.interleave({n: partial(resume, n) for n in names}, START_ROUNDS)
    return first, resumed, inexact


def table(title: str, samples: Samples, digits: int, remarks: dict[str, str]) -> None:
    print(f"\n{title}: median (range) of {len(samples[OURS])} rounds")
    for name, values in samples.items():
        line = f"  {PEERS[name].title:<25}{harness.spread(values, digits):<30}{remarks[name]}"
        print(line.rstrip())


def report_throughput(speeds: Samples) -> dict[str, float]:
    """Returns how many times as fast as each one torchshards is."""
    ratios = {
        name: [a / b for a, b in zip(speeds[OURS], values, strict=True)]
        for name, values in speeds.items()
    }
    remarks = {name: f"torchshards is {harness.spread(ratios[name], 2)}" for name in speeds}
    table("M tokens/s", speeds, 0, {**remarks, OURS: ""})

    def fastest(*kinds: str) -> str | None:
        among = {name: speeds[name] for name in speeds if PEERS[name].kind in kinds}
        return harness.best(among, "") if among else None

    for title, name, target in (
        ("times the fastest library", fastest("pipeline", "reader"), "10"),
        ("times the fastest library with a reader of its own", fastest("reader"), "10"),
        ("times the baseline", "numpy", "2"),
        ("share of the limit", "bare", "0.8"),
    ):
        if name in speeds:
            harness.compare(f"{title}, {PEERS[name].title}", speeds[OURS], speeds[name], target)
    return {name: statistics.median(values) for name, values in ratios.items()}


def benchmark(names: list[str], rounds: int, seconds: float) -> dict[str, dict[str, Any]]:
    tokens = harness.random_tokens(TOKENS).resolve()
    HOME.mkdir(exist_ok=True)
    with ExitStack() as stack:
        work = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        stack.enter_context(keep_cached(tokens))
        processes = {name: launch_cached(name, tokens, work / name, stack) for name in names}
        print("\nSettings tried, M tokens/s; the fastest (*) is used from here on")
        settings = {name: tune(name, processes[name], seconds) for name in names}
        first, resumed, inexact = time_starts(processes, settings)
        about = {n: processes[n].ask("open", setting=settings[n], warm_up=seconds) for n in names}
        cases = {n: partial(processes[n].ask, "throughput", seconds=seconds) for n in names}
        before = megabytes_from_disk()
        speeds = harness.interleave(cases, rounds)
        print(f"\nRead from disk during the rounds: {megabytes_from_disk() - before:,.0f} MB")

        print("\nChecked against the file. One batch spans about 94% of it in a true shuffle")
        token_file, sample = checks.TokenFile(tokens), work / "sample.npy"
        for name in names:
            processes[name].ask("write_sample", path=str(sample))
            print(f"  {PEERS[name].title:<25}", end="", flush=True)
            print(f"{token_file.check(sample):6.1%}  {about[name]['note']}")

    ratios = report_throughput(speeds)
    indexes = {name: f"index built: {about[name]['index']}" for name in first}
    table("First batch after imports, ms", first, 1, indexes)
    ways = {n: about[n]["resume"] + ("; NOT the next batch" if n in inexact else "") for n in first}
    table("First batch on resuming halfway through the epoch, ms", resumed, 1, ways)
    return {
        name: {
            "title": PEERS[name].title,
            "release": PEERS[name].pin,
            "setting": settings[name],
            "million_tokens_a_second": statistics.median(speeds[name]),
            "torchshards_ratio": ratios[name],
            "first_batch_ms": statistics.median(first[name]) if name in first else None,
            "resume_ms": statistics.median(resumed[name]) if name in resumed else None,
            "resumes_exactly": name not in inexact if name in resumed else None,
            **about[name],
        }
        for name in names
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("names", nargs="*", help=f"default: all of {', '.join(PEERS)}")
    parser.add_argument("--rounds", type=int, default=7, help="of throughput (default: 7)")
    parser.add_argument("--seconds", type=float, default=0.8, help="of each turn (default: 0.8)")
    parser.add_argument("--json", type=Path, default=HOME / "results.json", metavar="FILE")
    parser.add_argument("--chart", type=Path, metavar="FILE.svg")
    options = parser.parse_args()
    if unknown := set(options.names) - set(PEERS):
        parser.error(f"no such loader: {', '.join(sorted(unknown))}. Choose from {list(PEERS)}")
    names = [name for name in PEERS if name in (OURS, *(options.names or PEERS))]

    machine = harness.describe_machine()
    print(machine, flush=True)
    results = benchmark(names, options.rounds, options.seconds)
    options.json.write_text(json.dumps({"machine": machine, "loaders": results}, indent=2) + "\n")
    print(f"\nThe medians are in {options.json}")
    if options.chart:
        title = f"M tokens/s: shuffled, from the page cache, on {len(os.sched_getaffinity(0))} CPUs"
        speeds = {row["title"]: row["million_tokens_a_second"] for row in results.values()}
        options.chart.write_text(chart.bars(title, speeds, highlight=PEERS[OURS].title))


if __name__ == "__main__":
    main()
