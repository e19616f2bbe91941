"""Resumable downloads into the cache: the server's bytes or an error, never a spliced file."""

import filecmp
import hashlib
import http.client
import json
import re
import string
import urllib.error
import urllib.parse
import urllib.request
from collections.abc import Callable, Mapping
from email.utils import parsedate_to_datetime
from pathlib import Path
from typing import Any

from torchshards.errors import DataError, warn
from torchshards.storage.atomic import commit_file, write_atomically
from torchshards.storage.cache import cache_folder
from torchshards.storage.lock import exclusive
from torchshards.storage.retry import PASSING_STATUSES, Backoff

_TIMEOUT_SECONDS = 60


def is_url(source: str) -> bool:
    return source.startswith(("http://", "https://"))


def download(
    url: str,
    on_bytes: Callable[[int], object] = lambda count: None,
    on_wait: Callable[[], None] | None = None,
    root: Path | None = None,
    headers: Mapping[str, str] | None = None,
) -> Path:
    """The cached copy of `url`, fetched if it is missing or the server's has changed.

    A `#sha256=HEX` ending is checked, and a copy that matches it is used without asking the server.
    """
    job = _Download(url, on_bytes, root or cache_folder(), headers or {})
    job.folder.mkdir(parents=True, exist_ok=True)
    with exclusive(job.folder / ".lock", on_wait):
        job.run()
    return job.target


class _Retry(Exception):
    pass


class _Download:
    def __init__(
        self, url: str, on_bytes: Callable[[int], object], root: Path, headers: Mapping[str, str]
    ) -> None:
        self._url, fragment = urllib.parse.urldefrag(url)
        parts = urllib.parse.urlsplit(self._url)
        self._url = urllib.parse.quote(self._url, safe=string.punctuation)
        # Without the query and the user, which may hold credentials.
        self._shown = f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{parts.path}"
        if "@" in parts.netloc:
            raise DataError(f"{self._shown}: URLs with a password are not read. Download it first.")
        if fragment and not re.fullmatch(r"sha256=[0-9a-fA-F]{64}", fragment):
            raise DataError(f"{self._shown}: after # must come sha256= and 64 hex digits.")
        self._sha256 = fragment.removeprefix("sha256=").lower()
        self._on_bytes, self._headers = on_bytes, headers
        name = re.sub(r"[^\w.-]", "_", parts.path.rpartition("/")[2])[-100:].lstrip(".")
        self.folder = root / "downloads" / hashlib.sha256(url.encode()).hexdigest()[:32]
        self.target = self.folder / (name or "download")
        self._partial = self.folder / ".partial"

    def run(self) -> None:
        if self._sha256 and self.target.exists():
            return None
        backoff, furthest = Backoff(), self._size_so_far()
        while True:
            try:
                return self._attempt()
            except urllib.error.HTTPError as error:
                error.close()
                if error.code == 304 and self.target.exists():
                    return None
                if error.code == 416:
                    self._partial.unlink(missing_ok=True)
                elif error.code not in PASSING_STATUSES:
                    raise self._failure(
                        f"the server answered {error.code} {error.reason}"
                    ) from None
                cause = f"the server answered {error.code}"
            except (_Retry, http.client.HTTPException, ConnectionError, TimeoutError) as error:
                cause = str(error) or type(error).__name__
            except urllib.error.URLError as error:
                if self.target.exists():
                    return warn(f"{self._shown}: cannot be reached. Using the copy in the cache.")
                cause = str(error.reason)
            if self._size_so_far() > furthest:
                backoff, furthest = Backoff(), self._size_so_far()
                continue
            if not backoff.wait():
                raise self._failure(cause)

    def _attempt(self) -> None:
        headers = {"Accept-Encoding": "identity", "User-Agent": "torchshards"}
        have, known = self._size_so_far(), self._recall("partial")
        if have and known.get("validator"):
            headers |= {"Range": f"bytes={have}-", "If-Range": known["validator"]}
        elif self.target.exists() and (current := self._recall("complete").get("validator")):
            headers["If-None-Match" if current.startswith('"') else "If-Modified-Since"] = current
        request = urllib.request.Request(self._url, headers=headers)
        for name, value in self._headers.items():
            request.add_unredirected_header(name, value)
        with urllib.request.urlopen(request, timeout=_TIMEOUT_SECONDS) as response:
            if response.status == 206:
                self._check_continues(response, have, known)
            else:
                length = response.headers.get("Content-Length", "")
                size = int(length) if length.isdecimal() else None
                known = {"validator": _validator(response.headers), "size": size}
                if size is None and not response.chunked and not self._sha256:
                    raise self._failure(
                        "the server does not say how long it is, so a cut connection would go "
                        "unnoticed; end the URL with #sha256=HEX"
                    )
                self._partial.unlink(missing_ok=True)  # before its description changes
                self._remember("partial", known)
            with self._partial.open("ab") as file:
                while block := response.read1(1 << 20):
                    file.write(block)
                    self._on_bytes(len(block))
        if known["size"] not in (None, self._size_so_far()):
            raise _Retry(f"the connection ended at byte {self._size_so_far():,}")
        self._finish(known)

    def _check_continues(self, response: Any, have: int, known: dict[str, Any]) -> None:
        """Some servers ignore If-Range, and send the rest of a file that has changed."""
        found = re.fullmatch(r"bytes (\d+)-\d+/(\d+)", response.headers.get("Content-Range", ""))
        validators = [response.headers[key] for key in ("ETag", "Last-Modified")]
        if not (
            found
            and (int(found[1]), int(found[2])) == (have, known.get("size"))
            and known.get("validator") in filter(None, validators)
        ):
            self._partial.unlink(missing_ok=True)
            raise _Retry("the file changed on the server")

    def _finish(self, known: dict[str, Any]) -> None:
        if self._sha256:
            digest = hashlib.sha256()
            with self._partial.open("rb") as file:
                while block := file.read(1 << 20):
                    digest.update(block)
            if digest.hexdigest() != self._sha256:
                self._partial.unlink()
                raise self._failure(f"its sha256 is {digest.hexdigest()}, not {self._sha256}")
        if self.target.exists() and filecmp.cmp(self._partial, self.target, shallow=False):
            self._partial.unlink()  # another rank may be reading the target
        else:
            self._remember("complete", {})
            commit_file(self._partial, self.target)
        self._remember("complete", known)

    def _size_so_far(self) -> int:
        return self._partial.stat().st_size if self._partial.exists() else 0

    def _remember(self, which: str, facts: dict[str, Any]) -> None:
        write_atomically(self.folder / f".{which}.json", json.dumps(facts).encode())

    def _recall(self, which: str) -> dict[str, Any]:
        try:
            return dict(json.loads((self.folder / f".{which}.json").read_bytes()))
        except (OSError, ValueError):
            return {}

    def _failure(self, cause: str) -> DataError:
        return DataError(
            f"{self._shown}: could not be downloaded: {cause}. Check the URL and run again, or "
            "download it yourself and pass its path."
        )


def _validator(headers: Any) -> str | None:
    """A header that changes whenever the bytes do."""
    if (tag := headers.get("ETag", "")).startswith('"'):
        return str(tag)
    try:
        modified = headers["Last-Modified"]
        age = parsedate_to_datetime(headers["Date"]) - parsedate_to_datetime(modified)
    except (TypeError, ValueError):
        return None
    return str(modified) if age.total_seconds() >= 60 else None  # it may change within a second
