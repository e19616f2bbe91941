"""Resolves the user's `inputs` argument into a list of files and sequential inputs."""

import os
import re
import sys
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Set, Sized
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

from torchshards.common import extras, progress
from torchshards.common.errors import DataError, warn
from torchshards.storage import paths
from torchshards.storage.cache.folder import Cache
from torchshards.storage.listing import duplicates, selection
from torchshards.storage.reading import exists, is_file, is_folder, size_of
from torchshards.storage.remote.download import download
from torchshards.storage.remote.path import AnyPath, RemotePath, is_http, locate
from torchshards.storage.remote.redaction import without_secrets
from torchshards.text.read import detection
from torchshards.text.read.chunks import (
    OR_CHAT,
    Chunk,
    Place,
    find_field,
    in_chunks,
    no_such_field,
    value_of,
)
from torchshards.text.read.options import TextOptions
from torchshards.text.read.readers import Part, read_part, read_stream
from torchshards.tokens.formats import prepared

_DATASET_PREFIX = "dataset:"


@dataclass(frozen=True)
class SequentialInput:
    """An input that can only be read from its start, and whose size is not known."""

    name: str
    contents: Any  # "-" for standard input, a pipe's Path, an iterable or a Hugging Face dataset.

    def chunks(self, options: TextOptions) -> Iterator[Chunk]:
        if isinstance(self.contents, Path):
            with self.contents.open("rb") as pipe:
                yield from read_stream(self.name, pipe, options)
        elif isinstance(self.contents, str):
            stdin: Any = sys.stdin.buffer
            yield from read_stream(self.name, stdin, options)
        else:
            values = (value_of(item, options) for item in self._items(options))
            yield from in_chunks(Place(self.name, "item"), enumerate(values, 1))

    @property
    def can_be_reread(self) -> bool:
        """Whether several processes can each read all of it."""
        return _is_dataset(self.contents) or (
            isinstance(self.contents, Sized) and not isinstance(self.contents, str | Iterator)
        )

    def _items(self, options: TextOptions) -> Iterable[Any]:
        items, wanted = self.contents, options.text_field
        if _is_dataset(items):
            if wanted in (items.column_names or ()):
                needed = _columns_for(items.column_names, [wanted, *options.other_fields])
                # Other columns may hold slow images, but a wrong name's message lists them all.
                if all(_columns_for(needed, [name]) for name in options.keep):
                    items = items.select_columns(needed)
            # In a DataLoader worker, iter() would give only that worker's share of the dataset.
            return (row for batch in items.iter(256) for row in _rows_of(batch))
        if hasattr(items, "columns"):  # Iterating over a data frame would give its columns.
            names = list(getattr(items, "column_names", items.columns))
            if (position := find_field(names, wanted)) is None:
                raise DataError(f"{self.name}: {no_such_field(names, wanted)}{OR_CHAT}.")
            if options.other_fields:
                rows = zip(*(map(_as_python, items[name]) for name in names), strict=True)
                return (dict(zip(names, row, strict=True)) for row in rows)
            items = items[names[position]]
        return map(_as_python, items)


def _as_python(item: Any) -> Any:
    return item.as_py() if hasattr(item, "as_py") else item


def _columns_for(columns: list[str], fields: list[str]) -> list[str]:
    return [each for each in columns if any(f"{name}.".startswith(f"{each}.") for name in fields)]


def _is_dataset(given: Any) -> bool:
    return hasattr(given, "select_columns") and hasattr(given, "iter")


def check_iterable(given: Any) -> None:
    if isinstance(given, Mapping):
        raise TypeError(f"got a mapping of {', '.join(map(str, given))}. Pass one of them.")
    if isinstance(given, Set):
        raise TypeError("got a set, whose order differs from run to run. Pass sorted(...).")


def _rows_of(columns: dict[str, list[Any]]) -> Iterator[dict[str, Any]]:
    return (dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True))


