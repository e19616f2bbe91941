"""Which file system a local path is on, and how to read from it."""

import os
import re
from pathlib import Path
from typing import Literal, get_args

from torchshards import _C
from torchshards.common import arguments

Reads = Literal["auto", "hinted", "explicit", "unmapped"]
_VARIABLE = "TORCHSHARDS_READS"
# These answer quickly, and act on the kernel's hints. Any other may be across a network.
_ON_THIS_MACHINE = {
    *("ext2", "ext3", "ext4", "xfs", "btrfs", "f2fs", "bcachefs"),
    *("tmpfs", "ramfs", "overlay", "squashfs", "erofs"),
}
_MOUNTS = Path("/proc/self/mounts")
_by_device: dict[int, str] = {}


def file_system_of(path: Path) -> str:
    """The kernel's name for it, such as "ext4", "lustre" or "fuse.s3fs", or else "unknown"."""
    try:
        device = path.stat().st_dev
        if device not in _by_device:
            _by_device[device] = _type_of_mount_holding(path.resolve())
    except OSError:
        return "unknown"  # Whoever reads the file will say what is wrong with it.
    return _by_device[device]


def _type_of_mount_holding(path: Path) -> str:
    types = {}
    for line in _MOUNTS.read_bytes().splitlines():
        _, escaped, kind, *_ = line.split(b" ")
        place = re.sub(rb"\\([0-7]{3})", lambda octal: bytes([int(octal[1], 8)]), escaped)
        types[os.fsdecode(place)] = os.fsdecode(kind)  # A later mount hides an earlier one.
    return next((types[str(at)] for at in (path, *path.parents) if str(at) in types), "unknown")


def checked_reads(reads: str | None) -> str:
    """The user's choice: this argument, then the environment variable, then "auto"."""
    if reads is None:
        return arguments.choice(_VARIABLE, os.environ.get(_VARIABLE) or "auto", get_args(Reads))
    return arguments.choice("reads", reads, get_args(Reads))


def reads_for(path: Path, choice: str) -> _C.Reads:
    if choice == "auto":
        choice = "hinted" if file_system_of(path) in _ON_THIS_MACHINE else "explicit"
    reads: _C.Reads = getattr(_C.Reads, choice)
    return reads


def describe_reads(path: Path, choice: str) -> str:
    name = reads_for(path, choice).name
    meaning = {
        "hinted": "the kernel is asked to read ahead, and rows are copied from a mapping",
        "explicit": "threads read ahead with pread, and rows are copied from a mapping",
        "unmapped": "threads read ahead with pread, and rows are read with pread too",
    }
    return f"{name}, on {file_system_of(path)}: {meaning[name]}"
