"""Identifies the type of a file from its first bytes.

Any two token ids spell a four-byte magic number sooner or later. So a short magic number counts
only if the bytes after it fit the format too.
"""

import re
import struct
import zlib
from collections.abc import Callable
from http import HTTPStatus
from typing import NamedTuple

from torchshards import _C
from torchshards.common.errors import DataError

HEAD_BYTES = 4096  # as much of a file as `identify` needs


class Signature(NamedTuple):
    """A type of file, and how to recognise it."""

    kind: str  # for code to compare with
    what: str  # completes "the file is ..."
    way_out: str  # the advice to give if such a file cannot be used
    matches: Callable[[bytes], object]
    is_text: bool = False  # a text document, or a file of byte tokens, may rightly start this way

    def error(self, path: object) -> DataError:
        return DataError(f"{path}: is {self.what}. {self.way_out}.")


def _starts(pattern: bytes) -> Callable[[bytes], object]:
    return re.compile(pattern, re.DOTALL).match


def _is_gzip(head: bytes) -> bool:
    if not head.startswith(b"\x1f\x8b\x08") or len(head) < 4:
        return False
    try:
        zlib.decompressobj(wbits=31).decompress(head, 1 << 16)
    except zlib.error:
        return False
    return True


def _is_zlib(head: bytes) -> bool:
    """A zlib header is only two bytes, so all of `head` must also decompress without error."""
    if not re.match(rb"\x78[\x01\x5e\x9c\xda]", head):
        return False
    stream = zlib.decompressobj()
    try:
        stream.decompress(head)
    except zlib.error:
        return False
    return stream.eof or len(head) == HEAD_BYTES


def _is_zstd(head: bytes) -> bool:
    if re.match(rb"\x50\x2a\x4d\x18\x04\0\0\0", head):  # pzstd's note of the next frame's size
        head = head[12:]
    if not head.startswith(b"\x28\xb5\x2f\xfd"):
        return False
    head = head.ljust(24, b"\0")
    flags, has_window = head[4], not head[4] & 0x20
    dictionary_bytes = (0, 1, 2, 4)[flags & 3]
    size_bytes = (0 if has_window else 1, 2, 4, 8)[flags >> 6]
    block_at = 5 + has_window + dictionary_bytes + size_bytes
    block = int.from_bytes(head[block_at : block_at + 3], "little")
    has_reserved_bits = flags & 0x18 or block & 6 == 6
    window_fits = not has_window or head[5] >> 3 <= 21
    return not has_reserved_bits and window_fits and block >> 3 <= 128 << 10


def _first_zip_member(head: bytes) -> str | None:
    if not head.startswith(b"PK\x03\x04"):
        return None
    version, method, name_bytes = struct.unpack_from("<4xBx2xH16xH", head.ljust(30, b"\0"))
    name = head[30 : 30 + name_bytes]
    is_named = len(head) < 30 or (0 < name_bytes < 1024 and min(name, default=32) >= 32)
    return name.decode("latin-1") if version <= 63 and method <= 99 and is_named else None


def _is_torch_zip(head: bytes) -> bool:
    return (_first_zip_member(head) or "").endswith("/data.pkl")


def _is_npz(head: bytes) -> bool:
    return (_first_zip_member(head) or "").endswith(".npy")


def _is_hdf5(head: bytes) -> bool:
    return any(head.startswith(b"\x89HDF\r\n\x1a\n", at) for at in (0, 512, 1024, 2048))


def _is_arrow(head: bytes) -> bool:
    """A file has a magic number. A stream starts with a marker and then its schema."""
    if head.startswith(b"ARROW1\0\0"):
        return True
    marker, size, root = struct.unpack_from("<iII", head.ljust(12, b"\0"))
    if marker != -1 or size % 8 or root % 4 or not 8 <= root < min(size, 64) or size > 1 << 28:
        return False
    to_vtable = int.from_bytes(head[8 + root : 12 + root], "little", signed=True)
    return 4 < abs(to_vtable) < 64 and to_vtable % 2 == 0


def _is_tfrecord(head: bytes) -> bool:
    """TFRecord has no magic number, but its first record's length has a masked CRC-32C."""
    if len(head) < 16 or any(head[4:8]):
        return False
    crc = _C.crc32c(head[:8], 0)
    return ((crc >> 15 | crc << 17) + 0xA282EAD8) % 2**32 == int.from_bytes(head[8:12], "little")


