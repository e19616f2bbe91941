"""Stand-ins for a GPU. Nothing that uses them is a GPU run."""

import importlib.util
import random
from collections import deque
from contextlib import nullcontext
from functools import cache, partial

import torch

import torchshards as ts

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

    def __init__(self, lateness=0):
        self.lateness, self.random = lateness, random.Random(0)
        self.in_flight = deque()
        self.sizes, self.waits, self.overwritten = [], 0, 0

    def pinned(self, size):
        return torch.full((size,), 0xAB, dtype=torch.uint8)

    def upload(self, pinned):
        assert pinned.is_contiguous()
        self.sizes.append(len(pinned))
        self.in_flight.append(_LateCopy(self, pinned))
        return self.in_flight[-1].content.clone(), self.in_flight[-1]

    def guard(self):
        return nullcontext()

    waiting_allowed = guard

    def note_use(self, tensor):
        pass

    def stream(self):
        return 0


class _LateCopy:
    def __init__(self, link, source):
        self.link, self.source, self.content = link, source, source.clone()
        self.looks_left = link.random.randint(link.lateness // 2, link.lateness)

    def query(self):
        self.looks_left -= 1
        if self.looks_left < 0:
            self._finish()
        return self not in self.link.in_flight

    def synchronize(self):
        self.link.waits += 1
        self._finish()

    def _finish(self):
        while self in self.link.in_flight:
            copy = self.link.in_flight.popleft()
            self.link.overwritten += not torch.equal(copy.source, copy.content)


def loader_through(link, kernels, rows, batch_size, resident=False, **options):
    """A Loader that takes the device path, with `link` for its GPU."""
    loader = ts.Loader(rows, batch_size, **options)
    if resident:
        object.__setattr__(loader._spec, "resident", resident)
    loader._destination.make_feed = partial(
        loader._destination.make_device_feed, link=link, kernels=kernels
    )
    return loader
