"""JSON that other tools write is accepted, and a wrong value is reported by file and key."""

from __future__ import annotations

import json
import shutil
from dataclasses import dataclass

import pytest

import torchshards as ts
from torchshards.storage import json_files

from support import DATA, documents_of


@dataclass
class Shard:
    path: json_files.Name
    eos_id: json_files.TokenId | None = None


@dataclass
class Manifest:
    dtype: json_files.TokenType
    count: json_files.Count
    shards: list[Shard]


GOOD = {"dtype": "uint16", "count": 2**63 - 1, "shards": [{"path": "a", "eos_id": None}]}
UNREAD_KEYS = {"loss": float("nan"), "limit": float("inf"), "seed": 2**200, "note": None}


def read(path):
    return json_files.decode(path, json_files.load(path).content, Manifest)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_keys_that_are_not_read_may_hold_anything(tmp_path, encoding):
    (tmp_path / "a.json").write_text(json.dumps(GOOD | UNREAD_KEYS), encoding)
    assert read(tmp_path / "a.json") == Manifest("uint16", 2**63 - 1, [Shard("a")])


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"dtype": "int8"}, '"dtype" must be "uint16" or "uint32"'),
        ({"count": -1}, '"count" must be an integer >= 0'),
        ({"count": 2**63}, f'"count" must be an integer <= {2**63 - 1}'),
        ({"count": True}, '"count" must be an integer but is true or false'),
        ({"count": 1.0}, '"count" must be an integer but is a decimal number'),
        ({"shards": None}, '"shards" must be a list but is null'),
        ({"shards": [{}]}, '"path" must be given but is missing (in shards[0])'),
        (
            {"shards": [{"path": "a\0"}]},
            '"path" must be a string without NUL or lone surrogates (in shards[0])',
        ),
    ],
)
def test_an_error_names_the_file_the_key_and_the_cause(tmp_path, change, cause):
    path = tmp_path / "a.json"
    path.write_text(json.dumps(GOOD | change))
    with pytest.raises(ts.DataError) as raised:
        read(path)
    assert str(raised.value) == f"{path}: {cause}. Correct it."


@pytest.mark.parametrize("name", ["mds_ndarray_int32", "litdata_tensor_int32"])
def test_another_tools_index_opens_with_a_byte_order_mark_and_new_keys(tmp_path, name):
    original = min((DATA / "token_files" / name).rglob("index.json")).parent
    folder = shutil.copytree(original, tmp_path / "copy")
    index = json.loads((folder / "index.json").read_text())
    for entry in (index, *index.get("shards", ()), *index.get("chunks", ())):
        entry.update(UNREAD_KEYS)
    (folder / "index.json").write_text(json.dumps(index), "utf-8-sig")
    assert documents_of(ts.open(folder)) == documents_of(ts.open(original))