_PICKLE = (
    rb"\x80[\x04\x05]\x95...\0\0\0\0\0(?:[\]})(\x8f]|\x8c.[\w.]+\x94|[BC\x8a\x96]|\x8c.\w+)"
    rb"|\x80[\x02\x03]\(?(?:c[\w.]+\n[\w.]+\n|[\]}]q[\0\1](?:\(|[\]}]q[\1\2]|X..\0\0))"
    rb"|\x80[\x04\x05]\]\x94\(?[BX\x96]"  # a list of large strings has no frame
    rb"|(?:\x80[\x02\x03]|[\]}]q\0.{0,32}?)\((?:K.|M..|J....){3}"  # integers
    rb"|(?:[\x80(\]}].{0,64}?)?c[\w.]{5,}\n[\w.]+\n(?:p[0-9]+\n|q[\0-\x09])"  # a class's name
    rb"|\(lp0\n(?:\(lp1\n)?[IL][0-9]+L?\n"  # protocol 0
    rb"|\x80\x02\x8a\x0a\x6c\xfc\x9c\x46\xf9\x20\x6a\xa8"  # torch.save before ZIP archives
)
_SPACE = rb"(?:\xef\xbb\xbf)?\s*"
_STATUS_LINES = "|".join(f"{status.value}:? {status.phrase}" for status in HTTPStatus).encode()
_SHORT_REPLY = (
    rb"(?i)(?:" + _STATUS_LINES + rb"|(?:entry |repository |revision )?not found"
    rb"|unauthorized|forbidden|access denied|too many requests|internal server error"
    rb"|invalid (?:username or password|credentials)[ -~]*"
    rb"|access to (?:model|dataset) \S+ is restricted[ -~]*"
    rb"|[a-z ]+\. redirecting to [!-~]+)\.?\s*\Z"
)
_DOWNLOAD = "If a download failed, check its URL and credentials, and download it again"
_DECOMPRESS = "Decompress it"
_UNPACK = "Unpack it"
_EXPORT = "Load it with the tool that wrote it, and save its ids with numpy.save"

LFS_POINTER = Signature(
    "lfs",
    "a Git LFS pointer, not the data",
    "Run `git lfs pull`",
    _starts(_SPACE + rb"version https://(?:git-lfs|hawser)"),
)
ANNEX_POINTER = Signature(
    "annex",
    "a git-annex pointer, not the data",
    "Run `git annex get`",
    _starts(rb"(?:(?:\.\./)*\.git)?/annex/objects/[!-~]+\s*\Z"),
)
PICKLE = Signature("pickle", "a pickle", _EXPORT, _starts(_PICKLE))

