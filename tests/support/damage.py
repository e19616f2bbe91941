"""Seeded damage to a file, of the kinds that break parsers."""

import json
import re
from contextlib import contextmanager

EDGES = [0, 1, 2**7, 2**15, 2**31 - 1, 2**31, 2**32 - 1, 2**61, 2**63 - 1, 2**63, 2**64 - 1]
JSON_VALUES = [*map(str, EDGES), "-1", "null", "1.5", "[]", "{}", '""', '"x"', "true", "[[1]]"]


def damaged(data, generator):
    kind = generator.choice(["cut", "grow", "flip", "flip", "number", "number", "number"])
    # Headers and footers matter most.
    near = generator.randrange(min(len(data), generator.choice([48, 512])) or 1)
    at = generator.choice(
        [near, near, max(0, len(data) - 1 - near), generator.randrange(len(data) or 1)]
    )
    if kind == "cut":
        return data[:at], f"cut at {at}"
    if kind == "grow" or not data:
        return data + generator.randbytes(near + 1), f"{near + 1} bytes added"
    if kind == "flip":
        return data[:at] + bytes([data[at] ^ 1 << generator.randrange(8)]) + data[
            at + 1 :
        ], f"flip at {at}"
    if data.startswith(b"{") and (values := list(re.finditer(rb'\d+|null|"[^"]*"(?!:)', data))):
        old, new = generator.choice(values), generator.choice(JSON_VALUES).encode()
        return data[: old.start()] + new + data[old.end() :], f"{old[0]} became {new}"
    width = generator.choice([2, 4, 8])
    at -= at % generator.choice([1, 2, 4])
    number = generator.choice(EDGES) % 256**width
    changed = data[:at] + number.to_bytes(width, "little") + data[at + width :]
    return changed[: len(data)], f"{number} at {at}"


@contextmanager
def damage(file, generator):
    original = file.read_bytes()
    changed, what = damaged(original, generator)
    file.write_bytes(changed)
    try:
        yield f"{file.name}: {what}"
    except Exception as error:
        error.args = (*error.args, f"after damage to {file.name}: {what}")
        raise
    finally:
        file.write_bytes(original)


def drop_block_checksums(folder):
    """Leaves a prepared corpus as the releases that had no block checksums wrote it."""
    manifest = json.loads((folder / "manifest.json").read_text())
    for shard in manifest["shards"]:
        (folder / shard.pop("checksums")["path"]).unlink()
    (folder / "manifest.json").write_text(json.dumps(manifest))


def flip_bit(path, bit):
    data = bytearray(path.read_bytes())
    data[bit // 8] ^= 1 << bit % 8
    path.write_bytes(data)
