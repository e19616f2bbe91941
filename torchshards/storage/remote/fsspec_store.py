"""s3://, gs://, hf:// and whatever else fsspec knows."""

import os
import re
import time
from collections.abc import Callable, Iterator, Mapping
from importlib import import_module
from pathlib import Path
from typing import Any, TypeVar

from torchshards.common import extras
from torchshards.common.errors import DataError
from torchshards.storage.cache.folder import Cache
from torchshards.storage.deadline import Deadline, note_progress, time_limit
from torchshards.storage.remote import fsspec_errors
from torchshards.storage.remote.redaction import without_secrets
from torchshards.storage.remote.retry import Refused, is_transient_status
from torchshards.storage.remote.store import FOLDER, Info, Listing, Store

Result = TypeVar("Result")
_DRIVERS = {"s3": "s3fs", "s3a": "s3fs", "gs": "gcsfs", "gcs": "gcsfs"}
# The first of these keys that a driver reports is the object's version. Prepared corpora store the
# versions of their inputs, so the order must not change. The Hub's blob_id hashes the content.
_VERSION_KEYS = (
    "ETag",
    "generation",
    "etag",
    "blob_id",
    "CRC",
    "mtime",
    "last_modified",
    "created",
)
_HUB_COMMIT = re.compile(r"@[0-9a-f]{40}(?=/|$)")
_SMALLEST_REQUEST, _LARGEST_REQUEST = 64 << 10, 256 << 20
_SLOWEST_UPLOAD = 256 << 10  # bytes a second


