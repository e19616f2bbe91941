"""One call of `prepare`: reuse what is done, run the rest, and commit the manifest."""

import hashlib
import secrets
from collections import Counter, deque
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

from torchshards.common import fingerprint, progress
from torchshards.common.errors import DataError, warn
from torchshards.storage.reading import Json, read_bytes
from torchshards.storage.remote.path import RemotePath
from torchshards.text.encoder import COUNTS, Encoder
from torchshards.text.prepare.digests import Digests
from torchshards.text.prepare.engines import Engine, OnBytes
from torchshards.text.prepare.folder import Entry, Folder
from torchshards.text.prepare.marks import Marks
from torchshards.text.prepare.plan import Planner
from torchshards.text.prepare.repeats import EarlierShards
from torchshards.text.prepare.spool import Spool
from torchshards.text.prepare.tasks import Task
from torchshards.text.read import filters
from torchshards.text.read.inputs import Inputs
from torchshards.text.tokenizers.corrections import still_valid
from torchshards.text.tokenizers.simple import UserTokenizer
from torchshards.tokens.formats import prepared
from torchshards.tokens.formats.base import WIDTHS, Hints

# Raise it when the same inputs and options would give other tokens, so that corpora are rebuilt.
_RECIPE_VERSION = 1


@dataclass
class Build:
    folder: Folder
    inputs: Inputs
    encoder: Encoder
    engine: Engine
    shard_size: int
    limit: int | None
    eos_id: int | None
    append: bool
    force: bool
    show_progress: bool
    total_bytes: int | None
    unwritable: str | None  # why the folder cannot be changed. If None, the caller holds its lock.

    def run(self) -> int:
        """Gives the number of repaired documents that this call added to the corpus."""
        if not self.unwritable:
            return self._run(self.folder.work)
        with TemporaryDirectory() as spool_folder:
            return self._run(Path(spool_folder))

    def _run(self, spool_folder: Path) -> int:
        current = self.folder.manifest()
        recipe = self._recipe()
        if current and self.encoder.tokenizer and not self.force:
            recipe |= still_valid(self.encoder.tokenizer, recipe, current)
        base = self._base(current, recipe)
        if not self.unwritable:
            self.folder.remove_abandoned()
            if self.force:
                self.folder.forget_progress()
        earlier = _tasks_in(base) if base else []
        marks = Marks(recipe, base.child("recipe").raw if base else recipe, _stored_marks(base))
        has_unknown_filter = filters.is_incomplete(recipe.get("filter"))
        planner = Planner(
            self.folder,
            self.encoder.options,
            # Doing the work again is better than serving the tokens of another filter.
            secrets.token_hex(32) if has_unknown_filter else fingerprint.of_json(recipe),
            self.shard_size,
            Digests(self.folder.work / "digests.json"),
            self.engine.map,
            not self.unwritable,
            self.limit,
            marks,
            spool_folder,
            len(earlier),
        )
        reusable = (
            {task["key"]: task for task in _tasks_in(current)} if current and not self.force else {}
        )
        done = list(self._run_tasks(planner, reusable))
        if base:
            tasks = [*earlier, *self._without_repeats(done, earlier, marks)]
        else:
            tasks = [result for _, result in done]
        if planner.passed_over:
            progress.notice(
                f"{planner.passed_over:,} inputs are already in {self.folder.path}"
                + " (what cannot be pickled in the filter was not compared)" * has_unknown_filter
            )
        if current and base is None and not self.force and _was_appended_to(current, tasks):
            warn(f"{self.folder.path}: also holds what was appended. force=True would drop that.")
            return 0
        files = {"inputs": marks.as_bytes()}
        if self.encoder.tokenizer and (stored := self.encoder.tokenizer._stored()):
            files["tokenizer"] = stored
        ignored = len(self.inputs.ignored) if len(tasks) > len(earlier) else 0
        ignored += base.child("summary").count("ignored_files") if base else 0
        manifest = self._manifest(base.raw["recipe"] if base else recipe, tasks, files, ignored)
        manifest["first_call_tasks"] = base.count("first_call_tasks") if base else len(tasks)
        if base and (entry := manifest["tokenizer"]):  # it must still cover the earlier ids
            earlier_size = base.child("tokenizer").count("vocab_size")
            entry["vocab_size"] = max(entry["vocab_size"], earlier_size)
        added = tasks[len(earlier) :] if self._commit(manifest, files, current) else []
        return sum(task["summary"].get("repaired", 0) for task in added)

    def _without_repeats(
        self, done: list[tuple[Task, Entry]], earlier: list[Entry], marks: Marks
    ) -> Iterator[Entry]:
        """The results of an append. Only where marks cannot be relied on is anything taken out."""
        shards = [shard for task in earlier for shard in task["shards"]]
        held = EarlierShards(self.folder, shards, self.encoder.dtype)
        for task, result in done:
            repeated = held.repeated_documents(result["shards"])
            message = (
                f"{task.name}: its first {repeated:,} documents are already in {self.folder.path}"
            )
            if repeated and _may_be_known(task, result, repeated, marks.has_other_filter):
                progress.notice(f"{message}, so they are passed over")
                result = result | {"shards": held.without_first(result["shards"], repeated)}
            elif repeated:
                warn(
                    f"{message}, and are added again. Append only what is new, or prepare all "
                    "the inputs again with force=True in place of append=True."
                )
            if task.was_read_before and result["shards"]:
                warn(
                    f"{task.name}: was added to {self.folder.path} before, with other options or "
                    "another filter, so the documents that both keep are there twice. To replace "
                    "them, prepare all the inputs again without append=True."
                )
            if result["shards"] or not (repeated or task.was_read_before):
                yield result

    def _commit(self, manifest: Entry, files: dict[str, bytes], current: Json | None) -> bool:
        """Whether the corpus changed."""
        # The marks and what describes the tokenizer can be updated with no change to the documents.
        keys = ("recipe", "shards", "tasks")
        changed = self.force or not current or any(current.raw.get(k) != manifest[k] for k in keys)
        if self.unwritable:
            if changed:
                raise self._read_only()
            return False
        is_intact = (
            current
            and current.raw == manifest
            and all(prepared.file_of(entry).exists() for entry in prepared.file_entries(current))
            and self.folder.is_committed(manifest)
        )
        if changed or not is_intact:
            for stem, data in files.items():
                self.folder.add_bytes(data, stem, prepared.SUFFIXES[stem])
            self.folder.commit(manifest)
        self.folder.remove_unused(Json(self.folder.path / prepared.MANIFEST, manifest))
        return changed

    def _recipe(self) -> Entry:
        """Everything but the inputs that decides the tokens."""
        tokenizer = self.encoder.tokenizer
        return {
            "version": _RECIPE_VERSION,
            "tokenizer": tokenizer and tokenizer._fingerprint(),
            "bos_id": tokenizer and tokenizer.bos_id,
            "eos_id": self.eos_id,
            "dtype": self.encoder.dtype,
            **self.encoder.options.identity(),
        }

    def _base(self, current: Json | None, recipe: Entry) -> Json | None:
        """The corpus to append to. How new inputs are read and filtered may differ from it."""
        if self.append and current is None:
            self.folder.check_manifest_was_not_lost()
        if not self.append or current is None:
            return None
        saved = current.child("recipe").raw
        keys = ("tokenizer", "dtype", "bos_id", "eos_id", "bos", "eos")
        if differing := [key for key in keys if saved.get(key) != recipe.get(key)]:
            remark = " An object that cannot be pickled, or whose state changed, is never the same."
            raise DataError(
                f"{self.folder.path}: cannot be appended to, since it was prepared with another "
                f"{' and '.join(differing)}. Use the same, or write to a new folder."
                + remark
                * (differing == ["tokenizer"] and isinstance(self.encoder.tokenizer, UserTokenizer))
            )
        prepared.describe(current.path, Hints())  # refuses a damaged one
        return current

    def _run_tasks(
        self, planner: Planner, reusable: dict[str, Entry]
    ) -> Iterator[tuple[Task, Entry]]:
        running: deque[tuple[Task, Future[Entry] | Entry]] = deque()
        advance: OnBytes | None = None
        reused_bytes = 0

        def finish_oldest() -> tuple[Task, Entry]:
            task, outcome = running.popleft()
            result = outcome.result() if isinstance(outcome, Future) else outcome
            if isinstance(task.parts, Spool):
                task.parts.path.unlink()
            if planner.limit is not None:
                planner.limit -= sum(shard["num_documents"] for shard in result["shards"])
            return task, result

        with ExitStack() as stack:
            for task in planner.tasks(self.inputs.entries):
                known = reusable.get(task.key) or reusable.get(task.former_key)
                width = WIDTHS[self.encoder.dtype]
                if known and all(self.folder.holds(shard, width) for shard in known["shards"]):
                    running.append((task, known))
                    reused_bytes += task.size
                elif self.unwritable:
                    raise self._read_only()
                else:
                    bar = progress.bar("Tokenising", self.total_bytes, self.show_progress)
                    advance = advance or stack.enter_context(bar)
                    running.append((task, self.engine.submit(task, self.folder, advance)))
                if advance and reused_bytes:
                    advance(reused_bytes)
                    reused_bytes = 0
                # Under a limit, each task has to know how many documents the ones before it gave.
                while len(running) > (0 if self.limit is not None else self.engine.width()):
                    yield finish_oldest()
            while running:
                yield finish_oldest()

    def _manifest(
        self, recipe: Entry, tasks: list[Entry], files: dict[str, bytes], ignored: int
    ) -> Entry:
        shards = [shard for task in tasks for shard in task["shards"]]
        counts: Counter[str] = Counter()
        for task in tasks:
            counts.update(task["summary"])
        if not shards:
            skipped = ", ".join(f"{key}: {count:,}" for key, count in counts.items())
            raise DataError(
                f"{self.inputs.name}: gave no documents ({skipped or 'there are no records'}). "
                "Check the inputs, text_field= and any filter."
            )
        entries = {}
        for stem, data in files.items():
            digest = hashlib.sha256(data).hexdigest()
            entries[stem] = {
                "path": f"{stem}-{digest[:16]}{prepared.SUFFIXES[stem]}",
                "sha256": digest,
            }
        tokenizer = self.encoder.tokenizer
        return {
            "format": prepared.FORMAT,
            "version": prepared.VERSION,
            "dtype": self.encoder.dtype,
            "num_tokens": sum(shard["num_tokens"] for shard in shards),
            "num_documents": sum(shard["num_documents"] for shard in shards),
            "bos_id": tokenizer and tokenizer.bos_id,
            "eos_id": self.eos_id,
            "pad_id": tokenizer and tokenizer.pad_id,
            "tokenizer": tokenizer
            and {
                "name": tokenizer.name,
                "kind": tokenizer._kind,
                "vocab_size": tokenizer.vocab_size,
                **({"file": entries["tokenizer"]} if "tokenizer" in entries else {}),
            },
            "summary": {key: counts[key] for key in COUNTS} | {"ignored_files": ignored},
            "recipe": recipe,
            "inputs": entries["inputs"],
            "shards": shards,
            "tasks": [task | {"shards": len(task["shards"])} for task in tasks],
        }

    def _read_only(self) -> DataError:
        return DataError(
            f"{self.folder.path}: does not hold the result of these inputs, tokenizer and options, "
            f"and cannot be written to: {self.unwritable}"
        )


