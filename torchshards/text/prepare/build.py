"""One call of `prepare`: plans the tasks, runs the unfinished ones, and commits the manifest."""

import secrets
from collections import Counter, deque
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from torchshards.common import fingerprint, progress
from torchshards.common.errors import DataError, warn
from torchshards.storage.json_files import JsonFile
from torchshards.text.encoder import Encoder
from torchshards.text.prepare import appending
from torchshards.text.prepare.digests import Digests
from torchshards.text.prepare.engines import Engine, OnBytes
from torchshards.text.prepare.entries import (
    Recipe,
    TaskResult,
    count_documents,
    shards_of,
    tasks_in,
)
from torchshards.text.prepare.folder import Folder
from torchshards.text.prepare.known_inputs import KnownInputs
from torchshards.text.prepare.manifest import make_manifest, make_recipe, total_counts
from torchshards.text.prepare.plan import Planner
from torchshards.text.prepare.spool import Spool
from torchshards.text.prepare.tasks import Task
from torchshards.text.read import filters
from torchshards.text.read.inputs import Inputs
from torchshards.text.tokenizers.corrections import still_valid
from torchshards.text.tokenizers.tokenizer import backend_of
from torchshards.tokens.formats import prepared
from torchshards.tokens.formats.base import WIDTHS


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
    # This says why the folder cannot be changed. If it is None, the caller holds the folder's lock.
    why_read_only: str | None

    def run(self) -> Counter[str]:
        """Returns the counts of skipped and repaired documents in what this call added."""
        if not self.why_read_only:
            return self._run(self.folder.work)
        with TemporaryDirectory() as spool_folder:
            return self._run(Path(spool_folder))

    def _run(self, spool_folder: Path) -> Counter[str]:
        current, tokenizer = self.folder.manifest(), self.encoder.tokenizer
        recipe = make_recipe(self.encoder, self.eos_id)
        if current and tokenizer and not self.force:
            recipe |= still_valid(tokenizer, recipe, current)
        base = self._corpus_to_append_to(current, recipe)
        if not self.why_read_only:
            self.folder.remove_abandoned()
            if self.force:
                self.folder.forget_progress()
        earlier = tasks_in(base) if base else []
        known = KnownInputs(recipe, base)
        reusable = tasks_in(current) if current and not self.force else []
        done = self._plan_and_run(recipe, known, len(earlier), reusable, spool_folder)
        if base:
            dtype, has_other_filter = self.encoder.dtype, known.has_other_filter
            added = list(
                appending.without_repeats(self.folder, done, earlier, dtype, has_other_filter)
            )
        else:
            added = [result for _, result in done]
            if current and not self.force and appending.was_appended_to(current, added):
                warn(
                    f"{self.folder.path}: also holds what was appended. force=True would drop that."
                )
                return Counter()
        tasks = [*earlier, *added]
        self._check_has_documents(tasks)
        if missing := self._missing_fields(tasks):
            raise DataError(f"{self.inputs.name}: no record has {missing}. Correct keep= (--keep).")
        files = {"inputs": known.as_bytes()}
        if tokenizer and (stored := backend_of(tokenizer).stored_file()):
            files["tokenizer"] = stored
        ignored = len(self.inputs.ignored) if added else 0
        manifest = make_manifest(
            self.encoder, recipe, tasks, files=files, ignored_files=ignored, base=base
        )
        return total_counts(added if self._commit(manifest, files, current) else [])

    def _corpus_to_append_to(self, current: JsonFile | None, recipe: Recipe) -> JsonFile | None:
        if not self.append:
            return None
        if current is None:
            self.folder.check_manifest_was_not_lost()
        else:
            appending.check_can_append(self.folder, current, recipe, self.encoder.tokenizer)
        return current

    def _plan_and_run(
        self,
        recipe: Recipe,
        known: KnownInputs,
        first_number: int,
        reusable: list[TaskResult],
        spool_folder: Path,
    ) -> list[tuple[Task, TaskResult]]:
        has_unknown_filter = filters.is_incomplete(recipe.get("filter"))
        planner = Planner(
            folder=self.folder,
            options=self.encoder.options,
            # Doing the work again is better than serving the tokens of another filter.
            recipe_hash=secrets.token_hex(32)
            if has_unknown_filter
            else fingerprint.of_json(recipe),
            shard_size=self.shard_size,
            digests=Digests(self.folder.work / "digests.json"),
            map_jobs=self.engine.map,
            is_writable=not self.why_read_only,
            limit=self.limit,
            known=known,
            spool_folder=spool_folder,
            first_number=first_number,
        )
        done: list[tuple[Task, TaskResult]] = []
        for task, result in self._run_tasks(
            planner, {result["key"]: result for result in reusable}
        ):
            done.append((task, _with_lines_before(task, result, done)))
            # A missing field is an error only after the last input, which may be hours away.
            if len(done) == 2 and (missing := self._missing_fields([r for _, r in done])):
                warn(f"{self.inputs.name}: so far, no record has {missing}. Is keep= right?")
        if planner.passed_over:
            progress.notice(
                f"{planner.passed_over:,} inputs are already in {self.folder.path}"
                + " (what cannot be pickled in the filter was not compared)" * has_unknown_filter
            )
        return done

    def _run_tasks(
        self, planner: Planner, reusable: dict[str, TaskResult]
    ) -> Iterator[tuple[Task, TaskResult]]:
        """Yields each task with its result, in order, while several tasks run at once."""
        running: deque[tuple[Task, Future[TaskResult] | TaskResult]] = deque()
        advance: OnBytes | None = None  # The progress bar appears only once there is work to do.
        reused_bytes, width = 0, WIDTHS[self.encoder.dtype]

        def finish_oldest() -> tuple[Task, TaskResult]:
            task, outcome = running.popleft()
            result = outcome.result() if isinstance(outcome, Future) else outcome
            if isinstance(task.parts, Spool):
                task.parts.path.unlink()
            if planner.limit is not None:
                planner.limit -= count_documents(result["shards"])
            return task, result

        with ExitStack() as stack:
            for task in planner.tasks(self.inputs.entries):
                result = reusable.get(task.key) or reusable.get(task.former_key)
                if result and all(self.folder.holds(shard, width) for shard in result["shards"]):
                    running.append((task, result))
                    reused_bytes += task.size
                elif self.why_read_only:
                    raise self._read_only_error()
                else:
                    bar = progress.bar("Tokenising", self.total_bytes, self.show_progress)
                    advance = advance or stack.enter_context(bar)
                    running.append((task, self.engine.submit(task, self.folder, advance)))
                if advance and reused_bytes:
                    advance(reused_bytes)
                    reused_bytes = 0
                # Under a limit, each task has to know how many documents the ones before it gave.
                while len(running) > (0 if self.limit is not None else self.engine.concurrency()):
                    yield finish_oldest()
            while running:
                yield finish_oldest()

    def _missing_fields(self, tasks: list[TaskResult]) -> str:
        """Names a field to keep that these tasks' records all lack, and those that they have."""
        entries = [shard["metadata"] for shard in shards_of(tasks) if "metadata" in shard]
        found = {name for entry in entries for name in entry["columns"]}
        if not entries or not (missing := [n for n in self.encoder.options.keep if n not in found]):
            return ""
        others = dict.fromkeys(name for entry in entries for name in entry["other_fields"])
        return f"the field {missing[0]!r} (found: {', '.join(list(others)[:60]) or 'none'})"

    def _check_has_documents(self, tasks: list[TaskResult]) -> None:
        if not shards_of(tasks):
            skipped = ", ".join(f"{key}: {count:,}" for key, count in total_counts(tasks).items())
            raise DataError(
                f"{self.inputs.name}: gave no documents ({skipped or 'there are no records'}). "
                "Check the inputs, text_field= and any filter."
            )

    def _commit(
        self, manifest: dict[str, Any], files: dict[str, bytes], current: JsonFile | None
    ) -> bool:
        """Returns whether the corpus changed."""
        # The other keys, such as the tokenizer's name, can change while the documents do not.
        keys = ("recipe", "shards", "tasks")
        changed = (
            self.force or not current or any(current.content.get(k) != manifest[k] for k in keys)
        )
        if self.why_read_only:
            if changed:
                raise self._read_only_error()
            return False
        is_intact = (
            current
            and current.content == manifest
            and all(file.path.exists() for file in prepared.listed_files(current))
            and self.folder.is_committed(manifest)
        )
        if changed or not is_intact:
            for stem, data in files.items():
                self.folder.add_bytes(data, stem, prepared.SUFFIXES[stem])
            self.folder.commit(manifest)
        self.folder.remove_unused(JsonFile(self.folder.path / prepared.MANIFEST, manifest))
        return changed

    def _read_only_error(self) -> DataError:
        return DataError(
            f"{self.folder.path}: does not hold the result of these inputs, tokenizer and options, "
            f"and cannot be written to: {self.why_read_only}"
        )


def _with_lines_before(
    task: Task, result: TaskResult, done: list[tuple[Task, TaskResult]]
) -> TaskResult:
    """A part of a text file numbers lines from its own start. Earlier tasks read those before."""
    if isinstance(task.parts, Spool) or not task.parts[0].start or "lines" not in result:
        return result
    before: int | None = 0
    for earlier, its_result in reversed(done):
        # Work that the first release did has no count, and then the origins cannot be told.
        before = (
            None if before is None or "lines" not in its_result else before + its_result["lines"]
        )
        if isinstance(earlier.parts, Spool) or not earlier.parts[0].start:
            break
    shards = [shard.copy() for shard in result["shards"]]
    for shard in shards:
        if (origins := shard.pop("origins", None)) and before is not None:
            shard["origins"] = {**origins, "records_before": before}
    return {**result, "shards": shards}
