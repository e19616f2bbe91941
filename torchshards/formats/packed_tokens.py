"""Packed tokens: a bare file with a JSON sidecar, or a manifest of bare files."""

from torchshards.errors import DataError
from torchshards.formats.base import WIDTHS, Description, Details, Hints, TokenFile
from torchshards.formats.reading import AnyPath, Json, beside, check_size, find_manifest, is_file

_SINGLE = "mini-diffusion-lm-packed-tokens-v1"
_MANIFEST = "mini-diffusion-lm-packed-manifest-v1"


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
    if hints.is_file(path):
        if itself := find_manifest(path, _SINGLE):
            return _describe_single(path.with_suffix(""), itself)
        if found := _sidecar_of(path):
            return _describe_single(path, found)
    return None


def _sidecar_of(path: AnyPath) -> Json | None:
    candidate = beside(path, ".json")
    if not is_file(candidate):
        return None
    sidecar = Json.load(candidate)
    stated = sidecar.raw.get("format")
    if stated != _SINGLE and ("token_count" in sidecar.raw and "dtype" in sidecar.raw):
        raise DataError(
            f'{candidate}: its "format" is {stated!r}, not {_SINGLE!r}. Correct it, or move it '
            "away and pass dtype=."
        )
    return sidecar if stated == _SINGLE else None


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
