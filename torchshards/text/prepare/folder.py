"""The output folder: which files in it are ours, which work is done, and how it is committed.

Every file that the manifest lists is named after its content, so a build never overwrites what a
reader has open. Replacing the manifest is the one step that makes a new corpus visible.
"""

import hashlib
import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torchshards.common import fingerprint
from torchshards.common.errors import DataError
from torchshards.storage import json_files
from torchshards.storage.atomic import PendingFile, remove_abandoned, write_atomically
from torchshards.storage.block_checksums import table_bytes
from torchshards.storage.json_files import JsonFile
from torchshards.storage.lock import if_unused
from torchshards.storage.reading import exists, is_folder, size_of
from torchshards.storage.remote.path import AnyPath, RemotePath
from torchshards.text.prepare.entries import TaskProgress, TaskResult
from torchshards.tokens.formats import prepared
from torchshards.tokens.formats.prepared import FileEntry, ShardEntry


@dataclass(frozen=True)
class Folder:
    path: AnyPath
    work: Path  # A local folder for the lock, the saved progress and unfinished files.

    @property
    def _written(self) -> Path:
        """Holds an empty file named after each file that we wrote. No other is ever deleted."""
        return self.work / "written"

    @property
    def _progress(self) -> Path:
        """Holds a file for each task that has finished a shard since the last commit."""
        return self.work / "tasks"

    def create(self) -> None:
        self.manifest()  # This refuses another tool's folder before anything is made in it.
        for folder in (self._written, self._progress):
            folder.mkdir(parents=True, exist_ok=True)

    def manifest(self) -> JsonFile | None:
        if exists(self.path) and not is_folder(self.path):
            raise DataError(f"{self.path}: is a file. Give a folder for the output.")
        manifest = prepared.load_manifest(self.path) if exists(self.path) else None
        if manifest is None and exists(self.path / prepared.MANIFEST):
            if manifest := prepared.load_manifest(self.path):  # Another process just wrote it.
                return manifest
            raise DataError(
                f"{self.path / prepared.MANIFEST}: was not written by torchshards, and would be "
                "overwritten. Choose another output folder."
            )
        return manifest

    def check_manifest_was_not_lost(self) -> None:
        """Keeps an append from starting a new corpus here and deleting the old one's shards.

        A build that was killed during its commit also leaves a snapshot and no manifest. Its saved
        progress tells the two cases apart.
        """
        snapshots = list(self.work.parent.glob(".manifest-*.json"))
        has_shards = any(self.work.parent.glob("shard-*"))
        if snapshots and has_shards and not any(self._progress.iterdir()):
            newest = max(snapshots, key=lambda snapshot: snapshot.stat().st_mtime_ns)
            raise DataError(
                f"{self.path}: held a corpus, but its {prepared.MANIFEST} is gone. To go on with "
                f"it, copy {newest.name} to that name. To start again, delete the folder."
            )

    def new_file(self) -> PendingFile:
        return PendingFile(self.work)

    def add(self, pending: PendingFile, stem: str, suffix: str) -> FileEntry:
        entry = file_entry(stem, pending.sha256, suffix)
        (self._written / entry["path"]).touch()
        self._put(pending, entry["path"])
        return entry

    def _put(self, pending: PendingFile, name: str) -> None:
        pending.commit(self.work.parent / name)

    def add_bytes(self, data: bytes, stem: str, suffix: str) -> FileEntry:
        pending = self.new_file()
        try:
            pending.write(data)
            return self.add(pending, stem, suffix)
        finally:
            pending.discard()

    def holds(self, shard: ShardEntry, width: int) -> bool:
        """Whether the shard's files are here, with the right sizes. A token has `width` bytes."""
        sizes = {
            self.path / entry["path"]: count * entry_bytes
            for entry, count, entry_bytes in prepared.sized_files(shard, width)
        }
        if table := shard.get("checksums"):
            sizes[self.path / table["path"]] = sum(map(table_bytes, sizes.values()))
        are_here = all((self.path / file["path"]).is_file() for file in prepared.files_of(shard))
        return are_here and all(size_of(path) == size for path, size in sizes.items())

    def load_progress(self, key: str) -> TaskProgress | None:
        """None if the task's file is missing or damaged. The task then starts again."""
        path = self._progress / f"{key}.json"
        try:
            saved = json_files.read_json(path)
            progress = json_files.decode(path, saved, TaskProgress)
        except DataError:
            return None
        # A wrong count would repeat or lose documents. The first release saved no checksum.
        checksum = saved.pop("checksum", None)
        return progress if checksum in (None, fingerprint.of_json(saved)) else None

    def save_progress(self, progress: TaskProgress | TaskResult) -> None:
        saved = {**progress, "checksum": fingerprint.of_json(progress)}
        write_atomically(self._progress / f"{progress['key']}.json", json.dumps(saved).encode())

    def forget_progress(self) -> None:
        for path in self._progress.iterdir():
            path.unlink()

    def commit(self, manifest: dict[str, Any]) -> None:
        data = _as_bytes(manifest)
        snapshot = self.work.parent / prepared.snapshot_name(manifest)
        if not snapshot.exists():  # Replacing it would drop the locks that readers hold on it.
            write_atomically(snapshot, data)
        write_atomically(self.work.parent / prepared.MANIFEST, data)

    def is_committed(self, manifest: dict[str, Any]) -> bool:
        return (self.path / prepared.snapshot_name(manifest)).exists()

    def remove_abandoned(self) -> None:
        for folder in (self.work.parent, self.work, self._progress):
            remove_abandoned(folder)

    def remove_unused(self, current: JsonFile) -> None:
        """Deletes our files that neither this corpus nor an older one that is still open needs."""
        needed = _names_in(current)
        for snapshot in self.work.parent.glob(".manifest-*.json"):
            if snapshot.name == prepared.snapshot_name(current.content):
                continue
            with if_unused(snapshot) as unused:
                if unused:
                    snapshot.unlink()
                else:
                    needed |= _names_in(json_files.load(snapshot))
        self.forget_progress()  # This comes first, so that no progress names a deleted shard.
        for marker in self._written.iterdir():
            if marker.name not in needed:
                (self.work.parent / marker.name).unlink(missing_ok=True)
                marker.unlink()


