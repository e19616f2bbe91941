"""Resumable downloads of whole files into the cache.

A download resumes only if the server confirms that the file is unchanged, so the result is never a
mix of two versions.
"""

import filecmp
import hashlib
import json
import re
import secrets
import string
import urllib.parse
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, TypedDict

from torchshards import _C
from torchshards.common import extras
from torchshards.common.errors import DataError, warn
from torchshards.storage.atomic import commit_file, write_atomically
from torchshards.storage.cache.folder import cache_folder
from torchshards.storage.cache.turns import take_turn
from torchshards.storage.deadline import VARIABLE, progress
from torchshards.storage.remote import http_client
from torchshards.storage.remote.redaction import without_secrets
from torchshards.storage.remote.retry import Refused, retried


class Facts(TypedDict, total=False):
    """What is known of a partial or finished download. It is stored beside it as JSON."""

    validator: str | None  # the ETag or the date of the last change, as the server sent it
    size: int | None
    crc32c: int
    modified: int  # the copy's modification time in nanoseconds, when it was last checked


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
    with take_turn(job.folder / ".lock", "downloading", on_wait) as turn:
        if turn.descriptor is None:
            job.run_beside_another()
        else:
            job.run()
    return job.target


class _Download:
    def __init__(
        self, url: str, on_bytes: Callable[[int], object], root: Path, headers: Mapping[str, str]
    ) -> None:
        parts, self._credentials = http_client.split_login(url, headers)
        self._url = urllib.parse.quote(parts._replace(fragment="").geturl(), string.punctuation)
        # Without the query, which may hold credentials.
        self._shown = f"{parts.scheme}://{parts.netloc}{parts.path}"
        if parts.fragment and not re.fullmatch(r"sha256=[0-9a-fA-F]{64}", parts.fragment):
            raise DataError(f"{self._shown}: after # must come sha256= and 64 hex digits.")
        self._sha256 = parts.fragment.removeprefix("sha256=").lower()
        self._on_bytes = on_bytes
        name = re.sub(r"[^\w.-]", "_", parts.path.rpartition("/")[2])[-100:].lstrip(".")
        self.folder = root / "downloads" / hashlib.sha256(url.encode()).hexdigest()[:32]
        self.target = self.folder / (name or "download")
        self._partial = self.folder / ".partial"
        self._complete = self.folder / ".complete"  # Only its facts exist: those of `target`.
        self._has_copy = self._got_answer = False

    def run_beside_another(self) -> None:
        """Runs without the lock. It uses its own partial file, since the holder may yet go on."""
        self._partial = self.folder / f".partial-{secrets.token_hex(8)}"
        try:
            self.run()
        finally:
            self._partial.unlink(missing_ok=True)
            _facts_file(self._partial).unlink(missing_ok=True)

    def run(self) -> None:
        self._has_copy = self._copy_is_intact()
        if self._sha256 and self._has_copy:
            return None
        try:
            known = retried(self._shown, self._attempt, self._is_transient, self._size_so_far)
        except (ConnectionError, TimeoutError, Refused, ValueError) as error:
            is_silent = isinstance(error, TimeoutError) and not self._got_answer
            is_away = isinstance(error, http_client.Unreachable | http_client.Untrusted)
            if self._has_copy and (is_silent or is_away):
                return warn(f"{self._shown}: cannot be reached. Using the copy in the cache.")
            cause = without_secrets(str(error) or type(error).__name__, self._credentials)
            is_transient = isinstance(error, ConnectionError | TimeoutError)
        else:
            return self._finish(known) if known else None
        # Raised outside `except`, since the original error may hold secrets and would be attached.
        raise self._failure(cause, is_transient)

    def _is_transient(self, error: Exception) -> bool:
        if self._has_copy and isinstance(error, http_client.Unreachable):
            return False
        return isinstance(error, ConnectionError | TimeoutError)

    def _attempt(self) -> Facts | None:
        """Completes the partial file and describes it. None if the copy is still current."""
        have, known, headers = self._size_so_far(), _load_facts(self._partial), {}
        of_copy = _load_facts(self._complete) if self._has_copy else {}
        current = of_copy.get("validator")
        if have and (validator := known.get("validator")):
            headers = {"Range": f"bytes={have}-", "If-Range": validator}
        elif current and current.startswith('"'):
            headers = {"If-None-Match": current}
        with http_client.get(self._url, headers, self._credentials) as answer:
            self._got_answer = True
            if answer.status == 304 and self._has_copy:
                return None
            # Dates are compared here. With If-Modified-Since, a file that was replaced by an older
            # one would count as unchanged.
            sent = _validator(answer.headers), answer.length_remaining
            if current and answer.status == 200 and sent == (current, of_copy.get("size")):
                return None
            with progress(0):
                if answer.status not in (206, 416):
                    known = self._start_over(answer)
                elif not _continues(answer, have, known):
                    self._partial.unlink(missing_ok=True)
                    raise ConnectionError("the file changed on the server")
                file = self._partial.open("ab")
            with file:
                for data in http_client.iter_body(answer):
                    with progress(len(data)):
                        file.write(data)
                        file.flush()
                        self._on_bytes(len(data))
        if known["size"] not in (None, self._size_so_far()):
            raise ConnectionError(f"the connection ended at byte {self._size_so_far():,}")
        return known

    def _start_over(self, answer: Any) -> Facts:
        if answer.status not in (200, 203):  # 202 and 204 come with no file, or with a note
            raise Refused(f"the server answered {answer.status} {answer.reason}")
        known: Facts = {"validator": _validator(answer.headers), "size": answer.length_remaining}
        if known["size"] is None and not answer.chunked and not self._sha256:
            raise Refused(
                "the server does not say how long it is, so a cut connection would go unnoticed; "
                "end the URL with #sha256=HEX"
            )
        self._partial.unlink(missing_ok=True)  # first, so old bytes never have new facts
        _save_facts(self._partial, known)
        return known

    def _finish(self, known: Facts) -> None:
        if self._sha256 and (found := _sha256_of(self._partial)) != self._sha256:
            self._partial.unlink()
            raise self._failure(f"its sha256 is {found}, not {self._sha256}")
        checksum = _crc32c_of(self._partial)
        if self.target.exists() and filecmp.cmp(self._partial, self.target, shallow=False):
            self._partial.unlink()  # another rank may be reading the target
        else:
            _save_facts(self._complete, {})
            commit_file(self._partial, self.target)
        self._save_facts_of_copy(known | {"crc32c": checksum})

    def _save_facts_of_copy(self, known: Facts) -> None:
        _save_facts(self._complete, known | {"modified": self.target.stat().st_mtime_ns})

    def _copy_is_intact(self) -> bool:
        """Hashes the copy only if its modification time has changed since the last check."""
        if not self.target.exists():
            return False
        known, status = _load_facts(self._complete), self.target.stat()
        if known.get("size") not in (None, status.st_size):
            return False
        if known.get("modified") == status.st_mtime_ns:
            return True
        if self._sha256:
            is_intact = _sha256_of(self.target) == self._sha256
        elif "crc32c" in known:
            is_intact = _crc32c_of(self.target) == known["crc32c"]
        else:
            return True  # The first release stored no checksum to compare.
        if is_intact:
            self._save_facts_of_copy(known)
        return is_intact

    def _size_so_far(self) -> int:
        return self._partial.stat().st_size if self._partial.exists() else 0

    def _failure(self, cause: str, is_transient: bool = False) -> DataError:
        way_out = (
            f"Run again or raise {VARIABLE}" if is_transient else "Check the URL and run again"
        )
        return DataError(
            f"{self._shown}: could not be downloaded: {cause}. {way_out}, or download it yourself "
            "and pass its path."
        )


