"""What every kind of object storage has in common: retries, listings, and keeping secrets."""

import hashlib
import re
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from torchshards.errors import DataError
from torchshards.storage.cache import Cache
from torchshards.storage.retry import Backoff

Result = TypeVar("Result")
_LOOK_UPS_BEFORE_LISTING = 16
SAMPLED = "sampled "


class Info(NamedTuple):
    size: int
    version: str  # changes whenever the bytes do
    is_folder: bool = False

    def check(self, size: int | None, version: str) -> None:
        if size != self.size or (version != self.version and not self.version.startswith(SAMPLED)):
            raise Changed


FOLDER = Info(0, "", True)
Listing = dict[str, Info | None]  # by name; None where only the name is known


class Changed(Exception):
    """The object is no longer the version that was opened."""


class Refused(Exception):
    """A fault that will not pass."""


class Store(ABC):
    """It remembers what it has seen, so every read is of the version that it saw first."""

    def __init__(self, url: str, options: Mapping[str, Any], cache: Cache) -> None:
        self._url, self._options, self.cache = url, dict(options), cache
        self._infos: dict[str, Info | None] = {}
        self._listings: dict[str, Listing | None] = {}
        self._look_ups: Counter[str] = Counter()
        self.remark = ""  # on why something may seem to be missing

    start: str  # the key of the URL that it was made for
    _lists_everything = True

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._url, self._options, self.cache)

    @abstractmethod
    def show(self, key: str) -> str:
        """Its URL, without credentials."""

    @abstractmethod
    def identify(self, key: str) -> str:
        """Tells it from objects of that name elsewhere. It may hold secrets: hash it."""

    @abstractmethod
    def _look_up(self, key: str) -> Info | None: ...

    @abstractmethod
    def _list(self, key: str) -> Listing | None:
        """None if it cannot be listed."""

    @abstractmethod
    def _read(self, key: str, info: Info, start: int, stop: int) -> Iterator[bytes]:
        """Raises Changed rather than give bytes of another version."""

    def _upload(self, file: Path, key: str) -> None:
        raise Refused("it can only be read")

    def _will_pass(self, error: Exception) -> bool:
        lasting = (Refused, FileNotFoundError, PermissionError, ValueError, TypeError)
        return not isinstance(error, lasting)

    def info(self, key: str) -> Info | None:
        folder, _, name = key.rpartition("/")
        infos = self._infos
        if key not in infos:
            self._look_ups[folder] += 1
            # The folder that was asked for is going to be needed whole. Any other may be huge.
            enough = 2 if folder == self.start else _LOOK_UPS_BEFORE_LISTING
            if self._lists_everything and self._look_ups[folder] >= enough:
                self.listing(folder)
            listing = self._listings.get(folder)
            if self._lists_everything and listing and name not in listing:
                return None
            found = (listing or {}).get(name) or self._retried(key, lambda: self._look_up(key))
            if found and not found.is_folder and not found.version:
                found = found._replace(version=self._sampled_version(key, found.size))
            infos.setdefault(key, found)
        return infos[key]

    def _sampled_version(self, key: str, size: int) -> str:
        """Where the server gives none. It shows a change at the next open, but not before."""
        digest = hashlib.sha256()
        for start in sorted({0, size // 2, max(0, size - 4096)}):
            for part in self.read(key, Info(size, SAMPLED), start, min(size, start + 4096)):
                digest.update(part)
        return SAMPLED + digest.hexdigest()

    def listing(self, key: str) -> Listing | None:
        listings = self._listings
        if key not in listings:
            listings.setdefault(key, self._retried(key, lambda: self._list(key)))
        return listings[key]

    def read(self, key: str, info: Info, start: int, stop: int) -> list[bytes]:
        """Exactly these bytes of that version, in the parts that they came in.

        A cut connection is taken up where it ended.
        """
        parts: list[bytes] = []
        reached = start

        def attempt() -> None:
            nonlocal reached
            for part in self._read(key, info, reached, stop):
                parts.append(part)
                reached += len(part)
            if reached > stop:
                raise Refused("the server sent more than was asked for")
            if reached < stop:
                raise ConnectionError(f"the connection ended at byte {reached:,}")

        if start < stop:
            self._retried(key, attempt, lambda: reached)
        return parts

    def upload(self, file: Path, key: str) -> None:
        self._retried(key, lambda: self._upload(file, key), verb="written")
        self.forget()

    def forget(self) -> None:
        """For a folder that is being written to."""
        self._infos, self._listings, self._look_ups = {}, {}, Counter()

    def _retried(
        self,
        key: str,
        attempt: Callable[[], Result],
        progress: Callable[[], int] = lambda: 0,
        verb: str = "read",
    ) -> Result:
        backoff, furthest = Backoff(), progress()
        while True:
            try:
                return attempt()
            except (DataError, ImportError):
                raise
            except Changed:
                message = "changed on the server after it was opened. Restore it, or open it again"
                break
            except Exception as error:
                if self._will_pass(error):
                    if progress() > furthest:
                        backoff, furthest = Backoff(), progress()
                        continue
                    if backoff.wait():
                        continue
                    way_out = "Try again later, or raise TORCHSHARDS_RETRY_SECONDS"
                else:
                    way_out = "Check the URL, and the credentials or storage_options="
                cause = self._without_secrets(str(error) or type(error).__name__)
                message = f"cannot be {verb} ({cause}). {way_out}"
                break
        # Out here, so that the library's own exception is not even its hidden context.
        raise DataError(f"{self.show(key)}: {message}.")

    def _without_secrets(self, text: str) -> str:
        text = re.sub(r"\?\S*=[^'\"]*", "?...", re.sub(r"://\S*:\S*@", "://", text))
        for secret in sorted(_strings_in(self._options), key=len, reverse=True):
            text = text.replace(secret, "...") if len(secret) > 3 else text
        return text[:300]


def _strings_in(options: Mapping[str, Any]) -> Iterator[str]:
    for name, value in options.items():
        if isinstance(value, Mapping):
            yield from _strings_in(value)
        elif isinstance(value, str) and "endpoint" not in name:
            yield from (value, value.strip())  # a token from a file may end in a newline
