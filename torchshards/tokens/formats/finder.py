"""Finds out which format a file, folder or glob is in, by trying each format in turn."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from itertools import islice
from pathlib import Path

from torchshards.common.errors import DataError
from torchshards.storage import paths, signatures
from torchshards.storage.listing import selection
from torchshards.storage.listing.splits import two_splits
from torchshards.storage.reading import AnyPath, beside, exists, in_parallel, is_file, is_folder
from torchshards.storage.remote.path import RemotePath
from torchshards.tokens.formats import (
    bare,
    datatrove,
    dolma,
    huggingface,
    litdata,
    litgpt,
    llmc,
    mask_files,
    mds,
    megatron,
    npy,
    packed_tokens,
    padded_rows,
    prepared,
)
from torchshards.tokens.formats.base import Description, Format, Hints, details_of

# Formats that have a manifest come first, then those with a magic number, then those known by their
# file endings. `bare` is last, since it accepts almost any file.
BUILT_IN: list[Format] = [
    module.describe
    for module in (
        *(prepared, packed_tokens, padded_rows, mds, litdata, megatron),
        *(huggingface, npy, llmc, litgpt, datatrove, dolma, bare),
    )
]
_ENDINGS = (".bin", ".ds", ".npy", ".arrow")  # of the token files in a folder with no manifest
_INDEXES = {".bin": ".idx", ".ds": ".ds.index", ".npy": ".csv.gz"}
_SUBFOLDERS_TO_LOOK_IN = 8


def describe(
    path: AnyPath, glob: str | None, hints: Hints, custom: Format | None
) -> list[Description]:
    """Describes a file, a prefix or a folder, or else whatever `glob` matches.

    `custom` is the user's own format, which is tried before the built-in ones.
    """
    finder = _Finder(hints, [custom, *BUILT_IN] if custom else BUILT_IN)
    if glob is None:
        return mask_files.with_masks_beside(finder.describe_path(path), hints)
    if not (found := selection.matches(path, glob)):
        raise DataError(f"{path}: no file matches this pattern. Check it{_end_of_advice(path)}")
    described = finder.describe_all(_token_files_among(path, found, False, hints))
    return mask_files.with_masks_beside(described, hints)


def _token_files_among(
    name: AnyPath, found: Sequence[AnyPath], in_folder: bool, hints: Hints
) -> list[AnyPath]:
    """Masks that will be applied are left out first, since screening would warn of them."""
    masks = {
        str(path.with_name(mask)) for path in found for mask in mask_files.names_beside(path.name)
    }
    others = [path for path in found if str(path) not in masks]
    return selection.screen(name, others, in_folder=in_folder, suspect=hints.suspect).files


class _Finder:
    def __init__(self, hints: Hints, formats: list[Format]) -> None:
        self._hints, self._formats = hints, formats

    def describe_path(self, path: AnyPath) -> list[Description]:
        for describe_format in self._formats:
            if description := describe_format(path, self._hints):
                return [description]
        if is_folder(path):
            return self._describe_folder(path)
        if exists(path):
            if (found := signatures.identify(self._hints.head(path))) and found.kind != "json":
                raise found.error(path)
            raise DataError(
                f"{path}: is not in a known token format. If it is text, run `torchshards prepare` "
                'on it; if it is bare token ids, pass dtype="uint16" or dtype="uint32".'
            )
        if is_file(with_suffix := beside(path, ".bin")):
            return self.describe_path(with_suffix)
        raise DataError(f"{path}: no such file or folder. Check the path{_end_of_advice(path)}")

    def _describe_folder(self, folder: AnyPath) -> list[Description]:
        names = selection.children(folder)
        ours = [
            path for path in names if prepared.is_own_name(path) and path.name != prepared.MANIFEST
        ]
        if ours or exists(folder / prepared.WORK_FOLDER):
            raise DataError(
                f"{folder}: has no {prepared.MANIFEST}, so preparing it has not finished. "
                "Run the same prepare again: it keeps the finished shards."
            )
        if any(path.name in ("records.json", "shards.meta.json") for path in names):
            raise DataError(
                f"{folder}: is a record cache, not tokens. Open it with ts.RecordCache."
            )
        suffixes = {path.suffix for path in names if not selection.is_surely_side_file(path)}
        endings = [ending for ending in _ENDINGS if ending in suffixes]
        if not endings:
            raise DataError(
                f"{folder}: holds no manifest and no {', '.join(_ENDINGS)} files. If it holds "
                "text, run `torchshards prepare` on it; else name the token files with a glob."
            )
        if len(endings) > 1:
            self._hints.suspect(
                "endings",
                f"{folder}: only its {endings[0]} files are read, not the {endings[1]} ones. "
                "Choose with a glob.",
            )
        files = paths.in_natural_order(path for path in names if path.suffix == endings[0])
        # Token files are few and named by tools, so even one held-out name among them is refused.
        if clash := two_splits(files):
            raise DataError(
                f"{folder}: holds both training and held-out data ({clash}). "
                f"Open one split, by its file or with a glob such as '*train*{endings[0]}'."
            )
        selection.check_finished(names, self._hints.suspect)
        self._suspect_left_out(folder, names, endings[0])
        return self.describe_all(_token_files_among(folder, files, True, self._hints))

    def _suspect_left_out(self, folder: AnyPath, paths: list[AnyPath], ending: str) -> None:
        """Warns of an index whose token file is missing, and of token files in subfolders."""
        names = {path.name for path in paths}
        if index := _INDEXES.get(ending):
            wanted = {name.removesuffix(index) + ending for name in names if name.endswith(index)}
            if missing := wanted - names:
                self._hints.suspect(
                    "missing",
                    f"{folder}: has an index for {min(missing)}, but not that file. Restore it.",
                )
        for subfolder in islice(
            (path for path in paths if not path.suffix), _SUBFOLDERS_TO_LOOK_IN
        ):
            try:
                below = selection.children(subfolder) if is_folder(subfolder) else []
            except DataError as error:  # only a warning, since its files would not be read anyway
                self._hints.suspect("subfolders", str(error))
                continue
            if any(path.suffix == ending for path in below):
                self._hints.suspect(
                    "subfolders",
                    f"{folder}: the {ending} files in its subfolder {subfolder.name} are not "
                    f"read. Choose with a glob, such as '*{ending}' or '**/*{ending}'.",
                )

    def describe_all(self, found: Sequence[AnyPath]) -> list[Description]:
        """Paths that lead to the same tokens, such as a file and its sidecar, count once."""
        # The first path is described alone, since that caches the manifests that the others share.
        describe = paths.with_listings(self.describe_path, found)
        groups = [describe(found[0]), *in_parallel(describe, found[1:])]
        descriptions = {
            tuple(str(file.source) for file in description.files): description
            for group in groups
            for description in group
        }
        _check_bare_endings(descriptions)
        _check_guessed_widths(descriptions.values())
        _check_no_overlap(descriptions)
        return list(descriptions.values())


def _check_bare_endings(descriptions: Mapping[tuple[str, ...], Description]) -> None:
    """Any file can be read as bare tokens, so a second ending suggests a stray match."""
    bare_files = [files[0] for files, d in descriptions.items() if d.format == bare.NAME]
    by_ending = {Path(path).suffix.strip(".0123456789"): path for path in bare_files}
    if len(by_ending) > 1:
        first, second, *_ = by_ending.values()
        raise DataError(
            f"{first} and {Path(second).name}: would both be read as bare tokens, but their "
            "endings differ. Narrow the glob, or list the files."
        )


def _check_guessed_widths(descriptions: Collection[Description]) -> None:
    """Refuses to guess uint16 for a file whose neighbours in the same format state uint32."""
    stated = {
        (description.format, file.dtype): file
        for description in descriptions
        for file in description.files
        if not details_of(description).width_is_guessed
    }
    for description in descriptions:
        is_guessed = details_of(description).width_is_guessed and description.format != bare.NAME
        if is_guessed and (other := stated.get((description.format, "uint32"))):
            raise DataError(
                f"{description.files[0].source}: has no index to give its token type, but "
                f'{other.source} holds uint32. Restore the index, or pass dtype="uint32".'
            )


def _check_no_overlap(file_lists: Iterable[tuple[str, ...]]) -> None:
    seen: set[str] = set()
    for files in file_lists:
        if repeated := seen.intersection(files):
            raise DataError(
                f"{min(repeated)}: is matched both by itself and through a manifest, so it "
                "would be read twice. Open the manifest alone."
            )
        seen.update(files)


def _end_of_advice(path: AnyPath) -> str:
    """Completes a sentence such as "Check the path", for a path that was not found."""
    return f".{path.store.remark}" if isinstance(path, RemotePath) else ", and the working folder."
