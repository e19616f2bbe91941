"""Notices when Accelerate divides a stream's rows between processes.

A stream already keeps only its own rank's rows. If Accelerate divided those again, most would never
be read. Accelerate tells a dataset nothing, but its GradientState lists the prepared DataLoaders
that are being iterated over.
"""

import sys
from typing import Any, NamedTuple

from torch.utils.data import IterableDataset, get_worker_info


class Sharing(NamedTuple):
    """Accelerate divides an IterableDataset between this many processes."""

    processes: int
    is_certain: bool  # False if it is not known whether that dataset reads the stream.


def accelerate_sharing(stream: IterableDataset[Any]) -> Sharing | None:
    """How Accelerate divides `stream`, which is about to be read. None if it does not."""
    if "accelerate.data_loader" not in sys.modules:
        return None
    from accelerate.data_loader import DataLoaderDispatcher, IterableDatasetShard
    from accelerate.state import GradientState, PartialState, is_initialized

    worker, found = get_worker_info(), None
    # A spawned worker does not inherit the list of DataLoaders, but it knows its own dataset.
    readers: list[Any] = [worker, *GradientState().dataloader_references]
    for reader in readers:
        if reader is None or (worker and reader.dataset is not worker.dataset):
            continue
        if isinstance(reader, DataLoaderDispatcher):
            # The first process reads everything, and sends batches to the others.
            dataset, processes = reader.dataset, reader.state.num_processes
        elif isinstance(reader.dataset, IterableDatasetShard):
            # Every process reads everything, and keeps its own share.
            dataset, processes = reader.dataset.dataset, reader.dataset.num_processes
        else:
            continue
        if processes == 1 or not isinstance(dataset, IterableDataset):
            continue
        if worker or dataset is stream:  # A worker reads nothing but its DataLoader's dataset.
            return Sharing(processes, is_certain=True)
        # Another stream cannot wrap this one. Any other dataset may, or this stream may be a
        # validation set that is read inside the training loop.
        if not isinstance(dataset, type(stream)):
            found = Sharing(processes, is_certain=False)
    # A stateful DataLoader starts its workers before Accelerate lists it. Accelerate's later call
    # of set_epoch is then the only other check, and a wrapper may not pass that on.
    if worker and not hasattr(worker.dataset, "set_epoch") and is_initialized():
        processes = PartialState().num_processes
        return Sharing(processes, is_certain=False) if processes > 1 else None
    return found