class RemoteFolder(Folder):
    """Each file is uploaded as soon as it is finished, and the manifest last.

    The lock and the saved progress stay on this machine. Nothing is deleted, since there is no way
    to tell who is still reading.
    """

    path: RemotePath

    def manifest(self) -> JsonFile | None:
        self.path.store.forget()
        return super().manifest()

    def _put(self, pending: PendingFile, name: str) -> None:
        finished = pending.keep_temporary()
        try:
            self.path.store.upload(finished, (self.path / name).key)
        finally:
            finished.unlink()

    def commit(self, manifest: dict[str, Any]) -> None:
        pending = self.new_file()
        try:
            pending.write(_as_bytes(manifest))
            self._put(pending, prepared.MANIFEST)
        finally:
            pending.discard()

    def is_committed(self, manifest: dict[str, Any]) -> bool:
        return True

    def remove_unused(self, current: JsonFile) -> None:
        self.forget_progress()
        for marker in self._written.iterdir():
            marker.unlink()


def file_entry(stem: str, sha256: str, suffix: str) -> FileEntry:
    return {"path": f"{stem}-{sha256[:16]}{suffix}", "sha256": sha256}


def folder_at(path: AnyPath) -> Folder:
    if isinstance(path, Path):
        return Folder(path, path / prepared.WORK_FOLDER)
    name = hashlib.sha256(path.store.identify(path.key).encode()).hexdigest()[:32]
    return RemoteFolder(path, path.store.cache.root / "uploads" / name / prepared.WORK_FOLDER)


def _as_bytes(manifest: dict[str, Any]) -> bytes:
    return json.dumps(manifest, indent=1).encode() + b"\n"


def _names_in(manifest: JsonFile) -> set[str]:
    return {file.path.name for file in prepared.listed_files(manifest)}
