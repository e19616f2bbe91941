"""s3://, gs://, hf:// and whatever else fsspec knows."""

import os
import re
from collections.abc import Iterator, Mapping
from importlib import import_module
from pathlib import Path
from typing import Any

from torchshards import extras
from torchshards.errors import DataError
from torchshards.storage.cache import Cache
from torchshards.storage.store import FOLDER, Changed, Info, Listing, Store

_DRIVERS = {"s3": "s3fs", "s3a": "s3fs", "gs": "gcsfs", "gcs": "gcsfs"}
# The first that a driver reports stands for the object's version.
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


class FsspecStore(Store):
    def __init__(self, url: str, options: Mapping[str, Any], cache: Cache) -> None:
        super().__init__(url, options, cache)
        self._protocol = url.partition("://")[0]
        self._driver = _DRIVERS.get(self._protocol)
        self._connected: dict[int, Any] = {}  # by process, since connections do not survive fork
        if self._driver:
            if re.search(r"://[^/]*:.*@|\?.*=", url):
                raise ValueError(
                    f"{self._protocol}:// URLs take no login or query. Pass credentials in "
                    "storage_options=, or use a signed https:// URL."
                )
            extras.require(self._driver, f"Reading {self._protocol}://")
        try:
            start = self._connect()[1]
        except Exception as error:
            cause = self._without_secrets(str(error))
            raise DataError(
                f"{self._without_secrets(url)}: cannot be opened ({cause}). "
                "Check the URL and storage_options=."
            ) from None
        self.start = start.rstrip("/")
        if self._protocol == "hf":
            self.start = self._retried(start, self._at_a_commit)

    @property
    def _system(self) -> Any:
        return self._connected.get(os.getpid()) or self._connect()[0]

    def _connect(self) -> tuple[Any, str]:
        options = dict(self._options)
        if self._driver == "s3fs":  # it keeps 10 connections, and fetching uses more
            options["config_kwargs"] = {
                "max_pool_connections": 32,
                **options.get("config_kwargs", {}),
            }
        url_to_fs = import_module("fsspec.core").url_to_fs
        system, key = url_to_fs(self._url, **options)
        system.invalidate_cache()  # it is shared, and may have listings from long ago
        self._connected[os.getpid()] = system
        return system, key

    def _at_a_commit(self) -> str:
        """Files at a commit never change, which saves asking the hub after every piece."""
        import huggingface_hub

        place = self._system.resolve_path(self._url)
        if not hasattr(place, "repo_id"):
            return self.start
        api = huggingface_hub.HfApi(self._system.endpoint, token=self._system.token)
        commit = api.repo_info(place.repo_id, revision=place.revision, repo_type=place.repo_type)
        kind = "" if place.repo_type == "model" else f"{place.repo_type}s/"
        return f"{kind}{place.repo_id}@{commit.sha}/{place.path_in_repo}".rstrip("/")

    def show(self, key: str) -> str:
        return f"{self._protocol}://{key.lstrip('/')}"

    def identify(self, key: str) -> str:
        if self._driver:  # whose versions say enough, while credentials may differ between ranks
            return f"{self._protocol} {self._options.get('endpoint_url')} {key}"
        return f"{self._url} {sorted(self._options.items())} {key}"

    def _look_up(self, key: str) -> Info | None:
        try:
            return _info_of(self._system.info(key))
        except FileNotFoundError:
            return None
        except PermissionError:
            # Whoever may not list a bucket is told this of every key that is not there.
            self.remark = " Access was refused, so check the credentials too."
            return None

    def _list(self, key: str) -> Listing | None:
        try:
            entries = self._system.ls(key, detail=True)
        except (FileNotFoundError, NotADirectoryError, PermissionError):
            return None
        # Other drivers may word a version in one way here, and in another when it is checked.
        is_trusted = self._driver or self._protocol == "hf"
        found: Listing = {}
        for entry in entries:
            folder, _, name = entry["name"].rstrip("/").rpartition("/")
            if folder.strip("/") == key.strip("/") and name not in ("", ".", ".."):
                found[name] = _info_of(entry) if is_trusted else None
        return found

    def _read(self, key: str, info: Info, start: int, stop: int) -> Iterator[bytes]:
        system = self._system
        if self._driver == "s3fs":
            yield from self._read_from_s3(key, info, start, stop)
            return
        data = system.cat_file(key, start=start, end=stop)
        if not (self._protocol == "hf" and "@" in key):
            system.invalidate_cache()
            info.check(*_info_of(system.info(key))[:2])
        yield data

    def _read_from_s3(self, key: str, info: Info, start: int, stop: int) -> list[bytes]:
        """The answer names its own version, so no second request is needed."""
        system, sync = self._system, import_module("fsspec.asyn").sync
        bucket, name, _ = system.split_path(key)
        try:
            answer = system.call_s3(
                "get_object",
                system.req_kw,
                Bucket=bucket,
                Key=name,
                Range=f"bytes={start}-{stop - 1}",
            )
        except OSError as error:
            if "range" in str(error).lower():  # it has become shorter
                raise Changed from None
            raise

        async def body() -> list[bytes]:
            async with answer["Body"]:
                info.check(info.size, answer.get("ETag", "").strip('"'))
                return [part async for part in answer["Body"].iter_chunks(1 << 20)]

        return list(sync(system.loop, body))

    def _upload(self, file: Path, key: str) -> None:
        self._system.put_file(str(file), key)
        self._system.invalidate_cache()
        if _info_of(self._system.info(key)).size != file.stat().st_size:
            raise ConnectionError("the stored object has another size")

    def forget(self) -> None:
        super().forget()
        self._system.invalidate_cache()

    def _will_pass(self, error: Exception) -> bool:
        status = getattr(getattr(error, "response", None), "status_code", None)
        lasting = status in (400, 401, 403, 404) or re.search(
            "Credential|ParamValidation", type(error).__name__
        )
        return super()._will_pass(error) and not lasting


def _info_of(entry: Mapping[str, Any]) -> Info:
    if entry["type"] == "directory":
        return FOLDER
    version = next((str(entry[key]) for key in _VERSION_KEYS if entry.get(key)), "")
    return Info(int(entry["size"]), version.strip('"'))
