"""http:// and https://, by range requests.

fsspec's own driver shows neither a response's status nor its ETag. Without those, a 503 looks like
a missing file, and a file that changes between two requests would be read as a mix of two versions.
"""

import html
import os
import re
import string
import time
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any
from urllib.parse import quote, unquote, urljoin

from torchshards.common.errors import DataError, warn
from torchshards.storage.cache.folder import Cache
from torchshards.storage.deadline import note_progress
from torchshards.storage.remote import http_client
from torchshards.storage.remote.download import download
from torchshards.storage.remote.retry import Refused
from torchshards.storage.remote.store import FOLDER, Changed, Denied, Info, Listing, Store

_MISSING = (404, 410)
# Buckets that may not be listed, and signed URLs, give these for a key that is not there.
_PERHAPS_MISSING = (400, 403)
_LARGEST_PAGE = 64 << 20
_LINK = re.compile(r"""href=(?:"([^"<]+)"|'([^'<]+)')""", re.IGNORECASE)


class _IgnoresRange(DataError):
    """The server answered a request for part of a file with all of it."""


class HttpStore(Store):
    lists_everything = False  # a page of links may leave files out

    def __init__(self, url: str, options: Mapping[str, Any], cache: Cache) -> None:
        super().__init__(url, options, cache)
        if unknown := options.keys() - {"headers"}:
            raise ValueError(f"HTTP's storage_options take only 'headers', not {min(unknown)!r}")
        parts, self._credentials = http_client.split_login(url, options.get("headers", {}))
        if parts.query and "=" not in parts.query and re.search(r"\.\w+$", parts.query):
            raise ValueError("in a URL, ? starts a query. For a glob, use * or [0-9].")
        self._server = f"{parts.scheme}://{parts.netloc}"
        # The query goes with every request, since it may be a token for the whole folder.
        self._query = f"?{quote(parts.query, string.punctuation)}" if parts.query else ""
        self._copies: dict[str, tuple[Path, int]] = {}  # each with the time that it was written
        self.start = unquote(parts.path).rstrip("/")

    def show(self, key: str) -> str:
        return self._server + key

    def identify(self, key: str) -> str:
        return self._server + quote(key) + self._query

    def _get(
        self, key: str, start: int | None = None, stop: int = 0
    ) -> AbstractContextManager[Any]:
        headers = {} if start is None else {"Range": f"bytes={start}-{stop - 1}"}
        return http_client.get(self.identify(key), headers, self._credentials)

    def look_up(self, key: str) -> Info | None:
        found, is_reliable = self.with_retries(key, lambda: self._ask_about(key))
        if not is_reliable:
            time.sleep(1.1)  # until the second of its last change is over
            found, _ = self.with_retries(key, lambda: self._ask_about(key))
        # A page counts as a folder only if it lists files, since some servers answer every unknown
        # path with a page.
        return None if found is FOLDER and not self.listing_if_allowed(key) else found

    def _ask_about(self, key: str) -> tuple[Info | None, bool]:
        """What is there, with FOLDER for a web page, and whether its version can be relied on."""
        # Not HEAD: a signed URL is good for one method only.
        with self._get(key, 0, 1) as answer:
            if answer.status == 416:
                return Info(0, ""), True
            if answer.status in _MISSING:
                return None, True
            if answer.status in _PERHAPS_MISSING:
                if re.search(
                    rb"ExpiredToken|has expired", b"".join(http_client.iter_body(answer, 4096))
                ):
                    raise Refused(f"{_status_of(answer)}: the credentials have expired")
                raise Denied(_status_of(answer))
            _check_status(answer)
            if _is_page(answer):
                return FOLDER, True
            if (size := _size_of(answer)) is None:
                raise Refused("the server does not say how long it is")
            return Info(size, _version_of(answer)), not _may_change_unnoticed(answer)

    def list_folder(self, key: str) -> Listing | None:
        if (page := self.with_retries(key, lambda: self._page(key), verb="listed")) is None:
            return None
        return listing_in(page, f"{self._server}{quote(key)}/")

    def _page(self, key: str) -> str | None:
        with self._get(f"{key}/") as answer:
            if answer.status >= 400 and answer.status not in _MISSING:
                raise Denied(_status_of(answer))
            if answer.status != 200 or not _is_page(answer):
                return None
            page = bytearray()
            for data in http_client.iter_body(answer, _LARGEST_PAGE + 1):
                note_progress(len(data))
                page += data
            if len(page) > _LARGEST_PAGE:
                raise Refused(f"its page of links is longer than {_LARGEST_PAGE >> 20} MiB")
            if answer.length_remaining:
                raise ConnectionError("the list of files was cut short")
            states_its_end = answer.length_remaining is not None or answer.chunked
        if not states_its_end and b"<html" in page.lower() and b"</html" not in page.lower():
            warn(
                f"{self.show(key)}: its page of links has no stated length and no </html>, so it "
                "may be cut short. Check the number of files, or name them in a list."
            )
        return page.decode(errors="replace")

    def read(self, key: str, info: Info, start: int, stop: int) -> list[bytes]:
        try:
            return super().read(key, info, start, stop)
        except _IgnoresRange:
            pass
        self._copy_whole(key, info)
        return super().read(key, info, start, stop)

    def read_once(self, key: str, info: Info, start: int, stop: int) -> Iterator[bytes]:
        if key in self._copies:
            copy, written = self._copies[key]
            with copy.open("rb") as file:
                # Another job that shares the cache may have downloaded a newer version over it.
                if os.fstat(file.fileno()).st_mtime_ns != written:
                    raise Changed
                yield os.pread(file.fileno(), stop - start, start)
            return
        with self._get(key, start, stop) as answer:
            _check(answer, info, start)
            if answer.status != 206 and start > 0:
                raise _IgnoresRange
            yield from http_client.iter_body(answer, stop - start)

    def _copy_whole(self, key: str, info: Info) -> None:
        if not self._copies:
            warn(
                f"{self._server}: ignores Range, so its files are downloaded whole, and cache_size "
                "does not cover them. Use a server that sends parts of files."
            )
        copy = download(self.identify(key), root=self.cache.root, headers=self._credentials)
        status = copy.stat()

        def check_unchanged() -> None:
            with self._get(key, 0, 1) as answer:
                _check(answer, info, 0)
            if status.st_size != info.size:
                raise Changed

        self.with_retries(key, check_unchanged)
        self._copies[key] = copy, status.st_mtime_ns


