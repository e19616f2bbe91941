"""What the benchmarks share: interleaved rounds, medians with their spread, and test data."""

import ctypes
import gc
import mmap
import os
import platform
import re
import statistics
import time
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path

import numpy as np

VOCAB_SIZE = 50257
EOS_ID = VOCAB_SIZE - 1
DATA = Path(os.environ.get("TORCHSHARDS_BENCH_DATA") or Path(__file__).parents[1] / "build/bench")
_mapped: list[mmap.mmap] = []  # some hosts drop cached pages that nobody has mapped


def describe_machine() -> str:
    cpu = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    return (
        f"{len(os.sched_getaffinity(0))} CPUs ({cpu[1] if cpu else platform.machine()}), "
        f"Linux {platform.release()}, Python {platform.python_version()}, NumPy {np.__version__}"
    )


def random_tokens(count: int) -> Path:
    """A uint16 file of random ids with no end-of-text id among them, made once."""
    path = DATA / f"random-{count}.bin"
    if not path.exists():
        DATA.mkdir(parents=True, exist_ok=True)
        generator = np.random.default_rng(0)
        with path.with_suffix(".part").open("wb") as file:
            for left in range(count, 0, -(1 << 24)):
                generator.integers(0, EOS_ID, min(left, 1 << 24), np.uint16).tofile(file)
            os.fsync(file.fileno())
        path.with_suffix(".part").rename(path)
    return path


def settle(folder: Path) -> None:
    """Caches every file as reading it from disk does, and keeps it so.

    How a file was written decides the size of its pages in the cache, and so its speed.
    """
    for path in [folder, *folder.rglob("*")]:
        if path.is_file() and path.stat().st_size:
            with path.open("rb") as file:
                os.fsync(file.fileno())
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
                while file.read(1 << 22):
                    pass
                _mapped.append(
                    mmap.mmap(file.fileno(), 0, mmap.MAP_SHARED | mmap.MAP_POPULATE, mmap.PROT_READ)
                )


def evict(path: Path) -> None:
    """Empties the page cache of `path`, and checks it: mapped pages would stay."""
    gc.collect()
    with path.open("r+b") as file:
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        with mmap.mmap(file.fileno(), 0) as mapped:
            pages = np.zeros(-(-len(mapped) // mmap.PAGESIZE), np.uint8)
            address = ctypes.c_void_p(np.frombuffer(mapped, np.uint8).ctypes.data)
            size, vector = ctypes.c_size_t(len(mapped)), ctypes.c_void_p(pages.ctypes.data)
            assert ctypes.CDLL(None).mincore(address, size, vector) == 0
    assert (pages & 1).mean() < 0.001, f"{path} is still cached: is it on a real disk?"


def interleave(cases: Mapping[str, Callable[[], float]], rounds: int) -> dict[str, list[float]]:
    """Runs every case once a round, each round starting one case later, so drift hits all alike."""
    names = list(cases)
    samples: dict[str, list[float]] = {name: [] for name in names}
    for number in range(rounds):
        for name in names[number % len(names) :] + names[: number % len(names)]:
            samples[name].append(cases[name]())
    return samples


def steps_per_second(
    step: Callable[[], object], seconds: float, finish: Callable[[], object] = lambda: None
) -> float:
    """Each result is held until the next one is made, as in a training loop."""
    count, start = 0, time.perf_counter()
    while time.perf_counter() - start < seconds:
        _batch = step()
        count += 1
    finish()
    return count / (time.perf_counter() - start)


def spread(values: Iterable[float], digits: int = 0) -> str:
    ordered = sorted(values)
    middle, low, high = (
        f"{v:,.{digits}f}" for v in (statistics.median(ordered), ordered[0], ordered[-1])
    )
    return f"{middle} ({low} to {high})"


def show(title: str, samples: Mapping[str, list[float]], digits: int = 0) -> None:
    print(f"\n{title}: median (range) of {len(next(iter(samples.values())))} rounds")
    for name, values in samples.items():
        print(f"  {name:<52}{spread(values, digits)}")


def compare(title: str, ours: list[float], theirs: list[float], target: str) -> None:
    """The ratio is taken within each round."""
    ratios = [a / b for a, b in zip(ours, theirs, strict=True)]
    print(f"  => {title}: {spread(ratios, 2)}; target {target}", flush=True)


def best(samples: Mapping[str, list[float]], prefix: str) -> str:
    names = [name for name in samples if name.startswith(prefix)]
    return max(names, key=lambda name: statistics.median(samples[name]))
