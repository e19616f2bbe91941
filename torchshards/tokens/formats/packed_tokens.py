"""Packed tokens: a bare file with a JSON sidecar, or a manifest of bare files."""

from __future__ import annotations

import re
from dataclasses import dataclass

from torchshards.common.errors import DataError
from torchshards.storage import json_files
from torchshards.storage.json_files import JsonFile, find_manifest
from torchshards.storage.reading import AnyPath, beside, check_size, is_file, read_bytes
from torchshards.tokens.formats.base import (
    WIDTHS,
    Description,
    Details,
    Hints,
    TokenFile,
    with_details,
)

_SINGLE = "mini-diffusion-lm-packed-tokens-v1"
_MANIFEST = "mini-diffusion-lm-packed-manifest-v1"
_FAMILY = "mini-diffusion-lm-packed-"
# X.json may be the whole text that X.bin was made from, so only this much of it is searched.
_LONGEST_SIDECAR = 64 << 10
_SELF_DESCRIBING = (".json", ".idx", ".arrow", ".mds")


@dataclass
class _Sidecar:
    dtype: json_files.TokenType
    token_count: json_files.Count


@dataclass
class _ShardName:
    path: json_files.Name


@dataclass
class _ShardNames:
    """All that is read of the other shards when one shard of a manifest is opened by itself."""

    shards: list[_ShardName]


@dataclass
class _Shard(_ShardName):
    token_count: json_files.Count
    document_count: json_files.Count


@dataclass
class _Manifest:
    dtype: json_files.TokenType
    shards: list[_Shard]
    token_count: json_files.Count
    document_count: json_files.Count


def describe(path: AnyPath, hints: Hints) -> Description | None:
    if manifest := find_manifest(path, _MANIFEST):
        return _describe_manifest(manifest)
    if hints.metadata:
        sidecar = json_files.load(hints.metadata)
        if sidecar.content.get("format") != _SINGLE:
            raise DataError(
                f'{hints.metadata}: its "format" is {sidecar.content.get("format")!r}, not '
                f"{_SINGLE!r}. Pass the token file's own sidecar as metadata=, or pass dtype=."
            )
        return _describe_single(path, sidecar)
    if not hints.is_file(path):
        return None
    if itself := find_manifest(path, _SINGLE):
        return _describe_single(_file_described_by(path), itself)
    if found := _sidecar_of(path, hints):
        return _describe_single(path, found)
    return _describe_listed(path, hints)


def _file_described_by(sidecar: AnyPath) -> AnyPath:
    stems = (sidecar.name.removesuffix(".json"), sidecar.name.removesuffix(".meta.json"))
    candidates = [sidecar.with_name(stem + ending) for ending in ("", ".bin") for stem in stems]
    return next((path for path in candidates if path != sidecar and is_file(path)), candidates[0])


def _sidecar_of(path: AnyPath, hints: Hints) -> JsonFile | None:
    """Finds X.bin.json, or else X.bin.meta.json, X.meta.json or X.json.

    Other tools use the last three names too, so those files count only if they name this format.
    """
    if is_file(usual := beside(path, ".json")):
        sidecar = json_files.load(usual)
        if (stated := sidecar.content.get("format")) == _SINGLE:
            return sidecar
        if "token_count" in sidecar.content and "dtype" in sidecar.content:
            raise _other_format(usual, stated)
    others = [beside(path, ".meta.json")]
    if path.suffix and path.suffix not in _SELF_DESCRIBING:
        others += [path.with_suffix(".meta.json"), path.with_suffix(".json")]
    for candidate in others:
        if not is_file(candidate) or (
            candidate != others[0] and _file_described_by(candidate) != path and _has_bin(path)
        ):
            continue
        if _is_pointer_to_large_file(candidate):
            continue
        if _FAMILY.encode() in read_bytes(candidate, _LONGEST_SIDECAR):
            sidecar = json_files.load(candidate)
            if (stated := sidecar.content.get("format")) == _SINGLE:
                return sidecar
            if stated != _MANIFEST:
                raise _other_format(candidate, stated)
        elif candidate.name.endswith(".meta.json") and not hints.dtype:
            _suspect_width(path, candidate, hints)
    return None


