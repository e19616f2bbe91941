"""The CUDA kernels, which are checked against the CPU on each device before they are trusted."""

from collections import Counter
from importlib import import_module
from types import ModuleType

import torch

from torchshards import _C
from torchshards.common.errors import warn
from torchshards.loading.device_feed import DeviceFeed, DeviceWaits, Feed, HostFeed
from torchshards.loading.link import Link
from torchshards.loading.token_transfers import NarrowTokens, ResidentCorpora
from torchshards.order.shuffles import make_order
from torchshards.tokens.corpus import from_tokens
from torchshards.tokens.fields import FIELDS, Batch, BatchSpec

# An error in the check may be temporary, or may come from the program's own earlier work. So the
# check is repeated at once, and again at later uses, before the kernels are given up.
_ATTEMPTS_A_USE, _USES_TO_GIVE_UP = 2, 3

_verdicts: dict[torch.device, ModuleType | None] = {}
_failed_uses: Counter[torch.device] = Counter()


class UnusableKernels(RuntimeError):
    """They are missing or gave a wrong result. This is permanent: do not check again."""


def checked_kernels(device: torch.device) -> ModuleType | None:
    """The kernels, or None with a warning if they cannot be used on this device."""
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
        for highest in (2**16 - 1, 2**32 - 1):
            _check(kernels, link, stream.cuda_stream, highest)
    return kernels


def _check(kernels: ModuleType, link: Link, stream: int, highest: int) -> None:
    lengths = (1, 300, 7, 64, 2, 129, 31, 106)
    documents = [[highest - 97 * i - length for i in range(length)] for length in lengths]
    corpus = from_tokens(documents)
    for rows in (
        corpus.windows(64),
        corpus.packed(100),
        corpus.padded(50, prompt_lengths=(1, 9), mask_prompt=True),
    ):
        spec = BatchSpec((rows._cut,), len(rows) + 1, (*FIELDS, "max_seqlen"), mask_boundaries=True)
        expected = _first_batch(HostFeed(spec, 0, {}), spec)
        transfer = NarrowTokens(spec, 0, {}, link, kernels)
        found = _first_batch(DeviceFeed(link, transfer, DeviceWaits()), spec)
        for name in FIELDS:
            if not torch.equal(found[name].cpu(), expected[name]):
                raise UnusableKernels(f"it gave wrong {name}")
    tokens, starts = ResidentCorpora(spec, link).tokens, torch.tensor([9, 300], device=link.device)
    out = starts.new_empty(2, 300)
    source = (tokens.data_ptr(), spec.token_bytes, corpus.num_tokens)
    kernels.gather(*source, starts.data_ptr(), 2, 300, out.data_ptr(), link.index, stream)
    if out.tolist() != [corpus.tokens(start, start + 300).tolist() for start in (9, 300)]:
        raise UnusableKernels("it gathered wrong rows")


def _first_batch(feed: Feed, spec: BatchSpec) -> Batch:
    size = len(spec.cuts[0])
    steps = _C.Steps(size, spec.batch_size, _C.Remainder.fill, (0, 0, 0))
    try:
        return feed.start(_C.Schedule(make_order(size, "feistel", 0), steps, 0, 1))()
    finally:
        feed.stop()
