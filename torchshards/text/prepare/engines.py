"""Engines run tasks, on this machine or on a Ray cluster. Both write the same bytes."""

import os
from collections.abc import Callable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, Protocol

from torchshards.common import extras, machine
from torchshards.common.errors import DataError, warn
from torchshards.text.encoder import Encoder
from torchshards.text.prepare.entries import TaskResult
from torchshards.text.prepare.folder import Folder, RemoteFolder
from torchshards.text.prepare.tasks import Task, run_task
from torchshards.text.read.decoding import BUFFER_BYTES
from torchshards.text.workers import Workers

OnBytes = Callable[[int], object]
_RETRIES = 5
_WORKERS_PER_TASK = 4  # One task reads and decompresses fast enough for about this many workers.


class Engine(Protocol):
    def concurrency(self) -> int:
        """How many tasks should be running or queued at a time."""

    def map(self, function: Callable[[Any], Any], jobs: list[Any]) -> Iterable[Any]: ...
    def submit(self, task: Task, folder: Folder, on_bytes: OnBytes) -> Future[TaskResult]: ...
    def close(self) -> None: ...


def make_engine(
    name: str, encoder: Encoder, workers: int | None, total_bytes: int | None
) -> Engine:
    if name == "ray":
        try:
            return RayEngine(encoder, workers)
        except ConnectionError:
            if os.environ.get("RAY_ADDRESS"):
                raise
            # Starting a local Ray would open ports, and is no faster on one machine.
            warn("no Ray cluster was found (see RAY_ADDRESS), so this machine does the work.")
    return LocalEngine(encoder, workers or machine.usable_cpus(), total_bytes)


class LocalEngine:
    """Each task reads and writes on its own thread. All share one pool of tokenising processes."""

    def __init__(self, encoder: Encoder, workers: int, total_bytes: int | None) -> None:
        self._cpus = workers
        # Small inputs get fewer workers. The estimate is generous, since they may be compressed.
        useful = workers if total_bytes is None else 1 + total_bytes // (BUFFER_BYTES // 4)
        self._workers = Workers(encoder, min(workers, useful))
        self._threads = ThreadPoolExecutor(self.concurrency())

    def concurrency(self) -> int:
        return 1 if self._workers.count == 1 else 1 + -(-self._workers.count // _WORKERS_PER_TASK)

    def map(self, function: Callable[[Any], Any], jobs: list[Any]) -> Iterable[Any]:
        pool = ThreadPoolExecutor(self._cpus)
        try:
            return list(pool.map(function, jobs))
        finally:
            pool.shutdown(cancel_futures=True)

    def submit(self, task: Task, folder: Folder, on_bytes: OnBytes) -> Future[TaskResult]:
        self._workers.start()
        return self._threads.submit(run_task, task, folder, self._workers, on_bytes)

    def close(self) -> None:
        self._workers.stopping = True
        self._threads.shutdown(cancel_futures=True)
        self._workers.close()


class RayEngine:
    """Each task takes one CPU. The inputs and the output must have the same paths on every node."""

    def __init__(self, encoder: Encoder, workers: int | None) -> None:
        """Joins the running cluster. Raises ConnectionError if there is none."""
        self._ray = extras.require("ray", 'engine="ray"')
        self._joined_here = not self._ray.is_initialized()
        if self._joined_here:
            self._ray.init(address="auto")
        self._encoder, self._limit = encoder, workers
        self._shared_encoder: Any = None
        self._running: list[Any] = []

    def concurrency(self) -> int:
        """Twice the number of CPUs, so that an autoscaler sees a queue."""
        return self._limit or 2 * max(1, int(self._ray.cluster_resources().get("CPU", 1)))

    def map(self, function: Callable[[Any], Any], jobs: list[Any]) -> Iterable[Any]:
        ray = self._ray
        remote = ray.remote(max_retries=_RETRIES)(_call)
        for first in range(0, len(jobs), 4096):
            for outcome in ray.get(
                [remote.remote(function, job) for job in jobs[first : first + 4096]]
            ):
                if isinstance(outcome, DataError):
                    raise outcome
                yield outcome

    def submit(self, task: Task, folder: Folder, on_bytes: OnBytes) -> Future[TaskResult]:
        ray = self._ray
        self._shared_encoder = self._shared_encoder or ray.put(self._encoder)
        remote = ray.remote(max_retries=_RETRIES, retry_exceptions=[OSError])(_call)
        self._running.append(remote.remote(_run_on_ray, task, folder, self._shared_encoder))
        result: Future[TaskResult] = Future()

        def pass_on(finished: Future[Any]) -> None:
            outcome = finished.exception() or finished.result()
            if isinstance(outcome, BaseException):
                result.set_exception(outcome)
            else:
                on_bytes(task.size)
                result.set_result(outcome)

        self._running[-1].future().add_done_callback(pass_on)
        return result

    def close(self) -> None:
        if self._running:
            # Nothing may go on writing once the folder's lock is released.
            for reference in self._ray.wait(
                self._running, num_returns=len(self._running), timeout=0
            )[1]:
                self._ray.cancel(reference, force=True)
            self._ray.wait(self._running, num_returns=len(self._running), timeout=30)
        if self._joined_here:
            self._ray.shutdown()


def _call(function: Callable[..., Any], *arguments: Any) -> Any:
    """Returns a DataError instead of raising it, so that Ray does not wrap it in a traceback."""
    try:
        return function(*arguments)
    except DataError as error:
        return error


def _run_on_ray(task: Task, folder: Folder, encoder: Encoder) -> TaskResult:
    if isinstance(folder, RemoteFolder):
        folder.create()
    elif not folder.work.is_dir():
        raise DataError(f"{folder.path}: a Ray node cannot see it. Use a shared file system.")
    workers = Workers(encoder, 1)
    workers.start()
    return run_task(task, folder, workers, lambda count: None)