def _facts_file(subject: Path) -> Path:
    return subject.with_name(f"{subject.name}.json")


def _save_facts(subject: Path, facts: Facts) -> None:
    write_atomically(_facts_file(subject), json.dumps(facts).encode())


def _load_facts(subject: Path) -> Facts:
    """Missing or damaged facts count as empty, which at worst repeats the download."""
    msgspec = extras.require("msgspec", "downloading")
    try:
        facts: Facts = msgspec.json.decode(_facts_file(subject).read_bytes(), type=Facts)
    except (OSError, ValueError, msgspec.DecodeError):
        return {}
    return facts


def _parts_of(path: Path) -> Iterator[bytes]:
    with path.open("rb") as file:
        while data := file.read(1 << 20):
            yield data


def _sha256_of(path: Path) -> str:
    digest = hashlib.sha256()
    for data in _parts_of(path):
        digest.update(data)
    return digest.hexdigest()


def _crc32c_of(path: Path) -> int:
    checksum = 0
    for data in _parts_of(path):
        checksum = _C.crc32c(data, checksum)
    return checksum


def _continues(answer: Any, have: int, known: Facts) -> bool:
    """Whether the response is the rest of the same version. Some servers ignore If-Range."""
    found = re.fullmatch(r"bytes (\d+)-\d+/(\d+)", answer.headers.get("Content-Range", ""))
    validators = [answer.headers.get(key) for key in ("ETag", "Last-Modified")]
    return bool(
        answer.status == 206
        and found
        and (int(found[1]), int(found[2])) == (have, known.get("size"))
        and known.get("validator") in filter(None, validators)
    )


def _validator(headers: Any) -> str | None:
    """Returns a strong ETag or a date, whichever is sure to change when the bytes do."""
    if (tag := headers.get("ETag", "")).startswith('"'):
        return str(tag)
    age = http_client.seconds_since_change(headers)
    # A file that was written just now may change again within the same second.
    return str(headers["Last-Modified"]) if age is not None and age >= 60 else None
