"""Encodes bundles of chunks on all cores of one machine, and gives the results in order."""

import multiprocessing
import os
import signal
import threading
import time
from collections import Counter, deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool

from torchshards.common.errors import DataError
from torchshards.text.documents import Documents
from torchshards.text.encoder import Bundle, Encoder
from torchshards.text.tokenizers.tokenizer import backend_of

Result = tuple[Documents, Counter[str]]

_encoder: Encoder  # Each worker process sets this when it starts.


class Workers:
    """A pool of tokenising processes. With a count of 1, the calling thread does the work.

    The processes are forked. They therefore start at once, need no `__main__` guard, and inherit
    the tokenizer and the filter even if those cannot be pickled.
    """

    def __init__(self, encoder: Encoder, count: int) -> None:
        self.encoder = encoder
        # A daemon process, such as a DataLoader worker, may not have children.
        self.count = 1 if multiprocessing.current_process().daemon else count
        self.stopping = False
        self._pool: ProcessPoolExecutor | None = None

    def start(self) -> None:
        """Call before starting any thread that could hold a lock across the fork."""
        if self.encoder.tokenizer:
            backend_of(self.encoder.tokenizer).prepare_for_bulk()
        if self.count > 1 and self._pool is None:
            context = multiprocessing.get_context("fork")
            self._pool = ProcessPoolExecutor(
                self.count, context, _set_up, (self.encoder, os.getpid())
            )
            self._pool.submit(int).result()  # The first job makes the pool fork every worker.

    def close(self) -> None:
        self.stopping = True
        if self._pool:
            self._pool.shutdown(cancel_futures=True)

    def encode(self, bundles: Iterable[Bundle], limit: int | None = None) -> Iterator[Result]:
        """Stops after `limit` documents. A record after those is not counted and raises no error.

        Workers do not know the limit, so the bundle that reaches it is encoded again here.
        """
        if limit == 0:
            return
        for bundle, future in self._submitted(bundles):
            if self.stopping:
                raise InterruptedError
            try:
                result = future.result() if future else self.encoder.encode(bundle, limit)
            except BrokenProcessPool:
                raise RuntimeError(
                    "a tokenising process died, most likely for lack of memory. Run again with "
                    "fewer workers= (--workers): the finished shards are kept."
                ) from None
            except DataError:
                if limit is None or future is None:
                    raise
                result = self.encoder.encode(bundle, limit)
            if limit is not None and future and len(result[0]) >= limit:
                result = self.encoder.encode(bundle, limit)
            yield result
            if limit is not None and (limit := limit - len(result[0])) == 0:
                return

    def _submitted(
        self, bundles: Iterable[Bundle]
    ) -> Iterator[tuple[Bundle, Future[Result] | None]]:
        if self._pool is None:
            yield from ((bundle, None) for bundle in bundles)
            return
        waiting: deque[tuple[Bundle, Future[Result]]] = deque()
        try:
            for bundle in bundles:
                waiting.append((bundle, self._pool.submit(_encode, bundle)))
                if len(waiting) > 2 * self.count:
                    yield waiting.popleft()
        except DataError:
            yield from waiting  # One of these may hold an earlier error, or reach the limit.
            raise
        yield from waiting


def _set_up(encoder: Encoder, parent: int) -> None:
    global _encoder
    _encoder = encoder
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent handles Ctrl-C.
    # A trainer's handler that saves a checkpoint on SIGTERM must not run in a worker.
    signal.signal(signal.SIGTERM, signal.SIG_DFL)

    def exit_with_parent() -> None:
        while os.getppid() == parent:
            time.sleep(0.2)
        os._exit(1)

    threading.Thread(target=exit_with_parent, daemon=True).start()


def _encode(bundle: Bundle) -> Result:
    return _encoder.encode(bundle)