class FsspecStore(Store):
    def __init__(self, url: str, options: Mapping[str, Any], cache: Cache) -> None:
        super().__init__(url, options, cache)
        self._protocol = url.partition("://")[0]
        self._driver = _DRIVERS.get(self._protocol)
        self._is_s3, self._is_hub = self._driver == "s3fs", self._protocol == "hf"
        self._connected: dict[int, Any] = {}  # by process, since connections do not survive fork
        self._request_bytes = _LARGEST_REQUEST
        if self._driver:
            if re.search(r"://[^/]*:.*@|\?.*=", url):
                raise ValueError(
                    f"{self._protocol}:// URLs take no login or query. Pass credentials in "
                    "storage_options=, or use a signed https:// URL."
                )
            extras.require(self._driver, f"Reading {self._protocol}://")
        shown = without_secrets(url, options)
        deadline = Deadline(shown)
        try:
            # These two drivers connect without a request, so they need no deadline. Its thread
            # would also keep fsspec from reusing them, since it caches drivers by thread.
            is_lazy = self._is_s3 or self._is_hub
            start = (self._connect() if is_lazy else deadline.run(self._connect))[1]
        except Exception as error:
            raise DataError(
                f"{shown}: cannot be opened ({without_secrets(str(error), options)}). "
                "Check the URL and storage_options=."
            ) from None
        self.start = start.rstrip("/")
        if self._is_hub:
            self.start = self._call(start, self._pin_to_commit)

    @property
    def _system(self) -> Any:
        return self._connected.get(os.getpid()) or self._connect()[0]

    def _connect(self) -> tuple[Any, str]:
        options = dict(self.options)
        if self._is_s3:  # its default of 10 connections is fewer than fetching uses
            options["config_kwargs"] = {
                "max_pool_connections": 32,
                **options.get("config_kwargs", {}),
            }
        url_to_fs = import_module("fsspec.core").url_to_fs
        system, key = url_to_fs(self.url, **options)
        system.invalidate_cache()  # fsspec reuses drivers, which may hold stale listings
        self._connected[os.getpid()] = system
        return system, key

    def _call(
        self, key: str, work: Callable[[], Result], verb: str = "read", grace: float = 0.0
    ) -> Result:
        """One call to a driver can be many requests, so a silent one is not given up early."""

        def attempt() -> Result:
            with fsspec_errors.translated():
                self._add_s3_hooks()
                return work()

        return self.with_retries(key, attempt, verb=verb, grace=grace, abandons_silent=False)

    def _add_s3_hooks(self) -> None:
        """Registers our botocore event handlers. Calling it again changes nothing.

        It runs within an attempt, under the deadline, since making the client may wait for
        credentials.
        """
        if self._is_s3:
            events = self._system.s3.meta.events
            events.register("after-call.s3.ListObjectsV2", _note_page, "torchshards-page")
            events.register_first("needs-retry.s3", _leave_pauses_to_us, "torchshards-pause")

    def _pin_to_commit(self) -> str:
        """Returns the key at the current commit, whose files need no check for later changes."""
        import huggingface_hub

        place = self._system.resolve_path(self.url)
        if not hasattr(place, "repo_id"):
            return self.start
        api = huggingface_hub.HfApi(self._system.endpoint, token=self._system.token)
        commit = api.repo_info(place.repo_id, revision=place.revision, repo_type=place.repo_type)
        kind = "" if place.repo_type == "model" else f"{place.repo_type}s/"
        return f"{kind}{place.repo_id}@{commit.sha}/{place.path_in_repo}".rstrip("/")

    def _is_at_a_commit(self, key: str) -> bool:
        return self._is_hub and bool(_HUB_COMMIT.search(key))

    def show(self, key: str) -> str:
        return f"{self._protocol}://{key.lstrip('/')}"

    def identify(self, key: str) -> str:
        if self._driver:  # without the credentials, which may differ between ranks
            return f"{self._protocol} {self.options.get('endpoint_url')} {key}"
        if self._is_at_a_commit(key):  # so that a commit to other files leaves its pieces cached
            return f"hf {self.options.get('endpoint')} {_HUB_COMMIT.sub('', key, count=1)}"
        return f"{self.url} {sorted(self.options.items())} {key}"

    def look_up(self, key: str) -> Info | None:
        def look_up() -> Info | None:
            try:
                with fsspec_errors.translated():  # the Hub's driver reports a 401 as "not found"
                    found = _info_of(self._system.info(key))
                    if self._is_at_a_commit(key) and not found.is_folder and not found.version:
                        # The Hub's driver leaves the hash out unless it has the folder's listing.
                        found = _info_of(self._system.info(key, expand_info=True))
                    return found
            except (FileNotFoundError, NotADirectoryError):
                return None

        return self._call(key, look_up)

    def list_folder(self, key: str) -> Listing | None:
        if (entries := self._call(key, lambda: self._entries(key), "listed")) is None:
            return None
        # Other drivers may give one version in a listing and another in a look-up.
        is_trusted = self._driver or self._is_hub
        found: Listing = {}
        for entry in entries:
            folder, _, name = entry["name"].rstrip("/").rpartition("/")
            if folder.strip("/") != key.strip("/") or name in ("", ".", ".."):
                continue
            # Some tools mark a folder with an empty object of its name, which must not hide it.
            if name not in found or entry["type"] == "directory" or entry["size"]:
                found[name] = _info_of(entry) if is_trusted else None
        return found

    def _entries(self, key: str) -> list[Mapping[str, Any]] | None:
        try:
            with fsspec_errors.translated():
                return list(self._system.ls(key, detail=True))
        except (FileNotFoundError, NotADirectoryError):
            return None

    def read_once(self, key: str, info: Info, start: int, stop: int) -> Iterator[bytes]:
        with fsspec_errors.translated():
            if self._is_s3:
                self._add_s3_hooks()
                yield from self._read_from_s3(key, info, start, stop)
                return
            while start < stop and (data := self._read_some(key, info, start, stop)):
                start += len(data)
                yield data

    def _read_some(self, key: str, info: Info, start: int, stop: int) -> bytes:
        """Makes one request. These drivers report no progress, so a slow link gets smaller ones."""
        system, started = self._system, time.monotonic()
        stop = min(stop, start + self._request_bytes)
        if self._is_hub:
            data = self._read_from_hub(key, start, stop)
        else:
            data = system.cat_file(key, start=start, end=stop)
        if 2 * len(data) > self._request_bytes and time.monotonic() - started < time_limit() / 15:
            self._request_bytes = min(_LARGEST_REQUEST, 2 * self._request_bytes)
        if not self._is_at_a_commit(key):
            note_progress(len(data))
            system.invalidate_cache()
            info.check(*_info_of(system.info(key))[:2])
        return data

    def on_read_timeout(self, count: int) -> None:
        self._request_bytes = max(_SMALLEST_REQUEST, min(self._request_bytes, count) // 8)

    def _read_from_hub(self, key: str, start: int, stop: int) -> bytes:
        """Reads through huggingface_hub's session, which has the user's settings for the Hub.

        The driver's own reads fetch 5 MiB more than is asked for, and wait out rate limits without
        regard to the deadline.
        """
        hub, system = import_module("huggingface_hub.utils"), self._system
        headers = hub.build_hf_headers(token=system.token)
        headers |= {"Range": f"bytes={start}-{stop - 1}", "Accept-Encoding": "identity"}
        answer = hub.get_session().get(system.url(key), headers=headers, timeout=2 * time_limit())
        hub.hf_raise_for_status(answer)
        if answer.status_code != 206:  # a mirror that ignores Range
            return bytes(answer.content[start:stop])
        if not answer.headers.get("Content-Range", f"bytes {start}-").startswith(f"bytes {start}-"):
            raise Refused("the server sent another range than was asked for")
        return bytes(answer.content)

    def _read_from_s3(self, key: str, info: Info, start: int, stop: int) -> list[bytes]:
        """The answer names its own version, so no second request is needed."""
        system, sync = self._system, import_module("fsspec.asyn").sync
        bucket, name, _ = system.split_path(key)
        answer = system.call_s3(
            "get_object",
            system.req_kw,
            Bucket=bucket,
            Key=name,
            Range=f"bytes={start}-{stop - 1}",
            timeout=2 * time_limit(),  # or the driver would retry for minutes after the deadline
        )

        async def body() -> list[bytes]:
            parts = []
            async with answer["Body"]:
                info.check(info.size, answer.get("ETag", "").strip('"'))
                async for part in answer["Body"].iter_chunks(1 << 20):
                    note_progress(len(part))
                    parts.append(part)
            return parts

        return list(sync(system.loop, body))

    def upload(self, file: Path, key: str) -> None:
        size = file.stat().st_size

        def put() -> None:
            self._system.put_file(str(file), key)
            self._system.invalidate_cache()
            if _info_of(self._system.info(key)).size != size:
                raise ConnectionError("the stored object has another size")

        self._call(key, put, "written", grace=size / _SLOWEST_UPLOAD)
        self.forget()

    def forget(self) -> None:
        super().forget()
        self._system.invalidate_cache()


def _note_page(http_response: Any, **details: object) -> None:
    """Counts each page of a listing as progress, so that a huge folder can be listed."""
    if http_response.status_code == 200:
        note_progress(1 << 20)


def _leave_pauses_to_us(response: Any = None, **details: object) -> bool | None:
    """Returns False if the server asks for a pause, which botocore would ignore and retry.

    None leaves the choice to botocore.
    """
    is_asked = (
        response
        and is_transient_status(response[0].status_code)
        and "retry-after" in response[0].headers
    )
    return False if is_asked else None


def _info_of(entry: Mapping[str, Any]) -> Info:
    if entry["type"] == "directory":
        return FOLDER
    version = next((str(entry[key]) for key in _VERSION_KEYS if entry.get(key)), "")
    return Info(int(entry["size"]), version.strip('"'))
