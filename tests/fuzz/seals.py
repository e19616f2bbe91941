"""Mends checksums after a change, so that the parser behind them is reached.

Each function takes a seed's files by name, before and after the change, and edits the latter.
"""

import hashlib
import json
import re
import struct
from contextlib import suppress

from torchshards import _C
from torchshards.common import fingerprint

_INDEX_ENTRY = struct.Struct("<qQQII")


def manifest(before, after):
    for name, data in before.items():
        old, new = (hashlib.sha256(each).hexdigest().encode() for each in (data, after[name]))
        after["manifest.json"] = after["manifest.json"].replace(old, new)


def records(before, after):
    data, index = (bytearray(after[f"records-00000.{ending}"]) for ending in ("data", "index"))
    for at in range(0, len(index) - _INDEX_ENTRY.size + 1, _INDEX_ENTRY.size):
        _, offset, size, _, _ = _INDEX_ENTRY.unpack_from(index, at)
        if size >= 8 and offset + size <= len(data):
            checksum = _crc(data[offset + 8 : offset + size])
            data[offset + 4 : offset + 8] = index[at + 24 : at + 28] = checksum
        index[at + 28 : at + 32] = _crc(index[at : at + 28])
    after.update({"records-00000.data": bytes(data), "records-00000.index": bytes(index)})


def _crc(data):
    return _C.crc32c(bytes(data), 0).to_bytes(4, "little")


def tar(before, after):
    for name in before:
        data = bytearray(after[name])
        for at in (found.start() - 257 for found in re.finditer(b"ustar", before[name])):
            if at + 512 <= len(data):
                data[at + 148 : at + 156] = b" " * 8
                data[at + 148 : at + 155] = b"%06o\0" % sum(data[at : at + 512])
        after[name] = bytes(data)


def state(before, after):
    with suppress(ValueError, RecursionError):
        after["state.json"] = json.dumps(_sealed(json.loads(after["state.json"]))).encode()


def _sealed(saved):
    with suppress(LookupError, TypeError, ValueError, AttributeError):
        mix = json.loads(saved["mix"])
        mix["streams"] = {name: _sealed(each) for name, each in mix["streams"].items()}
        saved["mix"] = json.dumps(mix)
    with suppress(LookupError, TypeError, ValueError, AttributeError):
        covered = {key: saved[key] for key in saved if key not in ("format", "version")}
        name = saved["format"].partition(" ")[0]
        saved["format"] = f"{name} sha256:{fingerprint.of_json(covered)[:16]}"
    return saved
