"""Decides which files of a folder or a glob are data, for open, prepare, stream and open_series.

A folder is refused if its files clearly do not belong together. A glob is the user's own choice, so
it gets a warning instead.
"""

from __future__ import annotations

import os
import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TypedDict

from torchshards.common.errors import DataError, warn
from torchshards.storage import json_files, paths
from torchshards.storage.cache.folder import Cache
from torchshards.storage.listing import duplicates
from torchshards.storage.listing.splits import stated_splits, two_splits
from torchshards.storage.reading import AnyPath, exists, is_folder
from torchshards.storage.remote.path import RemotePath, locate

# Reports a warning. It takes a short name for the kind of warning, and the message.
Suspect = Callable[[str, str], None]

_NOTICE = re.compile(r"(readme|licen[cs]e|copying)(\..*)?", re.IGNORECASE)
_METADATA = re.compile(
    r"(state|dataset_infos?|dataset_dict)\.json"
    r"|.*[_-](doc|document|sample|shuffle)_(idx|index)\.npy",  # Megatron's cached orders
    re.IGNORECASE,
)
_PROSE_ENDINGS = ("", ".txt", ".text", ".md", ".rst")
_ARRAY_ENDINGS = (".bin", ".npy", ".ds")
_MASK = re.compile(r"(?<![a-z])(labels?|loss|attention|completion|assistant)_masks?(?![a-z])")
_COMPANION = re.compile(
    r"(?<![a-z])(masks?|labels?|offsets|lengths|(position|segment|token_type)_ids)(?![a-z])"
)
_TOKEN_WORDS = ("tokens", "token_ids", "input_ids", "ids", "text", "data", "")
_UNFINISHED = re.compile(
    r".+\.[a-z0-9]+(\.(part|partial|incomplete|crdownload|aria2|filepart)|_\.gstmp)"
)


@dataclass
class Selection:
    files: list[AnyPath] = field(default_factory=list)
    ignored: list[AnyPath] = field(default_factory=list)  # they are there, but are not data


class _SavedFile(TypedDict):
    filename: json_files.Name


class _SavedState(TypedDict):
    """The state.json that the datasets library writes in `save_to_disk`."""

    _data_files: list[_SavedFile]


def _warn_now(kind: str, message: str) -> None:
    warn(message)


def find(
    given: paths.PathLike | RemotePath,
    is_data: Callable[[str], bool],
    *,
    recursive: bool,
    exclude: Callable[[AnyPath], bool] = lambda path: False,
) -> Selection | None:
    """The data files of a file, folder or glob, in order. None if nothing is there.

    Args:
        is_data: whether the caller reads a file of that name. It is asked only about the files
            of folders: a glob chooses for itself.
        recursive: whether a folder's subfolders count.
        exclude: true for files to pass over without counting them as ignored.
    """
    place = given if isinstance(given, RemotePath) else locate(given, None, Cache.of())
    pattern = pattern_of(given, place)
    found = matches(place, pattern) if pattern else [place] if exists(place) else []
    if not found:
        return None
    if not pattern and not is_folder(place):
        return Selection([place])
    files: list[AnyPath] = []
    ignored: list[AnyPath] = []
    for match in (match for match in found if not exclude(match)):
        if not is_folder(match):
            files.append(match)
            continue
        in_folder: list[AnyPath] = []
        for names in _walk(match, recursive, set()):
            chosen = _choose([path for path in names if not exclude(path)], is_data)
            in_folder += chosen.files
            ignored += chosen.ignored
        files += paths.in_natural_order(in_folder)
    files = list(dict.fromkeys(files))  # ** matches a folder and also the files in it
    screened = screen(place, files, in_folder=not pattern)
    return Selection(screened.files, ignored + screened.ignored)


def pattern_of(given: paths.PathLike | RemotePath, place: AnyPath) -> str | None:
    """Returns `given` as a glob, or None if it is no glob or a file has that exact name."""
    if isinstance(place, RemotePath):
        return place.key if paths.is_pattern(place.key) and not place.exists() else None
    typed = str(place) if str(given).startswith("file://") else os.fspath(given)  # type: ignore[arg-type]
    return paths.absolute_pattern(typed) if paths.is_pattern(typed) and not exists(place) else None


