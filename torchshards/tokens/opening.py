"""ts.open: whatever the user has -> a Corpus."""

import os
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import replace
from functools import partial
from itertools import accumulate
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from torchshards.common import arguments
from torchshards.common.errors import DataError, warn
from torchshards.storage import paths
from torchshards.storage.cache.folder import Cache
from torchshards.storage.file_systems import Reads, checked_reads
from torchshards.storage.listing import duplicates, selection
from torchshards.storage.reading import AnyPath, in_parallel, is_file
from torchshards.storage.remote.path import RemotePath, is_remote, locate
from torchshards.tokens.corpus import Corpus
from torchshards.tokens.files import ReadOptions
from torchshards.tokens.formats import finder
from torchshards.tokens.formats.base import (
    WIDTHS,
    Description,
    Format,
    Hints,
    SideIndex,
    TokenFile,
    details_of,
    stated_files_of,
    with_details,
)
from torchshards.tokens.view import CorpusView, view_of

_FILES_TO_SAMPLE, _TOKENS_TO_SAMPLE = 8, 2048


def open(
    path: paths.PathLike | Iterable[paths.PathLike],
    *,
    dtype: DTypeLike | None = None,
    eos_id: int | None = None,
    eos_first: bool | None = None,
    use_index: bool = True,
    column: str | None = None,
    metadata: paths.PathLike | None = None,
    vocab_size: int | None = None,
    format: Format | None = None,
    storage_options: Mapping[str, Any] | None = None,
    cache_dir: paths.PathLike | None = None,
    cache_size: int | str | None = None,
    loss_mask: bool | str | None = None,
    reads: Reads | None = None,
    verify_reads: bool = False,
) -> Corpus:
    """Opens token files in place: a folder, file, prefix, glob or URL, or a list of those.

    The format is found from the content. The next arguments say what the files do not, and must
    agree with what they do say.

    Args:
        dtype: "uint16" (the default), "uint32" or another integer type, for files with no header.
        eos_id: the id that parts documents.
        eos_first: that id comes before each document instead of after it, as it does in llm.c's.
        use_index: False finds documents by `eos_id`, for files whose samples are packed windows.
        column: which column has the ids, if there are several and none is input_ids or tokens.
        metadata: the path of a single file's JSON sidecar.
        vocab_size: refuse files whose width or first ids do not fit it. Rows check every id.
        format: your own `describe(path, hints)`, which is tried before the built-in ones.
        storage_options: for fsspec, such as {"anon": True} or {"endpoint_url": ...}.
        cache_dir, cache_size: where remote and compressed data is kept, and how much ("200GB").
        loss_mask: by default, the masks that the files come with are applied. False leaves them
            out, True insists on one, and a name chooses a column of a Hugging Face dataset.
        reads: how local files are read: "hinted" suits a local disk, "explicit" a shared file
            system, and "unmapped" one where mmap is slow or missing. "auto", the default unless
            TORCHSHARDS_READS is set, chooses between the first two.
        verify_reads: compare every read of a prepared corpus with its block checksums.
    """
    given = [path] if isinstance(path, str | os.PathLike | RemotePath) else list(path)
    sources = [p if isinstance(p, RemotePath) else os.fsdecode(p) for p in given]
    if not sources or not all(sources):
        raise ValueError("ts.open needs a path, and was given an empty one or an empty list")
    if format is not None and not callable(format):
        raise TypeError("format= takes a describe function. Built-in formats are found by content.")
    cache = Cache.of(cache_dir, cache_size)
    options = ReadOptions(checked_reads(reads), arguments.flag("verify_reads", verify_reads))
    eos_id = arguments.token_id("eos_id", eos_id)
    hints = Hints(
        None if dtype is None else dtype_name(dtype, tuple(WIDTHS)),
        column,
        None if metadata is None else locate(metadata, storage_options, cache),
        None if vocab_size is None else arguments.integer("vocab_size", vocab_size, 1, 2**32),
        cache,
        separator_given=eos_id is not None,
        loss_mask=loss_mask
        if isinstance(loss_mask, str | None)
        else arguments.flag("loss_mask", loss_mask),
    )

    def describe(source: str | RemotePath) -> tuple[AnyPath, str | None, list[Description]]:
        place = source if isinstance(source, RemotePath) else locate(source, storage_options, cache)
        glob = selection.pattern_of(source, place)
        return place, glob, finder.describe(place, glob, hints, format)

    local = [
        paths.absolute(each) for each in sources if isinstance(each, str) and not is_remote(each)
    ]
    described = in_parallel(paths.with_listings(describe, local), sources)
    descriptions, pinned, names = [], [], []
    first_named: dict[tuple[str, ...], AnyPath] = {}
    for source, (place, glob, found) in zip(sources, described, strict=True):
        if not any(description.files for description in found):
            raise DataError(f"{place}: lists no token files. Check that it was written in full.")
        files = tuple(str(file.source) for description in found for file in description.files)
        earlier = first_named.setdefault(files, place)
        if earlier.name != place.name and is_file(earlier) and is_file(place):
            continue  # a file and its index, as a shell's `prefix*` gives them
        descriptions += [_as_told(description, hints, eos_id, use_index) for description in found]
        pinned += _pin(place, glob, found)
        names.append(str(place) if isinstance(place, RemotePath) else str(source))
    if len(sources) > 1:
        _check_together(list(first_named), descriptions, hints)
    name = names[0] + (f" and {len(names) - 1} more" if len(names) > 1 else "")
    if eos_first and any(description.eos_id is not None for description in descriptions):
        raise DataError(f"{name}: says itself where its documents end. Drop eos_first=.")
    if eos_first is None:
        eos_first = _comes_first(name, descriptions, eos_id)

    reopen = partial(
        open,
        pinned,
        dtype=dtype,
        eos_id=eos_id,
        eos_first=eos_first,
        use_index=use_index,
        column=column,
        metadata=metadata if is_remote(metadata) else hints.metadata,  # type: ignore[arg-type]
        vocab_size=vocab_size,
        format=format,
        storage_options=storage_options,
        cache_dir=cache_dir and cache.root,
        cache_size=cache_size,
        loss_mask=loss_mask,
        reads=reads,
        verify_reads=verify_reads,
    )
    if hints.loss_mask is False:
        descriptions = [
            with_details(each, replace(details_of(each), masks_are_off=True))
            for each in descriptions
        ]
    corpus = Corpus(
        name,
        descriptions,
        eos_id,
        bool(eos_first),
        reopen,
        cache,
        hints.vocab_size,
        _options=options,
    )
    if loss_mask and not view_of(corpus).native.has_loss_masks:
        raise DataError(
            f"{name}: has no loss mask for loss_mask={loss_mask!r}. Masks are read from prepared "
            "corpora, OLMo's and datatrove's mask files, and Hugging Face columns of integers."
        )
    if hints.vocab_size:
        _check_first_ids(view_of(corpus), hints.vocab_size)
    for suspicion in hints.suspicions.values():
        warn(suspicion)
    return corpus