@dataclass
class Inputs:
    """All the inputs of one call, in the order in which they are read."""

    entries: list[AnyPath | SequentialInput] = field(default_factory=list)
    ignored: list[AnyPath] = field(default_factory=list)  # Files in folders that are not data.
    urls: dict[str, str] = field(default_factory=dict)  # Where each downloaded file came from.

    @property
    def name(self) -> str:
        first, others = self.entries[0], len(self.entries) - 1
        name = first.name if isinstance(first, SequentialInput) else str(first)
        return f"{name} and {others:,} more" if others else name

    def total_bytes(self) -> int | None:
        files = [entry for entry in self.entries if isinstance(entry, AnyPath)]
        return sum(map(size_of, files)) if len(files) == len(self.entries) else None


def chunks_of(entry: AnyPath | SequentialInput, options: TextOptions) -> Iterator[Chunk]:
    if isinstance(entry, SequentialInput):
        return entry.chunks(options)
    return read_part(Part(entry), options, lambda count: None)


def resolve(
    given: Any,
    options: TextOptions,
    output: AnyPath | None = None,
    show_progress: bool = False,
    storage_options: Mapping[str, Any] | None = None,
) -> Inputs:
    """Expands folders and globs, and downloads URLs.

    A string is always a path, glob or URL, and so is a string in a list. Any other iterable holds
    the documents themselves, unless it yields Path objects.
    """
    inputs, is_output = Inputs(), _belongs_to(output)
    named: list[AnyPath] = []  # Files that were listed one by one, perhaps by a shell's glob.
    for entry in _as_list(given):
        if not isinstance(entry, str | os.PathLike):
            inputs.entries.append(SequentialInput(f"the {type(entry).__name__}", entry))
        elif entry == "":  # This is probably an unset variable, and would mean the working folder.
            raise DataError('an input is an empty path. Check it, or write "." for this folder.')
        elif entry == "-":
            inputs.entries.append(SequentialInput("standard input", "-"))
        elif isinstance(entry, str) and entry.startswith(_DATASET_PREFIX):
            inputs.entries.append(SequentialInput(entry, _load_dataset(entry)))
        elif isinstance(entry, str) and is_http(entry):
            waiting = partial(progress.notice, "waiting for another process that is downloading")
            with progress.bar("Downloading", None, show_progress) as advance:
                headers = (storage_options or {}).get("headers")
                inputs.entries.append(download(entry, advance, waiting, headers=headers))
            inputs.urls[str(inputs.entries[-1])] = without_secrets(entry, {}).removesuffix("?...")
        else:
            place = locate(entry, storage_options, Cache.of())
            if not exists(place) or is_folder(place):
                _add_selected(inputs, entry, place, options, is_output)
            elif is_file(place):
                named.append(place)
                inputs.entries.append(place)
            else:
                inputs.entries.append(SequentialInput(str(place), place))
    for duplicate in duplicates.among(named):
        warn(duplicate.message)
    files = Counter(entry for entry in inputs.entries if isinstance(entry, AnyPath))
    if repeated := [path for path, count in files.items() if count > 1]:
        warn(f"{repeated[0]}: is among the inputs more than once, so its documents will be too.")
    _warn_of_unpacked_archives(list(files))
    return inputs


def _as_list(given: Any) -> list[Any]:
    check_iterable(given)
    if isinstance(given, bytes) or (
        not isinstance(given, Iterable | os.PathLike) and not hasattr(given, "__getitem__")
    ):
        raise TypeError(f"inputs must be paths or an iterable of documents, not {given!r:.60}")
    if isinstance(given, list | tuple):
        if not given:
            raise DataError("the list of inputs is empty. Check the glob or folder it came from.")
        first = given[0]
        is_input = isinstance(first, str | os.PathLike | Iterator) or hasattr(first, "column_names")
        return list(given) if is_input else [given]
    if isinstance(given, Iterator):  # It may come from Path.glob, whose order is not fixed.
        for first in given:
            if isinstance(first, os.PathLike):
                files = paths.in_natural_order(map(Path, [first, *given]))
                selection.check_splits("the inputs", files, in_folder=False)
                return list(files)
            return [_prepend(first, given)]
    return [given]


