"""http:// and https://, by range requests.

fsspec's own driver shows neither an answer's status nor its validator. Without those, a 503 looks
like a missing file, and a file that changes between two pieces would be spliced.
"""

import base64
import html
import os
import re
import string
import time
import urllib.error
import urllib.request
from collections.abc import Iterator, Mapping
from email.utils import parsedate_to_datetime
from pathlib import Path
from typing import Any
from urllib.parse import quote, unquote, urljoin, urlsplit

from torchshards.errors import warn
from torchshards.storage.cache import Cache
from torchshards.storage.download import download
from torchshards.storage.retry import PASSING_STATUSES
from torchshards.storage.store import FOLDER, Changed, Info, Listing, Refused, Store

_TIMEOUT_SECONDS = 30
# Buckets that may not be listed, and signed URLs, give the first two for any other key.
_MISSING = (400, 403, 404, 410)
_LARGEST_PAGE = 64 << 20


class HttpStore(Store):
    _lists_everything = False  # a page of links need not

    def __init__(self, url: str, options: Mapping[str, Any], cache: Cache) -> None:
        super().__init__(url, options, cache)
        if unknown := options.keys() - {"headers"}:
            raise ValueError(f"HTTP's storage_options take only 'headers', not {min(unknown)!r}")
        parts = urlsplit(url)
        if re.search(r":[^/]*[^/0-9]", parts.netloc.rpartition("@")[2].rpartition("]")[2]):
            raise ValueError("the URL's port is not a number. In a password, write / as %2F.")
        if parts.query and "=" not in parts.query and re.search(r"\.\w+$", parts.query):
            raise ValueError("in a URL, ? starts a query. For a glob, use * or [0-9].")
        self._server = f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}"
        # It goes with every request, since it may be a token for the whole folder.
        self._query = f"?{quote(parts.query, string.punctuation)}" if parts.query else ""
        self._headers = {name: value.strip() for name, value in options.get("headers", {}).items()}
        if parts.username:
            login = unquote(f"{parts.username}:{parts.password or ''}").encode()
            self._headers["Authorization"] = f"Basic {base64.b64encode(login).decode()}"
        self._copies: dict[str, Path] = {}
        self.start = unquote(parts.path).rstrip("/")

    def show(self, key: str) -> str:
        return self._server + key

    def identify(self, key: str) -> str:
        return self._server + quote(key) + self._query

    def _get(self, key: str, start: int | None = None, stop: int = 0) -> Any:
        headers = {"Accept-Encoding": "identity", "User-Agent": "torchshards"}
        if start is not None:
            headers["Range"] = f"bytes={start}-{stop - 1}"
        request = urllib.request.Request(self.identify(key), headers=headers)
        for name, value in self._headers.items():  # never to a host that we are sent on to
            request.add_unredirected_header(name, value)
        try:
            return urllib.request.urlopen(request, timeout=_TIMEOUT_SECONDS)
        except urllib.error.HTTPError as error:
            if error.code in (*_MISSING, 416):  # for the caller to make sense of
                return error
            error.close()
            kind = ConnectionError if error.code in PASSING_STATUSES else Refused
            raise kind(f"the server answered {error.code} {error.reason}") from None

    def _look_up(self, key: str, may_wait: bool = True) -> Info | None:
        # Not HEAD: a signed URL is good for one method only.
        with self._get(key, 0, 1) as answer:
            if answer.status == 416:
                return Info(0, "")
            if answer.status >= 400:
                if answer.status < 404:
                    self.remark = f" The server answered {answer.status}, so check the credentials."
                return None
            if answer.headers.get_content_type() == "text/html":
                return FOLDER if self.listing(key) else None
            size, version = _size_of(answer), _version_of(answer)
        if size is None:
            raise Refused("the server does not say how long it is")
        if version and may_wait and _may_change_unnoticed(answer):
            time.sleep(1.1)
            return self._look_up(key, may_wait=False)
        return Info(size, version)

    def _list(self, key: str) -> Listing | None:
        with self._get(f"{key}/") as answer:
            if answer.status != 200 or answer.headers.get_content_type() != "text/html":
                return None
            page = answer.read(_LARGEST_PAGE)
            if answer.length:
                raise ConnectionError("the list of files was cut short")
        base, found = self._server + quote(f"{key}/"), {}
        for link in re.findall(r"""href=["']([^"'#?]+)""", page.decode(errors="replace")):
            target = urljoin(base, html.unescape(link))
            name = unquote(target.removeprefix(base)).removesuffix("/")
            if target.startswith(base) and name not in ("", ".", "..") and "/" not in name:
                found[name] = FOLDER if target.endswith("/") else None
        return found or None

    def _read(self, key: str, info: Info, start: int, stop: int) -> Iterator[bytes]:
        if key not in self._copies:
            with self._get(key, start, stop) as answer:
                _check(answer, info, start)
                if answer.status == 206 or start == 0:
                    while start < stop and (part := answer.read(stop - start)):
                        start += len(part)
                        yield part
                    return
            self._copy_whole(key, info)
        with self._copies[key].open("rb") as file:
            yield os.pread(file.fileno(), stop - start, start)

    def _copy_whole(self, key: str, info: Info) -> None:
        if not self._copies:
            warn(
                f"{self._server}: ignores Range, so its files are downloaded whole, and cache_size "
                "does not cover them. Use a server that sends parts of files."
            )
        copy = download(self.identify(key), root=self.cache.root, headers=self._headers)
        with self._get(key, 0, 1) as answer:
            _check(answer, info, 0)
        if copy.stat().st_size != info.size:
            raise Changed
        self._copies[key] = copy


def _check(answer: Any, info: Info, start: int) -> None:
    if answer.status in _MISSING:
        raise Refused(f"the server answered {answer.status} {answer.reason}")
    info.check(_size_of(answer), _version_of(answer))
    sent = answer.headers.get("Content-Range", "")
    if answer.status == 206 and not sent.startswith(f"bytes {start}-"):
        raise Refused("the server sent another range than was asked for")


def _size_of(answer: Any) -> int | None:
    if answer.headers.get("Content-Encoding", "identity") != "identity":
        raise Refused("the server compresses it on the way")
    header = "Content-Length" if answer.status == 200 else "Content-Range"
    size = answer.headers.get(header, "").rpartition("/")[2]
    return int(size) if size.isdecimal() else None


def _version_of(answer: Any) -> str:
    return str(answer.headers.get("ETag") or answer.headers.get("Last-Modified") or "")


def _may_change_unnoticed(answer: Any) -> bool:
    """A date tells versions apart only once its second is over."""
    try:
        now, modified = (
            parsedate_to_datetime(answer.headers[h]) for h in ("Date", "Last-Modified")
        )
    except (TypeError, ValueError):
        return False
    return "ETag" not in answer.headers and now == modified
