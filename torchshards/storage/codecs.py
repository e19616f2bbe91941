"""Compression libraries. zstd is imported on first use, so other data loads without it."""

import bz2
import gzip
import sys
import zlib
from functools import cache
from typing import Any

from torchshards.common import extras

NAMES = ("zstd", "gz", "bz2")


@cache
def zstd() -> Any:
    module = "compression.zstd" if sys.version_info >= (3, 14) else "backports.zstd"
    return extras.require(module, "zstd data")


def open_compressed(codec: str, file: Any) -> Any:
    return (zstd() if codec == "zstd" else {"gz": gzip, "bz2": bz2}[codec]).open(file)


def damage_errors(codec: str | None) -> tuple[type[Exception], ...]:
    """What reading raises if data in this codec is damaged or cut short."""
    return (OSError, EOFError, zstd().ZstdError if codec == "zstd" else zlib.error)