def _prepend(first: Any, rest: Iterator[Any]) -> Iterator[Any]:
    yield first
    yield from rest


def _load_dataset(entry: str) -> Any:
    name, *rest = entry.removeprefix(_DATASET_PREFIX).split(":")
    if not name or len(rest) > 2:
        raise ValueError(
            f"{entry}: write dataset:NAME, then :CONFIG, :SPLIT or :CONFIG:SPLIT if it needs them"
        )
    datasets = extras.require("datasets", entry)
    load = partial(datasets.load_dataset, name, streaming=True)
    try:
        return load(rest[0] if len(rest) == 2 else None, split=rest[-1] if rest else "train")
    except ValueError:
        # A single word after the name was tried as a split. It may be a configuration instead.
        if len(rest) != 1 or rest[0] not in datasets.get_dataset_config_names(name):
            raise
    return load(rest[0], split="train")


def _belongs_to(output: AnyPath | None) -> Callable[[AnyPath], bool]:
    """Makes a test for the corpus's own files, so that a second run does not read them as input."""

    def resolved(path: AnyPath | None) -> AnyPath | None:
        return path.resolve() if isinstance(path, Path) else path

    folder = resolved(output)
    return lambda path: prepared.is_own_name(path) and resolved(path.parent) == folder


def _add_selected(
    inputs: Inputs,
    entry: paths.PathLike,
    place: AnyPath,
    options: TextOptions,
    is_output: Callable[[AnyPath], bool],
) -> None:
    """Adds the files of a folder or a glob. Remote files are streamed, not downloaded first."""
    is_data = partial(_is_unpacked_data, wanted=options.format)
    root = place if isinstance(place, RemotePath) else entry
    found = selection.find(root, is_data, recursive=True, exclude=is_output)
    # Archives are read only if there is no other data, which was probably unpacked from them.
    if found and not found.files:
        found = selection.find(root, detection.is_archive_name, recursive=True, exclude=is_output)
    if found is None and isinstance(place, RemotePath):
        raise DataError(f"{place}: no such object, folder or match. Check it.{place.store.remark}")
    if found is None:
        raise DataError(
            f"{os.fspath(entry)[:300]}: no such file, folder or match (in {Path.cwd()}). Check the "
            "path. To pass documents themselves, give an iterator, such as iter(texts)."
        )
    if not found.files:
        raise DataError(
            f"{root}: holds no JSONL, JSON, text, CSV, Parquet, Arrow, WET or tar files. For "
            "other names, use a glob, or pass format= (--format)."
        )
    inputs.ignored += found.ignored
    for path in found.files:
        is_pipe = isinstance(path, Path) and exists(path) and not is_file(path)
        inputs.entries.append(SequentialInput(str(path), path) if is_pipe else path)


def _is_unpacked_data(name: str, wanted: str | None) -> bool:
    return detection.is_data(name, wanted) and not detection.is_tar_name(name)


def _warn_of_unpacked_archives(files: list[AnyPath]) -> None:
    """Warns if the inputs hold both books.tar.gz and the folder that it was unpacked into."""
    if not (archives := [path for path in files if detection.is_tar_name(path.name)]):
        return
    others = [str(path) for path in files if not detection.is_tar_name(path.name)]
    by_stem = {name[: end.start()]: name for name in others for end in re.finditer("[/.]", name)}
    for archive in archives:
        plain = Path(duplicates.COMPRESSION_ENDING.sub("", archive.name))
        if other := by_stem.get(str(archive.parent / plain.stem)):
            warn(
                f"{other}: may have been unpacked from {archive.name}, which is also an input, so "
                "the same data may be read twice. Leave one of them out."
            )
            return
