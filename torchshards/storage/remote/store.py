"""What every kind of object storage has in common: look-ups, listings and checked reads."""

import hashlib
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from torchshards.common.errors import DataError
from torchshards.storage.cache.folder import Cache
from torchshards.storage.deadline import VARIABLE, progress, retry_seconds
from torchshards.storage.remote.redaction import without_secrets
from torchshards.storage.remote.retry import Refused, retried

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


class Denied(Refused):
    """Access was refused, in a way that some servers also answer for a key that is not there."""


class AccessError(DataError):
    """What `Denied` becomes once it names the object and holds no secret."""

    def __init__(self, message: str, cause: str = "") -> None:
        super().__init__(message)
        self.cause = cause


def _will_pass(error: Exception) -> bool:
    lasting = (Refused, Changed, FileNotFoundError, PermissionError, IsADirectoryError)
    return not isinstance(
        error, (*lasting, ValueError, TypeError, ImportError, NotImplementedError)
    )


class Store(ABC):
    """It remembers what it has seen, so every read is of the version that it saw first."""

    def __init__(self, url: str, options: Mapping[str, Any], cache: Cache) -> None:
        self._url, self._options, self.cache = url, dict(options), cache
        self._infos: dict[str, Info | None] = {}
        self._listings: dict[str, Listing | None] = {}
        self._look_ups: Counter[str] = Counter()
        self._not_listed: set[str] = set()  # folders whose listing failed, and was not needed
        self.remark = ""  # on why something may seem to be missing

    start: str  # the key of the URL that it was made for
    lists_everything = True

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._url, self._options, self.cache)

    @abstractmethod
    def show(self, key: str) -> str:
        """Its URL, without credentials."""

    @abstractmethod
    def identify(self, key: str) -> str:
        """Tells it from objects of that name elsewhere. It may hold secrets: hash it."""

    @abstractmethod
    def _look_up(self, key: str) -> Info | None:
        """None if nothing is there. Like `_list`, it sends its requests through `_retried`."""

    @abstractmethod
    def _list(self, key: str) -> Listing | None: ...

    @abstractmethod
    def _read(self, key: str, info: Info, start: int, stop: int) -> Iterator[bytes]:
        """One attempt. It raises Changed rather than give bytes of another version."""

    def _on_read_timeout(self, count: int) -> None:  # noqa: B027
        """Called before a read of `count` bytes, which timed out, is tried again."""

    def info(self, key: str) -> Info | None:
        """None only if nothing is there, or if the server will not say: see `_settle_denied`."""
        folder, _, name = key.rpartition("/")
        infos = self._infos
        if key not in infos:
            self._list_if_worthwhile(folder)
            listing = self._listings.get(folder)
            if self.lists_everything and listing and name not in listing:
                return None
            try:
                found = (listing or {}).get(name) or self._look_up(key)
            except AccessError as error:
                found = self._settle_denied(key, error)
            if found and not found.is_folder and not found.version:
                found = found._replace(version=self._sampled_version(key, found.size))
            infos.setdefault(key, found)
        return infos[key]

    def _list_if_worthwhile(self, folder: str) -> None:
        """One listing answers all later look-ups."""
        self._look_ups[folder] += 1
        # The folder that was asked for is going to be needed whole. Any other may be huge.
        enough = 2 if folder == self.start else _LOOK_UPS_BEFORE_LISTING
        if self.lists_everything and self._look_ups[folder] >= enough:
            try:
                self._listing_if_allowed(folder)
            except DataError:
                if folder == self.start:
                    raise
                self._not_listed.add(folder)  # look-ups can do without, and report their own faults

    def _settle_denied(self, key: str, error: AccessError) -> Info | None:
        """Whoever may not list a bucket is denied every key that is not there.

        So the folder's listing decides. Without one, the key has to count as missing, or no format
        with an optional file could be opened in such a bucket.
        """
        folder, slash, name = key.rpartition("/")
        listing = self._listing_if_allowed(folder) if slash else None
        if listing and name in listing:
            if not listing[name]:
                raise error
            return listing[name]
        if listing is None or not self.lists_everything:
            self.remark = f" Access was refused ({error.cause}), so check the credentials too."
        return None

    def _sampled_version(self, key: str, size: int) -> str:
        """Where the server gives none. It shows a change at the next open, but not before."""
        digest = hashlib.sha256()
        for start in sorted({0, size // 2, max(0, size - 4096)}):
            for part in self.read(key, Info(size, SAMPLED), start, min(size, start + 4096)):
                digest.update(part)
        return SAMPLED + digest.hexdigest()

    def listing(self, key: str) -> Listing | None:
        """None if there is no such folder. One that may not be listed raises AccessError."""
        listings = self._listings
        if key not in listings:
            listings.setdefault(key, self._list(key))
        return listings[key]

    def _listing_if_allowed(self, key: str) -> Listing | None:
        if key not in self._not_listed:
            try:
                return self.listing(key)
            except AccessError:
                self._not_listed.add(key)
        return None

    def read(self, key: str, info: Info, start: int, stop: int) -> list[bytes]:
        """Exactly these bytes of that version, in the parts that they came in.

        A cut connection is taken up where it ended.
        """
        parts: list[bytes] = []
        reached = start

        def attempt() -> None:
            nonlocal reached
            if reached == stop:  # the last attempt failed only after its last byte
                return
            for part in self._read(key, info, reached, stop):
                with progress(len(part)):
                    parts.append(part)
                    reached += len(part)
            if reached > stop:
                raise Refused("the server sent more than was asked for")
            if reached < stop:
                raise ConnectionError(f"the connection ended at byte {reached:,}")

        def will_pass(error: Exception) -> bool:
            if isinstance(error, TimeoutError):
                self._on_read_timeout(stop - reached)
            return _will_pass(error)

        if start < stop:
            self._retried(key, attempt, will_pass=will_pass, position=lambda: reached)
        return parts

    def upload(self, file: Path, key: str) -> None:
        raise DataError(f"{self.show(key)}: can only be read. Write to a folder or a bucket.")

    def forget(self) -> None:
        """For a folder that is being written to."""
        self._infos, self._listings, self._look_ups, self._not_listed = {}, {}, Counter(), set()

    def _retried(
        self,
        key: str,
        attempt: Callable[[], Result],
        verb: str = "read",
        will_pass: Callable[[Exception], bool] = _will_pass,
        **retry_options: Any,
    ) -> Result:
        """Every failure becomes a DataError that holds no secret."""
        name = self.show(key)
        retry_seconds()  # a bad setting is no fault of the server
        try:
            return retried(name, attempt, will_pass, **retry_options)
        except (DataError, ImportError):
            raise
        except Changed:
            failure = DataError(
                f"{name}: changed on the server after it was opened. Restore it, or open it again."
            )
        except Exception as error:
            cause = without_secrets(str(error) or type(error).__name__, self._options)
            way_out = (
                f"Try again later, or raise {VARIABLE}"
                if _will_pass(error)
                else "Check the URL, and the credentials or storage_options="
            )
            message = f"{name}: cannot be {verb} ({cause}). {way_out}."
            failure = (
                AccessError(message, cause) if isinstance(error, Denied) else DataError(message)
            )
        # Out here, so that the library's own exception is not even its hidden context.
        raise failure
