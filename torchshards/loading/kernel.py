"""The CUDA kernels, which are checked against the CPU on each device before they are trusted."""

from collections import Counter
from importlib import import_module
from types import ModuleType
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from torchshards.common.errors import warn
from torchshards.dataset import source_of
from torchshards.loading.device_feed import DeviceFeed, DeviceWaits, first_batch
from torchshards.loading.host_feed import HostFeed
from torchshards.loading.link import Link
from torchshards.order.shuffles import Shuffle
from torchshards.source import Batch, BatchOptions, Target
from torchshards.tokens.corpus import from_tokens
from torchshards.tokens.fields import FIELDS

# An error in the check may be temporary, or may come from the program's own earlier work. So the
# check is repeated at once, and again at later uses, before the kernels are given up.
_ATTEMPTS_A_USE, _USES_TO_GIVE_UP = 2, 3

_verdicts: dict[torch.device, ModuleType | None] = {}
_failed_uses: Counter[torch.device] = Counter()


class UnusableKernels(RuntimeError):
    """They are missing or gave a wrong result. This is permanent: do not check again."""


def checked_kernels(device: torch.device) -> ModuleType | None:
    """The kernels, or None if they cannot be used on this device. On a GPU, that is warned of."""
    if device.type != "cuda":
        return None
    if device in _verdicts:
        return _verdicts[device]
    link = Link(device)
    if link.is_capturing():  # the check has to wait for the device, which a capture forbids
        return None
    for _ in range(_ATTEMPTS_A_USE):
        try:
            _verdicts[device] = load_kernels(link)
            return _verdicts[device]
        except torch.OutOfMemoryError:
            raise
        except UnusableKernels as error:
            _verdicts[device], cause = None, str(error)
            break
        except RuntimeError as error:
            cause = str(error)
    _failed_uses[device] += 1
    if _failed_uses[device] == _USES_TO_GIVE_UP:
        _verdicts[device] = None
    warn(f"torchshards falls back to a slower way, without its kernel, on {device}: {cause}")
    return None


def load_kernels(link: Link) -> ModuleType:
    """The kernels, once they have matched the CPU on this device. Raises with the reason if not."""
    try:
        kernels = import_module("torchshards._cuda")
    except ModuleNotFoundError:
        raise UnusableKernels(
            "it was not built. Put nvcc on PATH and reinstall with TORCHSHARDS_CUDA=1"
        ) from None
    except ImportError as error:
        raise UnusableKernels(f"it cannot be loaded ({error}). Reinstall") from None
    with link.setting_up() as stream:
        target = Target(link.device, stream, lambda: kernels, out={})
        for dtype in (np.uint16, np.uint32):
            highest, lengths = np.iinfo(dtype).max, (1, 300, 7, 64, 2, 129, 31, 106)
            documents = [[highest - 97 * i - length for i in range(length)] for length in lengths]
            _check_expand(documents, link, target)
            _check_gather(np.concatenate(documents).astype(dtype), kernels, target)
    return kernels


def _check_expand(documents: list[list[int]], link: Link, target: Target) -> None:
    masks = [[i % 5 < 3 for i in range(len(ids))] for ids in documents]
    corpus = from_tokens(documents, loss_masks=masks)
    for rows in (
        from_tokens(documents).windows(64),
        corpus.packed(100),
        corpus.padded(50, prompt_lengths=(1, 9), mask_prompt=True),
    ):
        source, batch_size = source_of(rows), len(rows) + 1  # the last row is a filler
        collation = source.collation([source], BatchOptions(tuple(FIELDS), mask_boundaries=True))
        on_host = HostFeed(collation.request(batch_size), 0, {})
        on_device = DeviceFeed(collation, batch_size, 0, link, target, DeviceWaits())
        expected, found = (
            _first_batch(feed, len(rows), batch_size) for feed in (on_host, on_device)
        )
        for name, values in expected.items():
            if isinstance(values, torch.Tensor) and not torch.equal(found[name].cpu(), values):
                raise UnusableKernels(f"it gave wrong {name}")


def _check_gather(tokens: NDArray[Any], kernels: ModuleType, target: Target) -> None:
    device, starts, length = target.device, (9, 300), 300
    narrow = torch.from_numpy(tokens.view(np.uint8)).to(device)
    starts_on_device = torch.tensor(starts, device=device)
    out = starts_on_device.new_empty(len(starts), length)
    kernels.gather(
        *(narrow.data_ptr(), tokens.itemsize, len(tokens)),
        *(starts_on_device.data_ptr(), len(starts), length),
        *(out.data_ptr(), device.index or 0, target.stream.cuda_stream),
    )
    if out.tolist() != [tokens[start : start + length].tolist() for start in starts]:
        raise UnusableKernels("it gathered wrong rows")


def _first_batch(feed: HostFeed | DeviceFeed, num_rows: int, batch_size: int) -> Batch:
    return first_batch(feed, Shuffle().order_of_range(num_rows, 0), num_rows, batch_size)
