"""A shard that is compressed as a whole. It is unpacked into the cache when it is needed."""

import hashlib
from dataclasses import dataclass, field

from torchshards.common.errors import DataError
from torchshards.storage import codecs
from torchshards.storage.cache.folder import Cache
from torchshards.storage.remote.path import AnyPath, RemotePath


@dataclass(frozen=True)
class Compressed:
    path: AnyPath
    codec: str
    size: int  # in bytes, once unpacked
    cache: Cache
    checksum: tuple[str, str] | None = None  # a hashlib algorithm, and the unpacked digest
    cache_key: str = field(init=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "cache_key", self._key_now())

    def __str__(self) -> str:
        return str(self.path)

    def _key_now(self) -> str:
        if isinstance(self.path, RemotePath):
            return f"unpacked {self.path.cache_key}"
        status = self.path.stat()
        return f"unpacked {self.path} {status.st_size} {status.st_mtime_ns} {status.st_ino}"

    def fetch_parts(self, start: int, stop: int) -> list[bytes]:
        """Unpacks bytes [start, stop), and returns them in consecutive parts."""
        try:
            with self.path.open("rb") as file, codecs.open_compressed(self.codec, file) as unpacked:
                unpacked.seek(start)
                # `stop` comes from a manifest that may be wrong, so memory is taken in steps.
                # Asking for one byte past the end reveals a file that is too long.
                parts, left = [], stop - start + (stop == self.size)
                while left and (part := unpacked.read(min(left, 1 << 24))):
                    parts.append(part)
                    left -= len(part)
            cause = (
                ""
                if sum(map(len, parts)) == stop - start
                else f"it does not hold {self.size:,} bytes"
            )
            if self.checksum and stop - start == self.size:
                digest = hashlib.new(self.checksum[0], b"".join(parts), usedforsecurity=False)
                cause = cause if digest.hexdigest() == self.checksum[1] else "it fails its checksum"
            if self._key_now() != self.cache_key:
                cause = "it changed after it was opened"
        except codecs.damage_errors(self.codec) as error:
            cause = str(error)
        if cause:
            raise DataError(f"{self.path}: cannot be unpacked ({cause}). Restore the file.")
        return parts
