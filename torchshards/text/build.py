"""One call of `prepare`: reuse what is done, run the rest, and commit the manifest."""

import hashlib
from collections import Counter, deque
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import ExitStack
from dataclasses import dataclass

from torchshards import fingerprint
from torchshards.errors import DataError, warn
from torchshards.formats import prepared
from torchshards.formats.base import WIDTHS, Hints
from torchshards.formats.reading import Json, read_bytes
from torchshards.text import progress
from torchshards.text.digests import Digests
from torchshards.text.encoder import COUNTS, Encoder
from torchshards.text.engines import Engine, OnBytes
from torchshards.text.folder import Entry, Folder
from torchshards.text.inputs import Inputs
from torchshards.text.plan import Planner
from torchshards.text.spool import Spool
from torchshards.text.tasks import Task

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

    def run(self, writable: bool) -> bool:
        """Whether the corpus changed. If `writable`, the caller must hold the folder's lock."""
        current = self.folder.manifest()
        recipe = self._recipe()
        base = self._base(current, recipe)
        if writable:
            self.folder.remove_abandoned()
            if self.force:
                self.folder.forget_progress()
        earlier = _tasks_in(base) if base else []
        digests = (
            read_bytes(prepared.file_of(base.child("inputs"))).decode().split() if base else []
        )
        planner = Planner(
            self.folder,
            self.encoder.options,
            fingerprint.of_json(recipe),
            self.shard_size,
            Digests(self.folder.work / "digests.json"),
            self.engine.map,
            writable,
            self.limit,
            len(earlier),
            frozenset(digests),
        )
        reusable = (
            {task["key"]: task for task in _tasks_in(current)} if current and not self.force else {}
        )
        tasks = [*earlier, *self._run_tasks(planner, reusable, writable)]
        if planner.passed_over:
            progress.notice(f"{planner.passed_over:,} inputs are already in {self.folder.path}")
        if current and base is None and not self.force and _was_appended_to(current, tasks):
            warn(f"{self.folder.path}: also holds what was appended. force=True would drop that.")
            return False
        files = {"inputs": "".join(f"{mark}\n" for mark in [*digests, *planner.taken]).encode()}
        if self.encoder.tokenizer and (stored := self.encoder.tokenizer._stored()):
            files["tokenizer"] = stored
        ignored = len(self.inputs.ignored) if len(tasks) > len(earlier) else 0
        ignored += base.child("summary").count("ignored_files") if base else 0
        manifest = self._manifest(base.raw["recipe"] if base else recipe, tasks, files, ignored)
        manifest["first_call_tasks"] = base.count("first_call_tasks") if base else len(tasks)
        return self._commit(manifest, files, current, writable)

    def _commit(
        self, manifest: Entry, files: dict[str, bytes], current: Json | None, writable: bool
    ) -> bool:
        changed = self.force or current is None or current.raw != manifest
        complete = current and all(
            prepared.file_of(e).exists() for e in prepared.file_entries(current)
        )
        if writable and (changed or not complete or not self.folder.is_committed(manifest)):
            for stem, data in files.items():
                self.folder.add_bytes(data, stem, prepared.SUFFIXES[stem])
            self.folder.commit(manifest)
        elif changed:
            raise self._read_only()
        if writable:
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
        if not self.append or current is None:
            return None
        saved = current.child("recipe").raw
        keys = ("tokenizer", "dtype", "bos_id", "eos_id", "bos", "eos")
        if differing := [key for key in keys if saved.get(key) != recipe.get(key)]:
            raise DataError(
                f"{self.folder.path}: cannot be appended to, since it was prepared with another "
                f"{' and '.join(differing)}. Use the same, or write to a new folder."
            )
        prepared.describe(current.path, Hints())  # refuses a damaged one
        return current

    def _run_tasks(
        self, planner: Planner, reusable: dict[str, Entry], writable: bool
    ) -> Iterator[Entry]:
        running: deque[tuple[Task, Future[Entry] | Entry]] = deque()
        advance: OnBytes | None = None
        reused_bytes = 0

        def finish_oldest() -> Entry:
            task, outcome = running.popleft()
            result = outcome.result() if isinstance(outcome, Future) else outcome
            if isinstance(task.parts, Spool):
                task.parts.path.unlink()
            if planner.limit is not None:
                planner.limit -= sum(shard["num_documents"] for shard in result["shards"])
            return result

        with ExitStack() as stack:
            for task in planner.tasks(self.inputs.sources):
                known, width = reusable.get(task.key), WIDTHS[self.encoder.dtype]
                if known and all(self.folder.holds(shard, width) for shard in known["shards"]):
                    running.append((task, known))
                    reused_bytes += task.size
                elif not writable:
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
            f"{self.folder.path}: cannot be written to, and does not hold the result of these "
            "inputs, tokenizer and options. Choose another output folder."
        )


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
