"""Runs one round: changes a seed's files, reads them, and puts them back."""

import os
import socket
import tempfile
from collections.abc import Callable
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import cached_property
from itertools import count
from pathlib import Path
from random import Random
from unittest import mock

import torchshards as ts

from fuzz.mutations import mutated
from support import no_warnings_shown, snapshot

_SECONDS = count(10**9)


@dataclass
class Seed:
    """Valid files in `folder`, and a function that reads them in full."""

    folder: Path
    read: Callable
    reseal: Callable | None = None
    mutate: Callable = mutated

    @cached_property
    def files(self):
        found = sorted(snapshot(self.folder).items())
        return {name: data for name, data in found if not name.endswith(".lock")}


class Offline(BaseException):
    """An input named a host. This is no Exception, so that no retry loop waits for the network."""


@contextmanager
def confined(folder):
    """A changed file may name a URL or a model. Caches go in `folder`, and nothing connects."""
    variables = {"HF_HUB_OFFLINE": "1", "AWS_EC2_METADATA_DISABLED": "true"}
    variables |= {"TORCHSHARDS_CACHE": str(folder / "cache"), "TMPDIR": str(folder)}
    # The hub's library reads its variable only once, so it must not be first imported in here.
    import huggingface_hub.constants

    with ExitStack() as stack:
        for patch in (
            mock.patch.dict(os.environ, variables),
            mock.patch.object(huggingface_hub.constants, "HF_HUB_OFFLINE", True),
            mock.patch.object(tempfile, "tempdir", str(folder)),
            mock.patch.object(socket, "getaddrinfo", side_effect=Offline),
            mock.patch.object(socket.socket, "connect", side_effect=Offline),
            mock.patch.object(socket.socket, "connect_ex", side_effect=Offline),
            no_warnings_shown(),
        ):
            stack.enter_context(patch)
        yield


def changed_files(seeds, number):
    """The seed of round `number`, and the new content of its files that change."""
    random, seed = Random(number), seeds[number % len(seeds)]
    names = list(seed.files)
    # An ending is chosen first, so that many shards do not crowd out their one index.
    ending = random.choice(sorted({Path(name).suffix for name in names}))
    name = random.choice([name for name in names if Path(name).suffix == ending])
    after = seed.files | {name: seed.mutate(name, seed.files[name], random)}
    if seed.reseal and random.random() < 0.9:
        seed.reseal(seed.files, after)
    return seed, {name: data for name, data in after.items() if data != seed.files[name]}


def is_accepted(seeds, number):
    """Whether round `number` gives a result, and not a DataError. Any other error is a fault."""
    seed, changed = changed_files(seeds, number)
    _write(seed.folder, changed)
    try:
        seed.read()
    except (ts.DataError, Offline):
        return False
    finally:
        _write(seed.folder, {name: seed.files[name] for name in changed})
    return True


def _write(folder, files):
    for name, data in files.items():
        # A new file leaves earlier mappings whole, and a new time outdates what was cached of it.
        (folder / name).unlink()
        (folder / name).write_bytes(data)
        os.utime(folder / name, (next(_SECONDS),) * 2)