def dtype_name(dtype: Any, allowed: tuple[str, ...]) -> str:
    try:
        resolved = np.dtype(str(dtype).removeprefix("torch.") if "torch." in str(dtype) else dtype)
        name = resolved.name if resolved.isnative else resolved.str
    except (TypeError, ValueError, SyntaxError):  # NumPy parses some names as Python.
        name = str(dtype)
    return arguments.choice("dtype", name, allowed)


def _check_together(
    groups: list[tuple[str, ...]], descriptions: list[Description], hints: Hints
) -> None:
    """Each folder or glob has been looked at by itself, but a shell's glob gives a list of files.

    `groups` has the files of each path. A path that is simply given twice is there once.
    """
    counts = Counter(file for group in groups for file in set(group))
    if repeated := [file for file, count in counts.items() if count > 1]:
        hints.suspect(
            "overlap",
            f"{repeated[0]}: is in more than one of the paths, so it is read twice. Narrow them.",
        )
    sources = [file.source for description in descriptions for file in description.files]
    # Comparing files takes a request for each, so those that opening has trusted are left out.
    trusted = {
        path
        for description in descriptions
        for file in description.files
        for path, stated in stated_files_of(file).items()
        if not stated.is_examined
    }
    files = [source for source in sources if isinstance(source, AnyPath) and source not in trusted]
    for duplicate in duplicates.among(files):
        hints.suspect(duplicate.kind, duplicate.message)
    if companions := selection.companions_among(files):
        hints.suspect(
            "companions",
            f"{companions[0]}: is read as tokens, but is named as a mask, labels or offsets for "
            "another of the files. If it is one, leave it out.",
        )


