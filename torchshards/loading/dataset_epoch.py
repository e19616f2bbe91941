"""The epoch of a Dataset, which has to reach DataLoader workers that are already running."""

import os
import weakref
from multiprocessing.context import get_spawning_popen
from typing import Any

import numpy as np
import torch
from torch.utils.data import get_worker_info

_UNSET = -1
_EPOCH, _ROWS_READ = range(2)
_instances: "weakref.WeakSet[DatasetEpoch]" = weakref.WeakSet()


class DatasetEpoch:
    """An epoch and a count of rows read, which a process shares with its DataLoader workers.

    Shared memory holds a file descriptor, so they move there only when a process is about to be
    started. A child that is not a worker, such as another rank, gets an epoch of its own.
    """

    def __init__(self, epoch: int = _UNSET) -> None:
        self._own_epoch = epoch  # A child that is not a worker starts from this unshared copy.
        self._pid = os.getpid()
        self._values = np.array([epoch, 0], np.int64)
        self._shared: torch.Tensor | None = None  # the memory of `_values`, once that is shared
        _instances.add(self)

    def get(self) -> int | None:
        """None if it has never been set."""
        epoch = int(self._current()[_EPOCH])
        return None if epoch == _UNSET else epoch

    def set(self, epoch: int) -> None:
        self._current()[_EPOCH] = self._own_epoch = epoch

    def count_rows(self, more: int) -> int:
        """Adds to the count, and returns it. Workers that add at once may leave it a little low."""
        values = self._current()
        if more:
            values[_ROWS_READ] += more
        return int(values[_ROWS_READ])

    def share(self) -> None:
        values = self._current()
        if self._shared is None:
            self._shared = torch.from_numpy(values.copy())
            self._shared.share_memory_()  # type: ignore[no-untyped-call]
            self._values = self._shared.numpy()

    def _current(self) -> np.ndarray[Any, np.dtype[np.int64]]:
        if self._pid != os.getpid() and get_worker_info() is None:
            self._values = np.array([self._own_epoch, 0], np.int64)
            self._shared, self._pid = None, os.getpid()
        return self._values

    def __reduce__(self) -> tuple[Any, ...]:
        if get_spawning_popen() is None:
            return DatasetEpoch, (int(self._current()[_EPOCH]),)
        self.share()
        return DatasetEpoch, (self._own_epoch,), (self._shared, self._pid)

    def __setstate__(self, state: tuple[torch.Tensor, int]) -> None:
        self._shared, self._pid = state
        self._values = self._shared.numpy()


def _share_all() -> None:
    for epoch in list(_instances):
        epoch.share()


os.register_at_fork(before=_share_all)
