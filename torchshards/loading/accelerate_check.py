"""Notices what Accelerate does with a dataset whose DataLoader it has prepared.

Accelerate tells a dataset nothing, but its GradientState lists the prepared DataLoaders that are
being iterated over.
"""

import sys
from collections.abc import Iterable
from typing import Any, NamedTuple

from torch.utils.data import Dataset, IterableDataset, get_worker_info

_MOST_WRAPPERS = 6


class Sharing(NamedTuple):
    """Accelerate divides an IterableDataset between this many processes."""

    processes: int
    is_certain: bool  # False if it is not known whether that dataset reads the stream.


def accelerate_sharing(stream: IterableDataset[Any]) -> Sharing | None:
    """How Accelerate divides `stream`, which is about to be read. None if it does not.

    A stream already keeps only its own rank's rows. If Accelerate divided those again, most would
    never be read.
    """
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
        # Our own streams, their batches and their mixtures read just the streams that they hold.
        is_ours = any(base.__module__.startswith("torchshards.") for base in type(dataset).__mro__)
        # A worker reads nothing but its DataLoader's dataset.
        if worker or (is_ours and _holds(dataset, stream, _MOST_WRAPPERS)):
            return Sharing(processes, is_certain=True)
        # Any other dataset may wrap this stream, or this stream may be a validation set that is
        # read inside the training loop.
        if not is_ours:
            found = Sharing(processes, is_certain=False)
    # A stateful DataLoader starts its workers before Accelerate lists it. Accelerate's later call
    # of set_epoch is then the only other check, and a wrapper may not pass that on.
    if worker and not hasattr(worker.dataset, "set_epoch") and is_initialized():
        processes = PartialState().num_processes
        return Sharing(processes, is_certain=False) if processes > 1 else None
    return found


class _Marked(int):
    """A DataLoader's `remainder`, with the ids of the datasets that know of its present loop."""

    told: frozenset[int] = frozenset()


def is_accelerate_starting_a_loop(dataset: Dataset[Any], epoch: int) -> bool:
    """Whether this call of `dataset.set_epoch(epoch)` only passes on a DataLoader's count of loops.

    A prepared DataLoader makes one such call as each loop begins. Any other call is the user's or
    the trainer's, even if it comes through the DataLoader's own `set_epoch`.
    """
    if "accelerate.data_loader" not in sys.modules:
        return False
    from accelerate.state import GradientState

    loader = GradientState().active_dataloader
    if loader is None or loader.end_of_dataloader or loader.iteration != epoch:
        return False
    if not (_passes_epoch_to_dataset(loader) and _holds(loader.dataset, dataset, _MOST_WRAPPERS)):
        return False
    # After a `break`, a DataLoader stays active, and looks just as it does when a loop begins. But
    # each loop assigns `remainder` anew, so we leave a mark there, in an integer of equal value.
    if not isinstance(loader.remainder, _Marked):
        loader.remainder = _Marked(loader.remainder)
    is_first_call = id(dataset) not in loader.remainder.told
    loader.remainder.told |= {id(dataset)}
    return is_first_call


def _passes_epoch_to_dataset(loader: Any) -> bool:
    """Accelerate gives the epoch to a sampler instead, if it finds one that takes it."""
    from accelerate.data_loader import DataLoaderDispatcher

    batches = loader.batch_sampler
    if not isinstance(loader, DataLoaderDispatcher):
        batches = getattr(batches, "batch_sampler", None)
    sampler = getattr(batches, "sampler", None)
    return hasattr(loader.dataset, "set_epoch") and not hasattr(sampler, "set_epoch")


def _holds(holder: object, dataset: Dataset[Any], levels: int) -> bool:
    """Whether `holder` is the dataset, or wraps it within so many levels."""
    parts: Iterable[object] = ()
    if isinstance(holder, Dataset) or hasattr(holder, "set_epoch"):
        parts = getattr(holder, "__dict__", {}).values()
    elif isinstance(holder, dict | list | tuple):
        parts = holder.values() if isinstance(holder, dict) else holder
    return holder is dataset or (levels > 0 and any(_holds(p, dataset, levels - 1) for p in parts))