def matches(place: AnyPath, pattern: str) -> Sequence[AnyPath]:
    return place.matches() if isinstance(place, RemotePath) else paths.matches(pattern)


def children(folder: AnyPath) -> list[AnyPath]:
    """Lists a folder's files and subfolders, except hidden ones."""
    try:
        found: list[AnyPath] = (
            [folder / entry.name for entry in paths.entries(folder)]
            if isinstance(folder, Path)
            else list(folder.iterdir())
        )
    except OSError as error:
        raise DataError(f"{folder}: cannot be listed ({error.strerror}). Check it.") from None
    return [path for path in found if not path.name.startswith(".")]


def _walk(
    folder: AnyPath, recursive: bool, visited: set[str], depth: int = 0
) -> Iterator[list[AnyPath]]:
    """The files of each folder. A folder that several links lead to is read once."""
    paths.check_depth(folder, depth)
    if isinstance(folder, RemotePath):
        kinds = {path: is_folder(path) for path in children(folder)}
    elif (real := os.path.realpath(folder)) in visited:
        return
    else:
        visited.add(real)
        kinds = {
            folder / entry.name: paths.leads_to_folder(entry) if recursive else os.path.isdir(entry)
            for entry in paths.entries(folder)
            if not entry.name.startswith(".")
        }
    yield [path for path, is_subfolder in kinds.items() if not is_subfolder]
    for path, is_subfolder in kinds.items():
        if is_subfolder and recursive:
            yield from _walk(path, recursive, visited, depth + 1)


def _choose(names: list[AnyPath], is_data: Callable[[str], bool]) -> Selection:
    """Picks the data files among the files of one folder."""
    check_finished(names)
    files = []
    for path in (path for path in names if is_data(path.name)):
        if is_side_file(path.name):
            warn_if_notice_may_be_data(str(path))
        else:
            files.append(path)
    state = next((path for path in names if path.name == "state.json"), None)
    saved = saved_files(json_files.load_if_any(state, "_data_files")) if state else None
    if saved and is_data(saved[0].name):
        if missing := [path for path in saved if not exists(path)]:
            raise DataError(f"{missing[0]}: is listed in state.json, but is missing. Restore it.")
        if others := [path for path in files if path.suffix != ".arrow"]:
            warn(
                f"{others[0]}: is not read, since the state.json beside it does not list it. "
                "Name it too if it is data."
            )
        files = saved
    chosen = set(files)
    return Selection(files, [path for path in names if path not in chosen])


def saved_files(state: json_files.JsonFile | None) -> list[AnyPath] | None:
    """The files that a state.json lists, if it is that of a saved Hugging Face dataset."""
    if state is None or "_data_files" not in state.content:
        return None
    if state.content.get("_indices_data_files"):
        raise DataError(
            f"{state.path}: selects rows through an index. Call flatten_indices(), and save again."
        )
    listed = json_files.decode(state.path, state.content, _SavedState)["_data_files"]
    return [json_files.listed_file(state.path, entry["filename"]) for entry in listed]


def is_side_file(name: str) -> bool:
    """Whether a file in a folder or an archive of text is a README, a licence or metadata."""
    return bool(_METADATA.fullmatch(name) or _NOTICE.fullmatch(name))


def warn_if_notice_may_be_data(path: str) -> None:
    """A file such as license.jsonl is passed over by its name, but may be a corpus of licences."""
    name = duplicates.COMPRESSION_ENDING.sub("", Path(path).name.lower())
    if _NOTICE.fullmatch(name) and name.endswith((".jsonl", ".parquet", ".arrow")):
        warn(f"{path}: is not read, because of its name. If it is data, name it or rename it.")


def is_surely_side_file(path: AnyPath) -> bool:
    """Stricter than `is_side_file`: readme.bin or license.jsonl may be a corpus of such texts."""
    return bool(
        _METADATA.fullmatch(path.name) or (_NOTICE.fullmatch(path.name) and _is_prose(path))
    )


