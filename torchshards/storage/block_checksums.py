"""Tables with a CRC-32C for each block of a file. csrc/io/checked_file.h reads through them."""

from torchshards import _C

_BLOCK_BYTES, _ENTRY_BYTES = _C.CHECKSUM_BLOCK_BYTES, 4
WAY_OUT = (
    "Restore it, or prepare the corpus again with force=True. "
    "`torchshards verify` checks the other files."
)


def table_bytes(size: int) -> int:
    return -(-size // _BLOCK_BYTES) * _ENTRY_BYTES


class BlockChecksums:
    """Makes the table of a file that is written in parts of any size."""

    def __init__(self) -> None:
        self._table = bytearray()
        self._unfinished_block = b""

    def update(self, data: bytes | memoryview) -> None:
        if not (view := memoryview(data)).nbytes:
            return
        view = view.cast("B")
        held = len(self._unfinished_block)
        if (whole := (held + len(view)) // _BLOCK_BYTES * _BLOCK_BYTES - held) > 0:
            self._table += _C.block_checksums([self._unfinished_block, view[:whole]])
            self._unfinished_block, view = b"", view[whole:]
        self._unfinished_block += view

    def table(self) -> bytes:
        return bytes(self._table) + _C.block_checksums([self._unfinished_block])
