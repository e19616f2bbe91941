"""Where tasks run: on this machine, or on a Ray cluster. The tasks are the same."""

import os
from collections.abc import Callable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, Protocol

from torchshards.common import extras, machine
from torchshards.common.errors import DataError, warn
from torchshards.text.encoder import Encoder
from torchshards.text.prepare.folder import Entry, Folder, RemoteFolder
from torchshards.text.prepare.tasks import Task, run_task
from torchshards.text.read.decoding import BUFFER_BYTES
from torchshards.text.workers import Workers

OnBytes = Callable[[int], object]
_RETRIES = 5
_WORKERS_PER_TASK = 4  # one task's reading and decompressing feeds about this many


class Engine(Protocol):
    def width(self) -> int:
        """How many tasks to have under way."""

    def map(self, function: Callable[[Any], Any], jobs: list[Any]) -> Iterable[Any]: ...
    def submit(self, task: Task, folder: Folder, on_bytes: OnBytes) -> Future[Entry]: ...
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
            # Not ray.init(): that opens ports, and one machine gains nothing from it.
            warn("no Ray cluster was found (see RAY_ADDRESS), so this machine does the work.")
    return LocalEngine(encoder, workers or machine.usable_cpus(), total_bytes)


class LocalEngine:
    """Tasks read and write on threads, which share one set of tokenising processes."""

    def __init__(self, encoder: Encoder, workers: int, total_bytes: int | None) -> None:
        self._cpus = workers
        # Compressed text is several times its size, and a worker is cheap to fork.
        useful = workers if total_bytes is None else 1 + total_bytes // (BUFFER_BYTES // 4)
        self._workers = Workers(encoder, min(workers, useful))
        self._threads = ThreadPoolExecutor(self.width())

    def width(self) -> int:
        return 1 if self._workers.count == 1 else 1 + -(-self._workers.count // _WORKERS_PER_TASK)

    def map(self, function: Callable[[Any], Any], jobs: list[Any]) -> Iterable[Any]:
        pool = ThreadPoolExecutor(self._cpus)
        try:
            return list(pool.map(function, jobs))
        finally:
            pool.shutdown(cancel_futures=True)

    def submit(self, task: Task, folder: Folder, on_bytes: OnBytes) -> Future[Entry]:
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

    def width(self) -> int:
        """Twice the CPUs, so that there is a queue for an autoscaler to see."""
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

    def submit(self, task: Task, folder: Folder, on_bytes: OnBytes) -> Future[Entry]:
        ray = self._ray
        self._shared_encoder = self._shared_encoder or ray.put(self._encoder)
        remote = ray.remote(max_retries=_RETRIES, retry_exceptions=[OSError])(_call)
        self._running.append(remote.remote(_run_on_ray, task, folder, self._shared_encoder))
        result: Future[Entry] = Future()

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
    """Bad data is returned, so that it reaches the user as it is and not inside Ray's traceback."""
    try:
        return function(*arguments)
    except DataError as error:
        return error


def _run_on_ray(task: Task, folder: Folder, encoder: Encoder) -> Entry:
    if isinstance(folder, RemoteFolder):
        folder.create()
    elif not folder.work.is_dir():
        raise DataError(f"{folder.path}: a Ray node cannot see it. Use a shared file system.")
    workers = Workers(encoder, 1)
    workers.start()
    return run_task(task, folder, workers, lambda count: None)
