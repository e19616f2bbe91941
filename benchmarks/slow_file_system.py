"""Mounts the simulated shared file system of slow_file_system.cpp.

It needs FUSE 3.12 or later with its headers (on Debian: libfuse3-dev and fuse3).
"""

import gc
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import numpy as np

import harness

_COUNTERS = ("look_ups", "opens", "reads", "bytes")


@dataclass(frozen=True)
class Mount:
    """A new mount has nothing cached, and a page cache of its own, so it stands for a machine."""

    path: Path
    counts_file: Path

    def counts(self) -> dict[str, int]:
        return dict(zip(_COUNTERS, np.fromfile(self.counts_file, np.uint64).tolist(), strict=True))

    def requests(self) -> int:
        return sum(count for name, count in self.counts().items() if name != "bytes")


@cache
def _program() -> Path:
    harness.DATA.mkdir(parents=True, exist_ok=True)
    program, source = harness.DATA / "slow_file_system", Path(__file__).with_suffix(".cpp")
    if not program.exists() or program.stat().st_mtime < source.stat().st_mtime:
        flags = subprocess.check_output(["pkg-config", "--cflags", "--libs", "fuse3"], text=True)
        warnings = ["-Wall", "-Wextra", "-Werror"]
        subprocess.run(["c++", "-O2", *warnings, source, "-o", program, *flags.split()], check=True)
    return program


@contextmanager
def mounted(
    folder: Path, milliseconds: float = 2, kernel_reads_ahead: bool = True
) -> Iterator[Mount]:
    with tempfile.TemporaryDirectory() as scratch:
        mount = Mount(Path(scratch, "mount"), Path(scratch, "counts"))
        mount.path.mkdir()
        mount.counts_file.write_bytes(bytes(8 * len(_COUNTERS)))
        settings = str(round(milliseconds * 1000)), str(int(kernel_reads_ahead))
        subprocess.run([_program(), folder, mount.path, *settings, mount.counts_file], check=True)
        try:
            yield mount
        finally:
            gc.collect()  # Mappings of its files would keep the server running.
            subprocess.run(["fusermount3", "-u", "-z", mount.path], check=True)
