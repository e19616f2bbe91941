"""The base class of every kind of object storage: cached look-ups, listings and checked reads."""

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


class Info(NamedTuple):
    """What a look-up found under a key."""

    size: int
    version: str  # changes whenever the bytes do
    is_folder: bool = False
    is_sampled: bool = False  # the server gave no version, so it is a hash of some of the bytes

    def check(self, size: int | None, version: str) -> None:
        """Raises Changed unless a response's size and version are those of this object."""
        if size != self.size or (version != self.version and not self.is_sampled):
            raise Changed


FOLDER = Info(0, "", True)
Listing = dict[str, Info | None]  # by name; None where only the name is known


class Changed(Exception):
    """The object is no longer the version that was opened."""


class Denied(Refused):
    """Access was refused, in a way that some servers also answer for a key that is not there."""


class AccessError(DataError):
    """The user's form of `Denied`: its message names the object and holds no secret."""

    def __init__(self, message: str, cause: str = "") -> None:
        super().__init__(message)
        self.cause = cause


def _is_transient(error: Exception) -> bool:
    permanent = (Refused, Changed, FileNotFoundError, PermissionError, IsADirectoryError)
    return not isinstance(
        error, (*permanent, ValueError, TypeError, ImportError, NotImplementedError)
    )


class Store(ABC):
    """One server or bucket, as it was when it was first looked at.

    Look-ups are cached, so every read is of the version that was seen first. Callers use `info`,
    `listing` and `read`. A subclass implements the abstract methods.
    """

    def __init__(self, url: str, options: Mapping[str, Any], cache: Cache) -> None:
        self.url, self.options, self.cache = url, dict(options), cache
        self._infos: dict[str, Info | None] = {}
        self._listings: dict[str, Listing | None] = {}
        self._look_ups: Counter[str] = Counter()
        self._not_listed: set[str] = set()  # folders whose listing failed, and was not needed
        self.remark = ""  # a sentence for errors about a missing file, if access was refused

    start: str  # the key of the URL that it was made for
    lists_everything = True  # whether a name that is not in a listing is surely missing

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.url, self.options, self.cache)

    @abstractmethod
    def show(self, key: str) -> str:
        """Returns the key's URL for messages, without credentials."""

    @abstractmethod
    def identify(self, key: str) -> str:
        """Returns a name that is unique across servers. It may hold secrets, so hash it."""

    @abstractmethod
    def look_up(self, key: str) -> Info | None:
        """Asks the server about a key, through `with_retries`. None if nothing is there."""

    @abstractmethod
    def list_folder(self, key: str) -> Listing | None:
        """Asks the server for a listing, through `with_retries`. None if there is no folder."""

    @abstractmethod
    def read_once(self, key: str, info: Info, start: int, stop: int) -> Iterator[bytes]:
        """Makes one attempt to read. Raises Changed instead of yielding another version's bytes."""

    def on_read_timeout(self, count: int) -> None:  # noqa: B027
        """Called before a read of `count` bytes, which timed out, is tried again."""

    def info(self, key: str) -> Info | None:
        """None only if nothing is there, or if the server will not say: see `_resolve_denied`."""
        folder, _, name = key.rpartition("/")
        infos = self._infos
        if key not in infos:
            self._list_if_worthwhile(folder)
            listing = self._listings.get(folder)
            if self.lists_everything and listing and name not in listing:
                return None
            try:
                found = (listing or {}).get(name) or self.look_up(key)
            except AccessError as error:
                found = self._resolve_denied(key, error)
            if found and not found.is_folder and not found.version:
                found = Info(found.size, self._sampled_version(key, found.size), is_sampled=True)
            infos.setdefault(key, found)
        return infos[key]

    def _list_if_worthwhile(self, folder: str) -> None:
        """Lists a folder after several look-ups in it, since one listing answers all later ones."""
        self._look_ups[folder] += 1
        # The folder that was asked for is going to be needed whole. Any other may be huge.
        enough = 2 if folder == self.start else _LOOK_UPS_BEFORE_LISTING
        if self.lists_everything and self._look_ups[folder] >= enough:
            try:
                self.listing_if_allowed(folder)
            except DataError:
                if folder == self.start:
                    raise
                self._not_listed.add(folder)  # look-ups work without a listing

    def _resolve_denied(self, key: str, error: AccessError) -> Info | None:
        """Decides whether a key that was denied is forbidden or only missing.

        A user who may not list a bucket is also denied every key that is not there. The folder's
        listing tells the two apart. Without a listing the key counts as missing, since otherwise
        no format with an optional file could be opened in such a bucket.
        """
        folder, slash, name = key.rpartition("/")
        listing = self.listing_if_allowed(folder) if slash else None
        if listing and name in listing:
            if not listing[name]:
                raise error
            return listing[name]
        if listing is None or not self.lists_everything:
            self.remark = f" Access was refused ({error.cause}), so check the credentials too."
        return None

    def _sampled_version(self, key: str, size: int) -> str:
        """Stands in for a missing version. It shows a change only at the next open."""
        digest = hashlib.sha256()
        unknown = Info(size, "", is_sampled=True)
        for start in sorted({0, size // 2, max(0, size - 4096)}):
            for part in self.read(key, unknown, start, min(size, start + 4096)):
                digest.update(part)
        return f"sampled {digest.hexdigest()}"  # prepared corpora store a hash of this text

    def listing(self, key: str) -> Listing | None:
        """None if there is no such folder. One that may not be listed raises AccessError."""
        listings = self._listings
        if key not in listings:
            listings.setdefault(key, self.list_folder(key))
        return listings[key]

    def listing_if_allowed(self, key: str) -> Listing | None:
        if key not in self._not_listed:
            try:
                return self.listing(key)
            except AccessError:
                self._not_listed.add(key)
        return None

    def read(self, key: str, info: Info, start: int, stop: int) -> list[bytes]:
        """Returns exactly these bytes of that version, in the parts in which they arrived.

        After a dropped connection, the read resumes where it stopped.
        """
        parts: list[bytes] = []
        reached = start

        def attempt() -> None:
            nonlocal reached
            if reached == stop:  # the last attempt failed only after its last byte
                return
            for part in self.read_once(key, info, reached, stop):
                with progress(len(part)):
                    parts.append(part)
                    reached += len(part)
            if reached > stop:
                raise Refused("the server sent more than was asked for")
            if reached < stop:
                raise ConnectionError(f"the connection ended at byte {reached:,}")

        def is_transient(error: Exception) -> bool:
            if isinstance(error, TimeoutError):
                self.on_read_timeout(stop - reached)
            return _is_transient(error)

        if start < stop:
            self.with_retries(key, attempt, is_transient=is_transient, position=lambda: reached)
        return parts

    def upload(self, file: Path, key: str) -> None:
        raise DataError(f"{self.show(key)}: can only be read. Write to a folder or a bucket.")

    def forget(self) -> None:
        """Drops the cached look-ups and listings, for a folder that is being written to."""
        self._infos, self._listings, self._look_ups, self._not_listed = {}, {}, Counter(), set()

    def with_retries(
        self,
        key: str,
        attempt: Callable[[], Result],
        verb: str = "read",
        is_transient: Callable[[Exception], bool] = _is_transient,
        **retry_options: Any,
    ) -> Result:
        """Runs `attempt` in the retry loop. Every failure becomes a DataError with no secret."""
        name = self.show(key)
        retry_seconds()  # raises for a bad setting, which must not be blamed on the server
        try:
            return retried(name, attempt, is_transient, **retry_options)
        except (DataError, ImportError):
            raise
        except Changed:
            failure = DataError(
                f"{name}: changed on the server after it was opened. Restore it, or open it again."
            )
        except Exception as error:
            cause = without_secrets(str(error) or type(error).__name__, self.options)
            way_out = (
                f"Try again later, or raise {VARIABLE}"
                if _is_transient(error)
                else "Check the URL, and the credentials or storage_options="
            )
            message = f"{name}: cannot be {verb} ({cause}). {way_out}."
            failure = (
                AccessError(message, cause) if isinstance(error, Denied) else DataError(message)
            )
        # Raised outside `except`, since the original error may hold secrets and would be attached.
        raise failure