def _may_be_known(task: Task, result: Entry, repeated: int, has_other_filter: bool) -> bool:
    """Whether repeated documents may come from an old input, rather than a similar new one.

    A filter's hash changes with its state, and with the version of Python or of a library.
    """
    if isinstance(task.parts, Spool):
        is_whole = repeated == sum(shard["num_documents"] for shard in result["shards"])
        return task.was_read_before or (has_other_filter and is_whole)
    return task.was_read_before or has_other_filter or isinstance(task.parts[0].path, RemotePath)


def _stored_marks(base: Json | None) -> list[str]:
    """A lost mark would make its input look new."""
    if base is None:
        return []
    entry = base.child("inputs")
    data = read_bytes(prepared.file_of(entry))
    if hashlib.sha256(data).hexdigest() != entry.text("sha256"):
        raise DataError(
            f"{prepared.file_of(entry)}: its checksum is not the manifest's, so there is no "
            "telling which inputs are in the corpus. Restore it, or prepare them all with "
            "force=True."
        )
    return data.decode().split()


def _was_appended_to(current: Json, tasks: list[Entry]) -> bool:
    """A script that prepares and then appends runs again at every restart."""
    held = _tasks_in(current)
    return len(held) > len(tasks) and held[: current.count("first_call_tasks")] == tasks


def _tasks_in(manifest: Json) -> list[Entry]:
    shards = iter(manifest.children("shards"))
    return [
        task.raw | {"shards": [next(shards).raw for _ in range(task.count("shards"))]}
        for task in manifest.children("tasks")
    ]
