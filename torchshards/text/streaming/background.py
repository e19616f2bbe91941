"""Runs a generator ahead of its reader, on a thread that ends with the reader or with Python."""

import atexit
import queue
import threading
from collections.abc import Generator, Iterable, Iterator
from typing import Any, TypeVar

Item = TypeVar("Item")
# A thread that takes longer to stop is blocked on a pipe or an iterator, and is safe to leave.
_EXIT_WAIT_SECONDS = 5


class _Producer(threading.Thread):
    _empty = queue.Empty  # A reader may be freed so late at exit that the module's names are gone.

    def __init__(self, items: Generator[Any, None, None]) -> None:
        super().__init__(name="torchshards-stream", daemon=True)
        self._items = items
        # An item is wrapped in a tuple. An exception, or None for success, ends the queue.
        self.ready: queue.Queue[tuple[Any] | BaseException | None] = queue.Queue(2)
        self.is_stopping = False

    def run(self) -> None:
        last: BaseException | None = None
        try:
            for item in until_stopped(self._items):
                self.ready.put((item,))
        except BaseException as error:
            last = error
        self._items.close()
        self.ready.put(last)

    def stop(self) -> None:
        self.is_stopping = True
        # The thread may put two more entries, and must not block on a full queue.
        try:
            self.ready.get_nowait()
            self.ready.get_nowait()
        except self._empty:
            pass


def in_background(items: Generator[Item, None, None]) -> Generator[Item, None, None]:
    """Yields `items`, which a thread makes ahead. An error is raised after the items before it."""
    producer = _Producer(items)
    producer.start()
    try:
        while (entry := producer.ready.get()) is not None:
            if producer.is_stopping:
                raise RuntimeError("a stream cannot be read once Python has begun to exit")
            if isinstance(entry, BaseException):
                raise entry
            yield entry[0]
    finally:
        producer.stop()


def until_stopped(steps: Iterable[Item]) -> Iterator[Item]:
    """Lets a background thread stop between these steps, however long a whole item takes."""
    thread = threading.current_thread()
    for step in steps:
        if isinstance(thread, _Producer) and thread.is_stopping:
            raise InterruptedError
        yield step


@atexit.register
def _end_threads() -> None:
    """Stops the threads at exit. One left inside pyarrow or a tokenizer would crash the process."""
    producers = [thread for thread in threading.enumerate() if isinstance(thread, _Producer)]
    for producer in producers:
        producer.stop()
    for producer in producers:
        producer.join(_EXIT_WAIT_SECONDS)
