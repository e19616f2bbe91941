"""Finds out what a path holds. Each format is one module with a `describe` function."""

import re
from pathlib import Path

from torchshards.errors import DataError
from torchshards.formats import bare, packed_tokens, padded_rows, prepared
from torchshards.formats.base import Description, Format, Hints
from torchshards.storage import paths

# Tried in order. `bare` has nothing to recognise its files by, so it comes last.
_FORMATS: list[Format] = [
    prepared.describe,
    packed_tokens.describe,
    padded_rows.describe,
    bare.describe,
]

_SPLIT = re.compile(
    r"(?<![a-z])(train|val|valid|validation|dev|eval|test|held.?out|holdout)(?:ing|set)?(?![a-z])"
)


def describe(source: str, hints: Hints) -> list[Description]:
    """Describes a file, a prefix, a folder or a glob."""
    if re.match(r"[a-z][a-z0-9+]*://", source):
        raise DataError(f"{source}: URLs cannot be opened. Copy the files to a disk first.")
    path = paths.absolute(source)
    if path.exists() or not paths.is_pattern(source):
        return _describe_path(path, hints)
    if not (found := paths.matches(source)):
        raise DataError(
            f"{source}: no file matches this pattern. Check it, and the working folder."
        )
    return _describe_all(found, hints)


def _describe_path(path: Path, hints: Hints) -> list[Description]:
    for describe_format in _FORMATS:
        if description := describe_format(path, hints):
            return [description]
    if path.is_dir():
        return _describe_folder(path, hints)
    if path.exists():
        raise DataError(
            f"{path}: is not in a known token format. If it is text, run `torchshards prepare` "
            'on it; if it is bare token ids, pass dtype="uint16" or dtype="uint32".'
        )
    if (with_suffix := Path(f"{path}.bin")).is_file():
        return _describe_path(with_suffix, hints)
    raise DataError(f"{path}: no such file or folder. Check the path, and the working folder.")


def _describe_folder(folder: Path, hints: Hints) -> list[Description]:
    try:
        names = [path for path in folder.iterdir() if not path.name.startswith(".")]
    except OSError as error:
        raise DataError(f"{folder}: cannot be listed ({error.strerror}). Check it.") from None
    ours = [path for path in names if prepared.is_own_name(path) and path.name != prepared.MANIFEST]
    if ours or (folder / prepared.WORK_FOLDER).exists():
        raise DataError(
            f"{folder}: has no {prepared.MANIFEST}, so preparing it has not finished. "
            "Run the same prepare again: it keeps the finished shards."
        )
    files = paths.in_natural_order(path for path in names if path.suffix == ".bin")
    if not files:
        raise DataError(
            f"{folder}: holds no manifest.json and no .bin files. If it holds text, run "
            "`torchshards prepare` on it; else name the token files with a glob."
        )
    splits = {_split_of(path): path for path in reversed(files)}
    if len(splits) > 1:
        first, second, *_ = sorted(path.name for path in splits.values())
        raise DataError(
            f"{folder}: holds both training and held-out data ({first}, {second}). "
            "Open one split, by its file or with a glob such as '*train*.bin'."
        )
    return _describe_all(files, hints)


def _split_of(path: Path) -> str:
    """The last such word in its name, as in train_data_val.bin."""
    return str(["train", *_SPLIT.findall(path.name.lower())][-1])


def _describe_all(found: list[Path], hints: Hints) -> list[Description]:
    """Several paths can lead to the same tokens, as a file and its sidecar do."""
    descriptions = {
        tuple(str(file.source) for file in description.files): description
        for path in found
        for description in _describe_path(path, hints)
    }
    bare_files = [Path(files[0]) for files, d in descriptions.items() if d.format == bare.NAME]
    by_ending = {path.suffix.strip(".0123456789"): path for path in bare_files}
    if len(by_ending) > 1:
        first, second, *_ = by_ending.values()
        raise DataError(
            f"{first} and {second.name}: would both be read as bare tokens, but their endings "
            "differ. Narrow the glob, or list the files."
        )
    owners: set[str] = set()
    for files in descriptions:
        if repeated := owners.intersection(files):
            raise DataError(
                f"{min(repeated)}: is matched both by itself and through a manifest, so it would "
                "be read twice. Open the manifest alone."
            )
        owners.update(files)
    return list(descriptions.values())
