"""Decides an input's format from the options, its name and its first bytes."""

import json
import re
from pathlib import Path

from torchshards.common.errors import DataError, warn
from torchshards.storage import arrow_ipc, signatures
from torchshards.text.read import decoding
from torchshards.text.read.chunks import decode, find_field
from torchshards.text.read.options import TextOptions

# Do not rename these formats. A corpus stores hashes of the names to recognise finished work.
FORMAT_BY_SUFFIX = {
    **dict.fromkeys((".jsonl", ".ndjson", ".jsonlines"), "jsonl"),
    **dict.fromkeys((".txt", ".text", ".md", ".rst"), "text"),
    **dict.fromkeys(arrow_ipc.ENDINGS, "arrow"),
    **{f".{name}": name for name in ("json", "csv", "tsv", "parquet")},
}
_WARC_SUFFIXES = (".warc", ".wet", ".wat")
_TAR_SUFFIXES = (".tar", ".tgz", ".txz", ".tbz2", ".tzst")
_MARKUP_SUFFIXES = (".html", ".htm", ".xhtml", ".xml", ".svg", ".md", ".rst", ".php", ".jsp")
_TABLE_MAGIC = {b"PAR1\x15": "parquet", b"ARROW1\0": "arrow", b"\xff\xff\xff\xff": "arrow"}
_COMPRESSIONS = ("gzip", "zstd", "bz2", "xz")


class NotText(DataError):
    """The file is binary, so none of it can be read as text."""


def _suffix(name: str) -> str:
    """The suffix without that of any compression: ".jsonl" for a.jsonl.gz."""
    path = Path(name.lower())
    return Path(path.stem).suffix if path.suffix in decoding.SUFFIXES else path.suffix


def format_by_name(name: str) -> str | None:
    return FORMAT_BY_SUFFIX.get(_suffix(name))


def is_data(name: str, wanted: str | None) -> bool:
    """Whether a file in a folder or archive is read.

    If the user stated a format, files with unknown suffixes are read, and other formats are not.
    """
    kind = format_by_name(name)
    if wanted is None:
        return kind is not None
    return kind in (None, wanted) or {kind, wanted} in ({"json", "jsonl"}, {"csv", "tsv"})


def is_warc_name(name: str) -> bool:
    return _suffix(name) in _WARC_SUFFIXES


def is_tar_name(name: str) -> bool:
    return _suffix(name) in _TAR_SUFFIXES


def is_archive_name(name: str) -> bool:
    """A name like part_data.xz counts too, since OpenWebText names its tar archives that way."""
    suffix = _suffix(name)
    is_only_compressed = not suffix and Path(name.lower()).suffix in decoding.SUFFIXES
    return is_only_compressed or suffix in (*_TAR_SUFFIXES, *_WARC_SUFFIXES)


def table_format(head: bytes, options: TextOptions) -> str | None:
    if options.format in ("parquet", "arrow"):
        return options.format
    return next((kind for magic, kind in _TABLE_MAGIC.items() if head.startswith(magic)), None)


def archive_format(name: str, head: bytes, options: TextOptions) -> str | None:
    """Returns "tar", "warc" or None. `head` is the start of the decompressed content."""
    kind = found.kind if (found := signatures.identify(head)) else None
    # The oldest tar headers have no magic number, but they too pad a name with NUL bytes.
    if kind == "tar" or (kind is None and is_tar_name(name) and 0 in head[:512]):
        return "tar"
    if kind == "warc" and re.search(rb"(?im)^WARC-Type:", head[: signatures.HEAD_BYTES]):
        _check_has_no_fields(name, options)
        return "warc"
    return None


