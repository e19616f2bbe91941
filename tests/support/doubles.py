"""Stand-ins for a GPU under the CPU build of torch. Nothing that uses them is a GPU run."""

import importlib.util
import random
from collections import deque
from contextlib import nullcontext
from functools import cache, partial
from types import SimpleNamespace

import torch

import torchshards as ts
from torchshards.loading.device_feed import DeviceFeed
from torchshards.source import Target

from support import build_native


@cache
def host_kernels():
    """torchshards._cuda, compiled so that its kernels run on the host."""
    spec = importlib.util.spec_from_file_location("_cuda", build_native("_cuda.so"))
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


class LateLink:
    """Copies that finish, in order, up to `lateness` looks after they were started.

    A real copy may read its source at any moment until then, so the source must not have changed.
    """

    device, index = torch.device("cpu"), 0
    stream = SimpleNamespace(cuda_stream=0)

    def __init__(self, lateness=0):
        self.lateness, self.random = lateness, random.Random(0)
        self.in_flight = deque()  # of each copy, its source and what that held
        self.sizes, self.pinned_sizes, self.waits, self.overwritten = [], [], 0, 0

    def pinned(self, size):
        self.pinned_sizes.append(size)
        return torch.full((size,), 0xAB, dtype=torch.uint8)

    def upload(self, pinned, out=None):
        assert pinned.is_contiguous()
        self.sizes.append(pinned.nbytes)
        source = pinned.view(-1).view(torch.uint8)  # as floats, a NaN would differ from itself
        self.in_flight.append((source, source.clone()))
        return pinned.clone() if out is None else out.copy_(pinned)

    def finish_copies(self, count):
        """Until `count` have finished since the start."""
        while len(self.sizes) - len(self.in_flight) < count:
            self.overwritten += not torch.equal(*self.in_flight.popleft())

    def event(self):
        return _LateEvent(self)

    def is_capturing(self):
        return False

    def current_stream(self):
        return self.stream

    def setting_up(self):
        return nullcontext(self.stream)


class _LateEvent:
    def __init__(self, link):
        self.link = link

    def record(self, stream):
        self.copies_before = len(self.link.sizes)
        self.looks_left = self.link.random.randint(self.link.lateness // 2, self.link.lateness)

    def query(self):
        self.looks_left -= 1
        if self.looks_left < 0:
            self.link.finish_copies(self.copies_before)
        return len(self.link.sizes) - len(self.link.in_flight) >= self.copies_before

    def synchronize(self):
        self.link.waits += 1
        self.link.finish_copies(self.copies_before)


def loader_through(link, kernels, rows, batch_size, resident=False, **options):
    """A Loader that takes the device path, with `link` for its GPU."""
    loader = ts.Loader(rows, batch_size, resident=resident, **options)
    target = Target(link.device, link.stream, lambda: kernels, options.get("out") or {})
    feeds = loader._driver.feeds
    feeds.make_feed = partial(
        DeviceFeed, threads=loader.threads, link=link, target=target, waits=feeds.waits
    )
    return loader
