"""Packed tokens: a bare file with a JSON sidecar, or a manifest of bare files."""

import re

from torchshards.common.errors import DataError
from torchshards.storage.reading import (
    AnyPath,
    Json,
    beside,
    check_size,
    find_manifest,
    is_file,
    read_bytes,
)
from torchshards.tokens.formats.base import WIDTHS, Description, Details, Hints, TokenFile

_SINGLE = "mini-diffusion-lm-packed-tokens-v1"
_MANIFEST = "mini-diffusion-lm-packed-manifest-v1"
_FAMILY = "mini-diffusion-lm-packed-"
_LONGEST_SIDECAR = 64 << 10  # X.json may be the text that X.bin was made from, so no more is read
_SELF_DESCRIBING = (".json", ".idx", ".arrow", ".mds")


def describe(path: AnyPath, hints: Hints) -> Description | None:
    if manifest := find_manifest(path, _MANIFEST):
        return _describe_manifest(manifest)
    if hints.metadata:
        sidecar = Json.load(hints.metadata)
        if sidecar.raw.get("format") != _SINGLE:
            raise DataError(
                f'{hints.metadata}: its "format" is {sidecar.raw.get("format")!r}, not '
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


def _sidecar_of(path: AnyPath, hints: Hints) -> Json | None:
    """X.bin.json, or else X.bin.meta.json, X.meta.json or X.json, which may be anyone's."""
    if is_file(usual := beside(path, ".json")):
        sidecar = Json.load(usual)
        if (stated := sidecar.raw.get("format")) == _SINGLE:
            return sidecar
        if "token_count" in sidecar.raw and "dtype" in sidecar.raw:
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
            sidecar = Json.load(candidate)
            if (stated := sidecar.raw.get("format")) == _SINGLE:
                return sidecar
            if stated != _MANIFEST:
                raise _other_format(candidate, stated)
        elif candidate.name.endswith(".meta.json") and not hints.dtype:
            _suspect_width(path, candidate, hints)
    return None


def _is_pointer_to_large_file(path: AnyPath) -> bool:
    """A Git clone may have fetched X.bin, but not the text in X.json that it was made from."""
    after_first_byte = read_bytes(path, 256, offset=1)  # from the start, a pointer is refused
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
    """A damaged sidecar, or another tool's, is not obeyed. But it may know better."""
    found = Json.load_if_any(sidecar)
    if found is None:
        doubt = "is not a JSON object"
    elif WIDTHS.get(dtype := str(found.raw.get("dtype")), 2) != 2:
        doubt = f"says {dtype}, but is in no known format"
    else:
        return
    hints.doubts_of_width[path] = f"{sidecar.name} {doubt}"


def _describe_listed(path: AnyPath, hints: Hints) -> Description | None:
    """A shard that is opened by itself, whose type only the manifest beside it gives."""

    def entries_by_file() -> dict[AnyPath, tuple[Json, Json]]:
        manifest = Json.load_if_any(path.parent / "manifest.json", _MANIFEST)
        if manifest is None or manifest.raw.get("format") != _MANIFEST:
            return {}
        shards = manifest.children("shards")
        return {path.parent / shard.text("path"): (manifest, shard) for shard in shards}

    if path.suffix != ".bin" or hints.dtype:
        return None
    if not (listed := hints.once((_MANIFEST, path.parent), entries_by_file).get(path)):
        return None
    manifest, shard = listed
    return Description("packed tokens", [_token_file(path, manifest.dtype("dtype"), shard)])


def _token_file(path: AnyPath, dtype: str, entry: Json) -> TokenFile:
    check_size(path, entry.count("token_count"), WIDTHS[dtype], entry.path)
    return TokenFile(path, dtype, [entry.count("token_count")])


def _describe_single(path: AnyPath, sidecar: Json) -> Description:
    return Description("packed tokens", [_token_file(path, sidecar.dtype("dtype"), sidecar)])


def _describe_manifest(manifest: Json) -> Description:
    dtype, shards = manifest.dtype("dtype"), manifest.children("shards")
    if not shards:
        raise DataError(f'{manifest.path}: "shards" is empty. Restore the manifest.')
    manifest.check_total("token_count", shards)
    folder = manifest.path.parent
    return Description(
        "packed tokens",
        [_token_file(folder / shard.text("path"), dtype, shard) for shard in shards],
        _details=Details(stated_documents=manifest.check_total("document_count", shards)),
    )
