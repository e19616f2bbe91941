"""Seeded changes to a file: to its bytes, or to the values that its JSON or TOML holds."""

import base64
import bz2
import gzip
import json
import lzma
import re
import zlib
from contextlib import suppress

from torchshards.storage.codecs import zstd

from support.damage import EDGES, damaged

NUMBERS = [*EDGES, -1, 2, 3, 255, 65_536, 10**8, 2**40, 2**62, -(2**63), 2**64, 10**400]
FLOATS = [0.5, -1.5, 1e-320, 1e300, float("inf"), float("nan")]
TEXTS = ["", " ", "x", "0", "-1", "é", "\0", "\ud800", "..", "*", "{", "[]", "(", "9" * 5000]
VALUES = [*NUMBERS, *FLOATS, *TEXTS, None, True, False, [], {}, [[]], [0], [None], ["x"], {"x": 1}]
TOML_VALUES = [
    *map(str, [*NUMBERS, *FLOATS]),
    *(json.dumps(text) for text in TEXTS if text not in ("..", "*")),
    *(
        "true",
        "false",
        "[]",
        "{}",
        "[[1]]",
        "[1, 2]",
        '["x"]',
        "{ x = 1 }",
        "2020-01-01",
        "10:00:00",
    ),
]
FRAGMENTS = [
    *(b"\0", b"\n", b"\r", b'"', b"'", b"\\", b",", b"\xff", b"\xef\xbb\xbf", b"\xff\xfe", b"-"),
    *(b"\\ud800", b"\xed\xa0\x80", "²".encode(), b"%00", b"&#0;", b"[" * 2000, b"9" * 5000),
]
CODECS = {".gz": gzip, ".bz2": bz2, ".xz": lzma, ".zst": zstd(), ".zstd": zstd()}


def mutated(name, data, random):
    """The new content of the file `name`."""
    stem, dot, ending = name.rpartition(".")
    # Most changes to compressed bytes only fail the codec's checksum.
    if (codec := CODECS.get(dot + ending)) and random.random() < 0.7:
        inner = mutated(stem, codec.decompress(data), random)
        return gzip.compress(inner, mtime=0) if codec is gzip else codec.compress(inner)
    by_value = {"json": _json, "jsonl": _json_line, "toml": _toml}.get(ending)
    change = by_value if by_value and random.random() < 0.8 else changed_bytes
    for _ in range(random.choice([1, 1, 1, 2, 4])):
        data = change(data, random)
    return data


def changed_bytes(data, random):
    kind = random.randrange(10)
    at, other = (random.randrange(len(data) + 1) for _ in range(2))
    size = random.choice([1, 2, 4, 8, 32, 512])
    if kind == 0:
        return data[:at] + data[other : other + size] + data[at + random.choice([0, size]) :]
    if kind == 1:
        return data[:at] + data[at + size :]
    if kind == 2:
        fragment = random.choice(FRAGMENTS)
        return data[:at] + fragment + data[at + random.choice([0, len(fragment)]) :]
    if kind == 3 and (numbers := list(re.finditer(rb"[0-9]+", data))):
        old = random.choice(numbers)
        return data[: old.start()] + b"%d" % random.choice(NUMBERS) + data[old.end() :]
    if kind in (4, 5) and (filled := [found.start() for found in re.finditer(rb"[^\0]", data)]):
        # Lengths, offsets and type codes are most often wrong by a little.
        at = random.choice(filled)
        byte = random.choice([0, 255, data[at] - 1, data[at] + 1, random.randrange(32)]) % 256
        return data[:at] + bytes([byte]) + data[at + 1 :]
    return damaged(data, random)[0]


def _json(data, random):
    try:
        value = json.loads(data)
    except (ValueError, RecursionError):
        return changed_bytes(data, random)
    return json.dumps(changed_value(value, random)).encode()


def _json_line(data, random):
    lines = data.split(b"\n")
    number = random.randrange(len(lines))
    lines[number] = _json(lines[number], random)
    return b"\n".join(lines)


def changed_value(value, random):
    """A copy in which one part, at any depth, is replaced, deleted or repeated."""
    if isinstance(value, dict | list) and value and random.random() < 0.96:
        keys = list(value) if isinstance(value, dict) else range(len(value))
        # Large parts are chosen more often, but a vocabulary must not crowd out its settings.
        sizes = [min(len(str(value[key])), 2000) ** 0.6 + 3 for key in keys]
        copy, key, kind = value.copy(), random.choices(keys, sizes)[0], random.random()
        if kind < 0.06:
            del copy[key]
        elif kind < 0.09:
            copy[key] = value[random.choice(keys)]
        elif kind < 0.12 and isinstance(value, list):
            copy.insert(key, value[key])
        elif kind < 0.12:
            copy[random.choice(TEXTS)] = copy.pop(key)
        else:
            copy[key] = (_packed if key == "zlib" else changed_value)(value[key], random)
        return copy
    if isinstance(value, str) and value.startswith(("{", "[")) and random.random() < 0.96:
        return _json(value.encode(errors="replace"), random).decode(errors="replace")
    if isinstance(value, str) and random.random() < 0.4:
        return changed_bytes(value.encode(errors="replace"), random).decode(errors="replace")
    if type(value) is int and random.random() < 0.7:
        return random.choice([value - 1, value + 1, value * 2, value // 2, *NUMBERS])
    return random.choice(VALUES)


def _packed(text, random):
    with suppress(ValueError, TypeError, zlib.error):
        plan = _json(zlib.decompress(base64.b64decode(text)), random)
        return base64.b64encode(zlib.compress(plan)).decode()
    return text


def _toml(data, random):
    pairs = list(re.finditer(rb"(?m)^\w+ = (.*)\n", data))
    if not pairs:
        return changed_bytes(data, random)
    pair, kind = random.choice(pairs), random.random()
    if kind < 0.15:
        return data[: pair.start()] + data[pair.end() :]
    if kind < 0.3:
        return data[: pair.end()] + random.choice(pairs)[0] + data[pair.end() :]
    start, stop = pair.span(1)
    new = random.choice(TOML_VALUES).encode()
    # A number within a list, a table or a condition.
    if kind < 0.7 and (numbers := list(re.finditer(rb"[0-9.]*[0-9]", pair[1]))):
        start, stop = (start + offset for offset in random.choice(numbers).span())
        new = str(random.choice([*NUMBERS, *FLOATS])).encode()
    return data[:start] + new + data[stop:]