def check_finished(names: Sequence[AnyPath], suspect: Suspect = _warn_now) -> None:
    """Warns of the signs of an unfinished download: a partial file, or a gap among shards."""
    if unfinished := [path for path in names if _UNFINISHED.fullmatch(path.name)]:
        suspect(
            "unfinished",
            f"{unfinished[0]}: is left from an unfinished download, so data may be missing. "
            "Finish the download, or remove this file.",
        )
    # Taking only the first few shards is common. A gap between two is more likely a failure.
    numbers: dict[tuple[str, ...], dict[int, AnyPath]] = defaultdict(dict)
    for path in names:
        if found := duplicates.SHARD_NAME.fullmatch(path.name):
            numbers[found.group(1, 3, 4)][int(found[2])] = path
    for shards in numbers.values():
        if gaps := [number for number in sorted(shards)[:-1] if number + 1 not in shards]:
            suspect(
                "gap",
                f"{shards[gaps[0]]}: the shard after it is missing, though later ones are there. "
                "Download it again, or choose the files with a glob if that is meant.",
            )
            return


def screen(
    name: object, found: Sequence[AnyPath], in_folder: bool, suspect: Suspect = _warn_now
) -> Selection:
    """Leaves out side files and masks, and refuses or warns of mixed splits and duplicates.

    If `found` holds nothing but side files or masks, the user asked for them, so they stay.
    """
    others = [path for path in found if not is_surely_side_file(path)]
    # Among other prose, a README that a glob matches is one more document.
    files = others if others and not any(map(_is_prose, others)) else list(found)
    companions = companions_among(files)
    if companions:
        suspect(
            "companions",
            f"{companions[0]}: holds a mask, labels or offsets for the tokens beside it, so it is "
            "left out, and it is not applied. If it does hold tokens, list it by name.",
        )
    left_out = {*companions, *duplicates.map_caches(files)}
    files = [path for path in files if path not in left_out]
    check_splits(name, files, in_folder, suspect)
    for duplicate in duplicates.among(files):
        if duplicate.is_certain and in_folder:
            raise DataError(duplicate.message)
        suspect(duplicate.kind, duplicate.message)
    kept = set(files)
    return Selection(files, [path for path in found if path not in kept])


def check_splits(
    name: object, files: Sequence[AnyPath], in_folder: bool, suspect: Suspect = _warn_now
) -> None:
    if not (clash := two_splits(files)):
        return
    stated = stated_splits(files)
    # The title of a book or a page can hold any word, so there a few such names mean nothing.
    if 2 * stated.count(None) > len(files) and all(map(_is_prose, files)):
        return
    message = (
        f"{name}: {'holds' if in_folder else 'matches'} both training and held-out data ({clash}). "
        "Choose one split, with a glob such as '*train*'. To take them all, list them one by one."
    )
    has_titles = any(" " in path.name and _is_prose(path) for path in files)  # "Training Day.txt"
    if in_folder and "train" in stated and None not in stated and not has_titles:
        raise DataError(message)
    suspect("splits", message)


def _is_prose(path: AnyPath) -> bool:
    name = duplicates.COMPRESSION_ENDING.sub("", path.name.lower())
    return Path(name).suffix in _PROSE_ENDINGS and not (name == path.name and is_folder(path))


def companions_among(files: Sequence[AnyPath]) -> list[AnyPath]:
    """Finds masks, labels and offsets beside token files, such as OLMo's labels_mask_*.npy."""
    arrays = [path for path in files if path.suffix in _ARRAY_ENDINGS]
    names = {str(path) for path in arrays}

    def is_companion(path: AnyPath) -> bool:
        if _MASK.search(path.name):
            return True
        if not (word := _COMPANION.search(path.name)):
            return False
        folder = str(path).removesuffix(path.name)
        before, after = path.name[: word.start()], path.name[word.end() :]
        twins = [before + other + after for other in _TOKEN_WORDS]
        twins += [before[:-1] + after, before + after[1:]]  # without the word and its separator
        return any(folder + twin in names for twin in twins)

    found = [path for path in arrays if is_companion(path)]
    stems = {str(path).removesuffix(path.suffix) for path in found}
    indexes = [path for path in files if str(path).removesuffix(".idx") in stems]
    return found + indexes if len(found) < len(arrays) else []
