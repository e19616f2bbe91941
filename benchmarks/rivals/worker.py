"""Runs one loader in its own environment. It answers each line of JSON from `Process` with one."""

import atexit
import contextlib
import gc
import importlib
import itertools
import json
import os
import pickle
import shutil
import sys
import tempfile
import time
import traceback
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

import harness
from .common import BATCH, HALFWAY, LENGTH, ROWS, Data, Run

Setting = dict[str, Any]
# These run in a fork: it has the imports, but no threads or caches left by an earlier job.
FORKED = {"convert", "trial", "save_halfway", "first_batch", "resume"}


class Worker:
    def __init__(self, module: str, tokens: str, folder: str, work: str) -> None:
        self.loader = importlib.import_module(f"{__package__}.loaders.{module}")
        self.data = Data(Path(tokens), Path(folder), Path(work, "scratch"))
        self.saved = Path(work, "halfway.pickle")
        self.data.scratch.mkdir()
        self.kept: list[np.ndarray] = []

    def settings(self) -> list[Setting]:
        return self.loader.SETTINGS

    def convert(self, again: bool) -> None:
        folder = self.data.folder
        if hasattr(self.loader, "convert") and (again or not folder.exists()):
            part = folder.with_suffix(".part")
            for stale in (part, folder):
                shutil.rmtree(stale, ignore_errors=True)
            part.mkdir(parents=True)
            self.loader.convert(self.data.tokens, part)
            part.rename(folder)
            os.sync()  # or the kernel would write it out during the timings

    def trial(self, setting: Setting, seconds: float) -> float:
        self.open(setting, warm_up=seconds / 2)
        return self.throughput(seconds)

    def open(self, setting: Setting, warm_up: float) -> dict[str, str]:
        self.run = run = self.start(setting, None)
        # Where one batch stands for an epoch, the next would repeat it.
        self.kept = [checked(next(run.batches)) for _ in range(8 if run.stride == 1 else 1)]
        # An epoch where time allows, so that a fast loader does not pay for first page faults.
        end = time.perf_counter() + warm_up
        for _ in itertools.islice(run.batches, ROWS // BATCH // run.stride):
            if time.perf_counter() > end:
                break
        return {"note": run.note, "index": run.index, "resume": run.resume}

    def throughput(self, seconds: float) -> float:
        steps = harness.steps_per_second(self.run.batches.__next__, seconds)
        return steps * self.run.stride * BATCH * LENGTH / 1e6

    def write_sample(self, path: str) -> None:
        """The first batches, and one from after the timings."""
        np.save(path, np.stack([*self.kept, checked(next(self.run.batches))]))

    def finish_imports(self, setting: Setting) -> None:
        """Imports what a first batch would import lazily, such as numpy.random."""

        def modules_used() -> list[str]:
            self.timed_start(setting, None)
            return list(sys.modules)

        for name in in_fork(modules_used):
            with contextlib.suppress(ImportError):  # some are made at run time
                importlib.import_module(name)
        gc.freeze()

    def first_batch(self, setting: Setting) -> float:
        shutil.rmtree(self.data.scratch)
        self.data.scratch.mkdir()
        return self.timed_start(setting, None)[0]

    def save_halfway(self, setting: Setting) -> None:
        run = self.start(setting, None)
        steps = HALFWAY + 37  # a round number would fall on the edge of a chunk
        for _ in range(steps):
            next(run.batches)
        state = pickle.dumps(run.save() if run.save else steps)
        self.saved.write_bytes(pickle.dumps((state, checked(next(run.batches)))))

    def resume(self, setting: Setting) -> tuple[float, bool]:
        """Also says whether it gave the batch that followed the save."""
        state, expected = pickle.loads(self.saved.read_bytes())
        milliseconds, batch = self.timed_start(setting, pickle.loads(state))
        return milliseconds, np.array_equal(batch, expected)

    def timed_start(self, setting: Setting, state: Any) -> tuple[float, np.ndarray]:
        begin = time.perf_counter()
        run = self.start(setting, state)
        batch = next(run.batches)
        return (time.perf_counter() - begin) * 1e3, checked(batch)

    def start(self, setting: Setting, state: Any) -> Run:
        return self.loader.start(self.data, state, **setting)


def checked(batch: torch.Tensor) -> np.ndarray:
    found = (type(batch), batch.dtype, tuple(batch.shape))
    if found != (torch.Tensor, torch.int64, (BATCH, LENGTH)):
        raise TypeError(f"not the batch that was asked for: {found}")
    return batch.numpy().copy()


def in_fork(job: Callable[[], Any]) -> Any:
    with tempfile.TemporaryFile(buffering=0) as result:
        if not (child := os.fork()):
            status = 1
            try:
                result.write(json.dumps(job()).encode())
                status = 0
            except BaseException:
                traceback.print_exc()
            finally:
                # The handlers end DataLoader workers and free shared memory. The rest of an
                # interpreter's exit only takes time.
                atexit._run_exitfuncs()
                os._exit(status)
        if os.waitpid(child, 0)[1]:
            raise RuntimeError("the job failed")
        result.seek(0)
        return json.load(result)


def main() -> None:
    replies = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # whatever a loader prints goes to the log
    worker = Worker(*sys.argv[1:])
    gc.freeze()  # a full collection of the imports would swamp a short timing
    for line in sys.stdin:
        name, arguments = json.loads(line)
        job = partial(getattr(worker, name), **arguments)
        print(json.dumps(in_fork(job) if name in FORKED else job()), file=replies, flush=True)


if __name__ == "__main__":
    main()
