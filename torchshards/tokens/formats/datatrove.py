"""datatrove and nanotron: bare tokens in X.ds, with X.ds.index and X.ds.metadata if present."""

from dataclasses import replace

from torchshards.common.errors import DataError
from torchshards.storage.reading import (
    AnyPath,
    beside,
    exists,
    is_file,
    read_array,
    read_bytes,
    size_of,
)
from torchshards.tokens.formats import bare
from torchshards.tokens.formats.base import (
    Description,
    Hints,
    SideIndex,
    TokenFile,
    width_from_index,
)

_SIDE_FILES = (".ds.index", ".ds.metadata", ".ds.loss")


def describe(path: AnyPath, hints: Hints) -> Description | None:
    if path.name.endswith(_SIDE_FILES) and is_file(path):
        side_file, path = path, path.with_suffix("")
        if not exists(path):
            if side_file.suffix != ".metadata":  # A merge leaves that of the total, with no tokens.
                hints.suspect("missing", f"{side_file}: has no {path.name} beside it. Restore it.")
            return Description("datatrove", [])
    if path.suffix != ".ds" or not is_file(path):
        return None
    index, metadata = beside(path, ".index"), beside(path, ".metadata")
    width, tokenizer = _read_metadata(path, metadata) if is_file(metadata) else (None, None)
    if is_file(index):
        indexed_width = width_from_index(path, index, _last_end(index, hints))
        if size_of(path) and width not in (None, indexed_width):
            raise DataError(
                f"{index}: gives tokens of {indexed_width} bytes, but {metadata.name} says "
                f"{width}. Restore both."
            )
        width = width or indexed_width
    if width is None:
        found = bare.describe_headerless(path, hints)
    else:
        ends = SideIndex(index) if is_file(index) else None
        file = TokenFile(path, f"uint{8 * width}", [size_of(path) // width], ends=ends)
        found = Description("datatrove", [file], tokenizer=tokenizer)
    return replace(found, format="datatrove")


def _read_metadata(path: AnyPath, metadata: AnyPath) -> tuple[int, str | None]:
    """Returns the bytes per token and the tokenizer's name.

    The first line is the name, usually followed by "|WIDTH". The second is the number of tokens.
    """
    lines = read_bytes(metadata, 1 << 16).decode(errors="replace").splitlines()
    first, count, *_ = [*lines, "", ""]
    name, _, width = first.strip().rpartition("|") if "|" in first else (first, "", "2")
    actual = str(size_of(path) / int(width)).removesuffix(".0") if width in ("2", "4") else None
    if count.strip() != actual:
        raise DataError(
            f"{metadata}: describes {count:.30} tokens of {width:.30} bytes, but {path.name} has "
            f"{size_of(path):,} bytes. Restore both."
        )
    return int(width), None if name.endswith(f"|{width}") else name


def _last_end(index: AnyPath, hints: Hints) -> int:
    count, excess = divmod(size_of(index), 8)
    skipped = 0 if hints.may_check(8 * count) else max(0, count - 512)
    ends = read_array(index, "<u8", count - skipped, 8 * skipped)
    if excess or (ends[1:] < ends[:-1]).any():
        raise DataError(f"{index}: is not a list of ascending document ends. Restore it.")
    return int(ends[-1]) if count else 0