def _comes_first(name: str, descriptions: list[Description], eos_id: int | None) -> bool:
    sides = {d.eos_first for d in descriptions if any(file.ends is None for file in d.files)}
    if len(sides) > 1 and {eos_id, *(d.eos_id for d in descriptions)} != {None}:
        raise DataError(
            f"{name}: some of these formats put the separator before each document, and some after "
            "it. Open them apart and make a Mix, or pass eos_first=."
        )
    return sides == {True}


def _as_told(
    description: Description, hints: Hints, eos_id: int | None, use_index: bool
) -> Description:
    def as_told(file: TokenFile) -> TokenFile:
        dtype = dtype_name(file.dtype, tuple(WIDTHS))
        is_empty = not np.any(file.run_tokens)  # then its width may be no more than a default
        if WIDTHS[hints.dtype or dtype] != WIDTHS[dtype] and not is_empty:
            raise DataError(f"{file.source}: holds {dtype}, not {hints.dtype}. Drop dtype=.")
        # Those two describe a bare file in full, and saved runs count its documents that way.
        told_all = hints.dtype and eos_id is not None and isinstance(file.ends, SideIndex)
        ends = None if told_all or not use_index else file.ends
        limits = {
            "vocab_size": (hints.vocab_size or 0) - 1,
            "eos_id": eos_id if ends is None else 0,
        }
        for name, highest in limits.items():
            if (highest or 0) >= 256 ** WIDTHS[dtype] and not is_empty:
                raise DataError(
                    f"{file.source}: is read as {dtype}, which cannot hold "
                    f"{name}={eos_id if name == 'eos_id' else hints.vocab_size}. "
                    'Check that, or pass dtype="uint32".'
                )
        is_bare = isinstance(file.ends, SideIndex)  # else a header's signed type keeps its check
        return replace(file, dtype=(is_bare and hints.dtype) or dtype, ends=ends)

    return replace(description, files=[as_told(file) for file in description.files])


def _check_first_ids(view: CorpusView, vocab_size: int) -> None:
    counts = view.shards.counts
    starts = [0, *accumulate(counts)]
    for number in range(0, len(counts), -(-len(counts) // _FILES_TO_SAMPLE)):
        ids = view.native.tokens(starts[number], min(counts[number], _TOKENS_TO_SAMPLE))
        if ids.max(initial=0) >= vocab_size:
            raise DataError(
                f"{view.shards.paths[number]}: read as {view.shards.dtype}, it holds the id "
                f"{ids.max()}, which is outside the vocabulary of {vocab_size:,}. "
                "Check dtype= and vocab_size=."
            )


def _pin(place: AnyPath, glob: str | None, found: list[Description]) -> list[Any]:
    """Paths that mean the same files in another process, after a chdir or a rebuild."""
    if isinstance(place, RemotePath):
        return [place]
    stable_paths = [details_of(description).stable_path for description in found]
    if all(stable_paths):
        return [str(path) for path in stable_paths]
    return [glob or str(place)]