def listing_in(page: str, base: str) -> Listing:
    """The files and folders that a page links to, directly within the folder at the URL `base`."""
    found = {}
    folder = unquote(base)  # servers differ in what they escape
    for link in _LINK.finditer(page):
        try:
            address = re.split("[?#]", html.unescape(link[1] or link[2]))[0]
            target = unquote(urljoin(base, address))
        except ValueError:  # no URL, so not one in this folder
            continue
        name = target.removeprefix(folder).removesuffix("/")
        if target.startswith(folder) and name not in ("", ".", "..") and "/" not in name:
            found[name] = FOLDER if target.endswith("/") else None
    return found


def _status_of(answer: Any) -> str:
    return f"the server answered {answer.status} {answer.reason}"


def _check_status(answer: Any) -> None:
    if answer.status not in (200, 203, 206, 416):
        raise Refused(_status_of(answer))


def _check(answer: Any, info: Info, start: int) -> None:
    _check_status(answer)
    if answer.status == 416:  # the file has become shorter
        raise Changed
    info.check(_size_of(answer), _version_of(answer))
    sent = answer.headers.get("Content-Range", "")
    if answer.status == 206 and not sent.startswith(f"bytes {start}-"):
        raise Refused("the server sent another range than was asked for")


def _is_page(answer: Any) -> bool:
    kind: str = answer.headers.get("Content-Type", "")
    return kind.partition(";")[0].strip().lower() == "text/html"


def _size_of(answer: Any) -> int | None:
    if answer.headers.get("Content-Encoding", "identity") != "identity":
        raise Refused("the server compresses it on the way")
    header = "Content-Range" if answer.status == 206 else "Content-Length"
    size = answer.headers.get(header, "").rpartition("/")[2]
    return int(size) if size.isdecimal() else None


def _version_of(answer: Any) -> str:
    return str(answer.headers.get("ETag") or answer.headers.get("Last-Modified") or "")


def _may_change_unnoticed(answer: Any) -> bool:
    """Whether the version is only a date, in a second in which the file could change again."""
    return "ETag" not in answer.headers and http_client.seconds_since_change(answer.headers) == 0
