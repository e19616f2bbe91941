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
from .checks import KEY
from .common import BATCH, HALFWAY, LENGTH, ROWS, Data, Run, Source

Setting = dict[str, Any]
# These run in a fork: it has the imports, but no threads or caches left by an earlier job.
FORKED = {"convert", "trial", "save_halfway", "first_batch", "resume", "cold_epoch"}
SAMPLE_EVERY = 251  # batches; a prime, so that the samples come from all of a loader's workers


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
        import_all_used_by(partial(self.timed_start, setting, None))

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

    def cold_settings(self, place: str) -> list[Setting]:
        return self.loader.COLD_SETTINGS[place]

    def finish_cold_imports(self, source: dict[str, Any], setting: Setting) -> None:
        import_all_used_by(lambda: next(self.loader.cold_epoch(reach(source), **setting)))

    def cold_epoch(
        self, source: dict[str, Any], setting: Setting, patience: float, evidence: str
    ) -> tuple[float, bool]:
        """M tokens/s from opening to the last batch, and whether it ended in `patience` seconds.

        It leaves the start of every row, and some whole batches, in the folder `evidence`.
        """
        where, keys, sample = reach(source), [], []
        begin = time.perf_counter()
        for batch in self.loader.cold_epoch(where, **setting):
            if len(keys) % SAMPLE_EVERY == 0:
                sample.append(checked(batch))
            keys.append(batch.numpy()[:, :KEY].copy())
            # Taken here, so that ending the workers after the last batch does not count.
            seconds = time.perf_counter() - begin
            if seconds > patience:
                break
        np.save(Path(evidence, "keys.npy"), np.concatenate(keys))
        np.save(Path(evidence, "sample.npy"), np.stack(sample))
        return sum(map(len, keys)) * LENGTH / 1e6 / seconds, seconds <= patience


def reach(description: dict[str, Any]) -> Source:
    """Gives every S3 client in this process the test server, and none of the user's accounts."""
    source = Source(**description)
    if source.s3:
        for name in [name for name in os.environ if name.startswith("AWS_")]:
            del os.environ[name]
        os.environ |= {
            "AWS_ACCESS_KEY_ID": source.s3["key"],
            "AWS_SECRET_ACCESS_KEY": source.s3["secret"],
            "AWS_ENDPOINT_URL": source.s3["endpoint_url"],
            "S3_ENDPOINT_URL": source.s3["endpoint_url"],  # Mosaic's name for it
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_CONFIG_FILE": os.devnull,
            "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
            "AWS_EC2_METADATA_DISABLED": "true",
            "no_proxy": "127.0.0.1",
            "NO_PROXY": "127.0.0.1",
        }
    return source


def import_all_used_by(job: Callable[[], object]) -> None:
    def modules_used() -> list[str]:
        job()
        return list(sys.modules)

    for name in in_fork(modules_used):
        with contextlib.suppress(ImportError):  # some are made at run time
            importlib.import_module(name)
    gc.freeze()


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