# The first that matches counts.
# fmt: off
SIGNATURES = (
    LFS_POINTER,
    ANNEX_POINTER,
    Signature("gzip", "gzip-compressed", _DECOMPRESS, _is_gzip),
    Signature("zstd", "zstd-compressed", _DECOMPRESS, _is_zstd),
    Signature("zlib", "zlib-compressed, as joblib.dump can leave it", _EXPORT, _is_zlib),
    Signature("bz2", "bzip2-compressed", _DECOMPRESS, _starts(rb"BZh[1-9](?:1AY&SY|\x17rE8P\x90)")),
    Signature("xz", "xz-compressed", _DECOMPRESS, _starts(rb"\xfd7zXZ\0\0[\0\1\4\x0a]")),
    Signature("lz4", "lz4-compressed", _DECOMPRESS, _starts(rb'\x04"M\x18[@-}][@P`p]')),
    Signature("snappy", "snappy-compressed", _DECOMPRESS, _starts(rb"\xff\x06\0\0sNaPpY")),
    Signature("torch", "a ZIP archive that torch.save wrote", _EXPORT, _is_torch_zip),
    Signature("npz", "a ZIP archive of NumPy arrays (.npz)", _UNPACK, _is_npz),
    Signature("zip", "a ZIP archive", _UNPACK, lambda head: _first_zip_member(head) is not None),
    Signature("7z", "a 7z archive", _UNPACK, _starts(rb"7z\xbc\xaf\x27\x1c\0")),
    Signature("tar", "a tar archive", _UNPACK, _starts(rb".{257}ustar(?:\x0000|  \0)")),
    Signature("safetensors", "a safetensors file", _EXPORT,
              _starts(rb'....\0\0\0\0\{\s*"(?:__metadata__"|.*?"(?:dtype|shape|data_offsets)")')),
    PICKLE,
    Signature("gguf", "a GGUF model", "Leave it out", _starts(rb"GGUF[\1-\4]\0\0\0")),
    Signature("ggml", "a GGML model", "Leave it out", _starts(rb"(?:tj|fm)gg[\1-\3]\0\0\0")),
    Signature("msgpack", "a MessagePack file", _EXPORT,
              _starts(rb"[\x81-\x9f\xdc\xdd].{0,64}?(?:\xcd..){8}")),
    Signature("avro", "an Avro file", _EXPORT, _starts(rb"Obj\x01..avro\.")),
    Signature("feather", "a Feather file of version 1", _EXPORT, _starts(rb"FEA1\0\0\0\0")),
    Signature("matlab", "a MATLAB file", _EXPORT, _starts(rb"MATLAB 5\.0 MAT-file,? Platform")),
    Signature("hdf5", "an HDF5 file", _EXPORT, _is_hdf5),
    Signature("npy", "a NumPy array", "Open it with ts.open",
              _starts(rb"\x93NUMPY[\1-\3]\0")),
    Signature("parquet", "a Parquet file", "Read it with `torchshards prepare`",
              _starts(rb"PAR1\x15[\0\2\4\6][\x15\x19]")),
    Signature("arrow", "an Arrow file", "Open it with ts.open", _is_arrow),
    Signature("tfrecord", "a TFRecord file", _EXPORT, _is_tfrecord),
    Signature("riegeli", "an ArrayRecord or Riegeli file", _EXPORT,
              _starts(rb"\x83\xaf\x70\xd1\x0d\x88\x4a\x3f")),
    Signature("sqlite", "an SQLite database", _EXPORT, _starts(rb"SQLite format 3\0")),
    Signature("lmdb", "an LMDB database", _EXPORT, _starts(rb"\0{10}\x08\0....\xde\xc0\xef\xbe")),
    Signature("megatron index", "a Megatron index", "Name it *.idx, beside its *.bin",
              _starts(rb"(?:MMID|TNT)IDX\0\0")),
    Signature("litgpt", "a packed file of lit-gpt or TinyLlama", "Open it with ts.open",
              _starts(rb"LITPKDS")),
    Signature("fast-llm", "a dataset of Fast-LLM", _EXPORT, _starts(rb"fast_llm_prepared_dataset")),
    Signature("pdf", "a PDF", "Extract its text first", _starts(rb"%PDF-[12]\.[0-9]")),
    Signature("office", "an old Office file", "Export it as CSV or text",
              _starts(rb"\xd0\xcf\x11\xe0\xa1\xb1\x1a\xe1")),
    Signature("warc", "a WARC or WET file", "Read it with `torchshards prepare`",
              _starts(rb"WARC/[01]\.[0-9]+\r?\n"), is_text=True),
    Signature("error reply", "a server's error message, not the data", _DOWNLOAD,
              _starts(_SHORT_REPLY), is_text=True),
    Signature("error reply", "a server's error message in XML, not the data", _DOWNLOAD,
              _starts(_SPACE + rb"(?:<\?xml[^>]*>\s*)?<Error[ >].*?<Code>"), is_text=True),
    Signature("error reply", "a server's error message in JSON, not the data", _DOWNLOAD,
              _starts(_SPACE + rb'\{\s*"(?:errors?|message|detail)"\s*:'), is_text=True),
    Signature("html", "an HTML page", _DOWNLOAD,
              _starts(rb"(?i)" + _SPACE + rb"<(?:!doctype html|html(?:>\s*<|\s+\w+))"),
              is_text=True),
    Signature("xml", "an XML document", _DOWNLOAD, _starts(_SPACE + rb"<\?xml version"),
              is_text=True),
    Signature("json", "JSON", "Read it with `torchshards prepare`",
              _starts(_SPACE + rb'(?:\[\s*)?\{\s*"[ !#-~]+"\s*:[\s -~]{6}'), is_text=True),
)
# fmt: on


def identify(head: bytes) -> Signature | None:
    """Returns None for an unknown type, such as bare tokens. `head` is the file's first bytes."""
    head = head[:HEAD_BYTES]
    return next((signature for signature in SIGNATURES if signature.matches(head)), None)


def refuse_lfs_pointer(path: object, head: bytes) -> None:
    """Raises DataError if these first bytes of `path` are a pointer of Git LFS or git-annex."""
    for pointer in (LFS_POINTER, ANNEX_POINTER):
        if pointer.matches(head[:HEAD_BYTES]):
            raise pointer.error(path)
