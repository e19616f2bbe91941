"""Noticing that Accelerate shares out a stream's rows, which would be the second time."""

import sys
from types import FrameType


def processes_sharing_the_caller() -> int:
    """Between how many processes an Accelerate loader up the call stack shares what it reads.

    Accelerate tells a dataset nothing, and wraps it in one of two ways. Its dispatcher reads on the
    first process and sends batches out, and its shard reads everywhere and keeps a share.
    """
    frame: FrameType | None = sys._getframe()
    while frame:
        if frame.f_globals.get("__name__") == "accelerate.data_loader":
            wrapper = frame.f_locals.get("self")
            # The dispatcher's class is replaced by a subclass that has the same name.
            if type(wrapper).__name__ == "DataLoaderDispatcher":
                return int(wrapper.state.num_processes)  # type: ignore[union-attr]
            if type(wrapper).__name__ == "IterableDatasetShard":
                return int(wrapper.num_processes)  # type: ignore[union-attr]
        frame = frame.f_back
    return 1
