"""Progress bars and notices, on standard error."""

import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager


@contextmanager
def bar(
    title: str, total: int | None, show: bool, unit: str = "B"
) -> Iterator[Callable[[int], object]]:
    """Gives a function that any thread may call with a number of units done."""
    if not show:
        yield lambda count: None
        return
    from tqdm import tqdm

    lock = threading.Lock()
    interval = 0.1 if sys.stderr.isatty() else 10  # a log file keeps every redraw
    with tqdm(desc=title, total=total, unit=unit, unit_scale=True, mininterval=interval) as meter:

        def advance(count: int) -> None:
            with lock:
                meter.update(count)

        yield advance


def notice(message: str) -> None:
    print(f"torchshards: {message}", file=sys.stderr, flush=True)