def _is_pointer_to_large_file(path: AnyPath) -> bool:
    """Whether `path` is a Git LFS pointer to a file that is too large to be a sidecar.

    A Git clone may have fetched X.bin, but not the text in X.json that it was made from.
    """
    # A read from byte 0 would raise an error for a pointer.
    after_first_byte = read_bytes(path, 256, offset=1)
    found = re.search(rb"\noid sha256:[0-9a-f]{64}\nsize ([0-9]+)\n", after_first_byte)
    is_large = found is not None and int(found[1]) > _LONGEST_SIDECAR
    return is_large and not path.name.endswith(".meta.json")


def _has_bin(path: AnyPath) -> bool:
    return is_file(path.with_suffix(".bin"))


def _other_format(sidecar: AnyPath, stated: object) -> DataError:
    return DataError(
        f'{sidecar}: its "format" is {stated!r}, not {_SINGLE!r}. Correct it, or move it away and '
        "pass dtype=."
    )


def _suspect_width(path: AnyPath, sidecar: AnyPath, hints: Hints) -> None:
    """Notes a damaged or foreign sidecar, which is ignored but may mean that uint16 is wrong."""
    found = json_files.load_if_any(sidecar)
    if found is None:
        doubt = "is not a JSON object"
    elif WIDTHS.get(dtype := str(found.content.get("dtype")), 2) != 2:
        doubt = f"says {dtype}, but is in no known format"
    else:
        return
    hints.doubts_of_width[path] = f"{sidecar.name} {doubt}"


def _describe_listed(path: AnyPath, hints: Hints) -> Description | None:
    """Describes a shard that is opened by itself, with the type from the manifest beside it."""
    if path.suffix != ".bin" or hints.dtype:
        return None

    def sidecars_by_file() -> dict[AnyPath, JsonFile]:
        """A shard's entry, with the manifest's type, says all that a sidecar would."""
        file = json_files.load_if_any(path.parent / "manifest.json", _MANIFEST)
        if file is None or file.content.get("format") != _MANIFEST:
            return {}
        names = json_files.decode(file.path, file.content, _ShardNames).shards
        dtype = {"dtype": file.content.get("dtype")}
        return {
            path.parent / name.path: JsonFile(file.path, entry | dtype)
            for name, entry in zip(names, file.content["shards"], strict=True)
        }

    sidecar = hints.once((_MANIFEST, path.parent), sidecars_by_file).get(path)
    return _describe_single(path, sidecar) if sidecar else None


def _token_file(path: AnyPath, dtype: str, count: int, stated_by: AnyPath) -> TokenFile:
    check_size(path, count, WIDTHS[dtype], stated_by)
    return TokenFile(path, dtype, [count])


def _describe_single(path: AnyPath, file: JsonFile) -> Description:
    sidecar = json_files.decode(file.path, file.content, _Sidecar)
    tokens = _token_file(path, sidecar.dtype, sidecar.token_count, file.path)
    return Description("packed tokens", [tokens])


def _describe_manifest(file: JsonFile) -> Description:
    manifest = json_files.decode(file.path, file.content, _Manifest)
    if not (shards := manifest.shards):
        raise DataError(f'{file.path}: "shards" is empty. Restore the manifest.')
    json_files.check_total(
        file.path, "token_count", manifest.token_count, (shard.token_count for shard in shards)
    )
    files = [
        _token_file(file.path.parent / shard.path, manifest.dtype, shard.token_count, file.path)
        for shard in shards
    ]
    documents = manifest.document_count
    json_files.check_total(
        file.path, "document_count", documents, (shard.document_count for shard in shards)
    )
    return with_details(Description("packed tokens", files), Details(stated_documents=documents))