def check_is_text(name: str, head: bytes, options: TextOptions, in_archive: bool = False) -> None:
    """Refuses a file that is surely not text, and warns if it looks like a failed download."""
    signatures.refuse_lfs_pointer(name, head)
    if table := table_format(head, options):
        raise DataError(f"{name}: {table} data must be a plain file. Unpack or save it first.")
    found = signatures.identify(head)
    if found and found.kind in _COMPRESSIONS:
        raise DataError(f"{name}: is compressed twice. Decompress it once.")
    if found and found.kind == "zip":
        raise NotText(
            f"{name}: is a ZIP archive or an Office file. Unpack it, or export it as CSV."
        )
    if found and not found.is_text:
        raise NotText(str(found.error(name)))
    # A web crawl holds error pages as documents, so inside an archive they are not suspicious.
    if found and found.kind in ("html", "xml", "error reply") and not in_archive:
        _check_web_page(name, head, options, found)
    if not options.format and (kind := format_by_name(name)) in ("parquet", "arrow"):
        raise DataError(f"{name}: has no {kind} header. Copy it again, or pass format=.")


def _check_web_page(
    name: str, head: bytes, options: TextOptions, found: signatures.Signature
) -> None:
    """Handles a file that looks like a web page or a server's error message.

    It is refused where a table or an archive was expected. As plain text it may be meant.
    """
    kind = options.format or format_by_name(name)
    is_json = head.lstrip(b"\xef\xbb\xbf \t\r\n").startswith(b"{")
    if is_json and kind not in ("text", "parquet", "arrow"):
        return  # Real records may have a field named "message". A missing field fails later.
    is_error = found.kind == "error reply"
    is_named_as_archive = _suffix(name) in (*_TAR_SUFFIXES, *_WARC_SUFFIXES, ".zip")
    is_named_as_compressed = Path(name.lower()).suffix in decoding.SUFFIXES
    if kind not in (None, "text") or is_named_as_archive or (is_error and is_named_as_compressed):
        raise found.error(name)
    is_expected = _suffix(name) in _MARKUP_SUFFIXES or options.format == "text"
    # Source code holds XML under countless endings, such as .xsd, .plist and .csproj.
    is_expected |= found.kind == "xml" and kind is None and _suffix(name) != ""
    if is_error or not is_expected:
        warn(f"{name}: looks like {found.what}, but is read as text. {found.way_out}.")


def _check_has_no_fields(name: str, options: TextOptions) -> None:
    if options.text_field != TextOptions.text_field:
        raise DataError(f"{name}: is read as plain text, which has no fields. Pass format=.")


def text_format(name: str, head: bytes, options: TextOptions) -> str:
    """The format of a text file. `head` is the start of its content, converted to UTF-8."""
    kind = options.format or format_by_name(name)
    if head[:4096].count(0) > len(head[:4096]) / 100 + 1 or (kind is None and 0 in head[:4096]):
        raise NotText(
            f"{name}: is not text: it holds NUL bytes. Open token files with ts.open; for UTF-16 "
            'or UTF-32 without a byte order mark, pass encoding= (--encoding), such as "utf-16-le".'
        )
    if kind in (None, "json", "jsonl"):
        kind = _json_or_jsonl(head, kind)
    if kind is None:
        cells = re.split(r"[,;\t|]", decode(head.lstrip().partition(b"\n")[0]).replace('"', ""))
        is_table = len(cells) > 1 and find_field(cells, options.text_field) is not None
        if is_table or re.match(rb"\s*\[\s*\d+\s*,", head):
            raise DataError(f"{name}: looks like a table or ids. Pass format= (--format).")
    if kind in (None, "text"):
        _check_has_no_fields(name, options)
    return kind or "text"


def _json_or_jsonl(head: bytes, kind: str | None) -> str | None:
    """Returns "json", "jsonl", or None for neither. `kind` is what the name or options suggest.

    The content decides, because JSONL files are often named .json, and JSON arrays .jsonl.
    """
    if re.match(rb'\s*\[\s*[{"]' if kind is None else rb'\s*\[\s*([{"\[\]]|null|$)', head):
        return "json"
    if kind == "jsonl" or (kind is None and not re.match(rb'\s*\{\s*"', head)):
        return kind
    first_line, newline, _ = head.lstrip().replace(b"\r", b"\n").partition(b"\n")
    try:
        is_object = isinstance(json.loads(decode(first_line)), dict)
    except (ValueError, RecursionError):
        is_object = not newline and first_line.startswith(b'{"')  # The line goes past `head`.
    return "jsonl" if is_object else "json"
