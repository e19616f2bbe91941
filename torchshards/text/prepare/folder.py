"""The output folder: which files in it are ours, which work is done, and the commit.

Every file but the manifest is named after its content, so a build never overwrites what a reader
has open, and replacing the manifest is the one step that makes a new corpus visible.
"""

import hashlib
import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torchshards.common.errors import DataError
from torchshards.storage.atomic import PendingFile, remove_abandoned, write_atomically
from torchshards.storage.lock import if_unused
from torchshards.storage.reading import Json, exists, is_folder, size_of
from torchshards.storage.remote.path import AnyPath, RemotePath
from torchshards.tokens.formats import prepared

Entry = dict[str, Any]


@dataclass(frozen=True)
class Folder:
    path: AnyPath
    work: Path

    @property
    def _written(self) -> Path:
        """An empty file for each file of ours. Only those are ever deleted."""
        return self.work / "written"

    @property
    def _ledger(self) -> Path:
        return self.work / "tasks"

    def create(self) -> None:
        self.manifest()
        for folder in (self._written, self._ledger):
            folder.mkdir(parents=True, exist_ok=True)

    def manifest(self) -> Json | None:
        if exists(self.path) and not is_folder(self.path):
            raise DataError(f"{self.path}: is a file. Give a folder for the output.")
        manifest = prepared.load_manifest(self.path) if exists(self.path) else None
        if manifest is None and exists(self.path / prepared.MANIFEST):
            if manifest := prepared.load_manifest(self.path):  # committed just now
                return manifest
            raise DataError(
                f"{self.path / prepared.MANIFEST}: was not written by torchshards, and would be "
                "overwritten. Choose another output folder."
            )
        return manifest

    def check_manifest_was_not_lost(self) -> None:
        """Else an append would start a new corpus here, and delete the shards of the old one.

        A build that was killed during its commit also leaves a copy, but with its ledger.
        """
        copies = list(self.work.parent.glob(".manifest-*.json"))
        has_shards = any(self.work.parent.glob("shard-*"))
        if copies and has_shards and not any(self._ledger.iterdir()):
            newest = max(copies, key=lambda copy: copy.stat().st_mtime_ns)
            raise DataError(
                f"{self.path}: held a corpus, but its {prepared.MANIFEST} is gone. To go on with "
                f"it, copy {newest.name} to that name. To start again, delete the folder."
            )

    def new_file(self) -> PendingFile:
        return PendingFile(self.work)

    def add(self, pending: PendingFile, stem: str, suffix: str) -> Entry:
        name = f"{stem}-{pending.sha256[:16]}{suffix}"
        (self._written / name).touch()
        self._put(pending, name)
        return {"path": name, "sha256": pending.sha256}

    def _put(self, pending: PendingFile, name: str) -> None:
        pending.commit(self.work.parent / name)

    def add_bytes(self, data: bytes, stem: str, suffix: str) -> Entry:
        pending = self.new_file()
        try:
            pending.write(data)
            return self.add(pending, stem, suffix)
        finally:
            pending.discard()

    def holds(self, shard: Entry, width: int) -> bool:
        sizes = {"tokens": shard["num_tokens"] * width, "ends": shard["num_documents"] * 8}
        files = {self.path / shard[kind]["path"]: size for kind, size in sizes.items()}
        return all(path.is_file() and size_of(path) == size for path, size in files.items())

    def recall(self, key: str) -> Entry | None:
        try:
            return dict(json.loads((self._ledger / f"{key}.json").read_bytes()))
        except (OSError, ValueError):
            return None

    def record(self, key: str, entry: Entry) -> None:
        write_atomically(self._ledger / f"{key}.json", json.dumps(entry).encode())

    def forget_progress(self) -> None:
        for path in self._ledger.iterdir():
            path.unlink()

    def commit(self, manifest: Entry) -> None:
        data = _as_bytes(manifest)
        snapshot = self.work.parent / prepared.snapshot_name(manifest)
        if not snapshot.exists():  # else readers may have locked this very file
            write_atomically(snapshot, data)
        write_atomically(self.work.parent / prepared.MANIFEST, data)

    def is_committed(self, manifest: Entry) -> bool:
        return (self.path / prepared.snapshot_name(manifest)).exists()

    def remove_abandoned(self) -> None:
        for folder in (self.work.parent, self.work, self._ledger):
            remove_abandoned(folder)

    def remove_unused(self, current: Json) -> None:
        """Deletes our files that neither this corpus nor an older one that is still open needs."""
        needed = _names_in(current)
        for snapshot in self.work.parent.glob(".manifest-*.json"):
            if snapshot.name == prepared.snapshot_name(current.raw):
                continue
            with if_unused(snapshot) as unused:
                if unused:
                    snapshot.unlink()
                else:
                    needed |= _names_in(Json.load(snapshot))
        self.forget_progress()  # first, so that the ledger never names a deleted shard
        for marker in self._written.iterdir():
            if marker.name not in needed:
                (self.work.parent / marker.name).unlink(missing_ok=True)
                marker.unlink()


class RemoteFolder(Folder):
    """Each file is uploaded as soon as it is finished, and the manifest last.

    The lock and the ledger are this machine's own. Nothing is deleted, since nobody can tell who
    is still reading.
    """

    path: RemotePath

    def manifest(self) -> Json | None:
        self.path.store.forget()
        return super().manifest()

    def _put(self, pending: PendingFile, name: str) -> None:
        finished = pending.keep_temporary()
        try:
            self.path.store.upload(finished, (self.path / name).key)
        finally:
            finished.unlink()

    def commit(self, manifest: Entry) -> None:
        pending = self.new_file()
        try:
            pending.write(_as_bytes(manifest))
            self._put(pending, prepared.MANIFEST)
        finally:
            pending.discard()

    def is_committed(self, manifest: Entry) -> bool:
        return True

    def remove_unused(self, current: Json) -> None:
        self.forget_progress()
        for marker in self._written.iterdir():
            marker.unlink()


def is_in_hub_repository(path: AnyPath) -> bool:
    """Such a path is pinned to a commit. The hub's buckets have none."""
    return str(path).startswith("hf://") and not str(path).startswith("hf://buckets/")


def folder_at(path: AnyPath) -> Folder:
    if isinstance(path, Path):
        return Folder(path, path / prepared.WORK_FOLDER)
    name = hashlib.sha256(path.store.identify(path.key).encode()).hexdigest()[:32]
    return RemoteFolder(path, path.store.cache.root / "uploads" / name / prepared.WORK_FOLDER)


def _as_bytes(manifest: Entry) -> bytes:
    return json.dumps(manifest, indent=1).encode() + b"\n"


def _names_in(manifest: Json) -> set[str]:
    return {entry.text("path") for entry in prepared.file_entries(manifest)}
