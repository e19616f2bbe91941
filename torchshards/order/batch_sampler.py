"""A Loader's order, for a plain DataLoader."""

from collections.abc import Iterator
from itertools import count

from torchshards.common import arguments
from torchshards.order.shuffles import Shuffle, ShuffleArgument


class BatchSampler:
    """Endless batches of indices, for a plain DataLoader's `batch_sampler`.

    Each epoch is a new permutation of `range(size)`, the same as a Loader's with this seed, and
    its last batch may be short. Every iteration starts at `start_batch`, in constant time.

    Args:
        batch_size: the indices in a batch.
        shuffle: True, False, or "affine" for runs that began with that order.
    """

    def __init__(
        self,
        size: int,
        batch_size: int,
        seed: int = 0,
        start_batch: int = 0,
        shuffle: ShuffleArgument = True,
    ) -> None:
        self.size = arguments.integer("size", size, 1, 2**64 - 1)
        self.batch_size = arguments.integer("batch_size", batch_size, 1)
        self.seed = arguments.seed(seed)
        self.start_batch = arguments.integer("start_batch", start_batch, 0, None)
        if shuffle == "block":
            raise ValueError('shuffle="block" has to know where rows lie, so it needs a Loader')
        self._shuffle = Shuffle.from_arguments(shuffle)

    def __iter__(self) -> Iterator[list[int]]:
        order = self._shuffle.order_of_range(self.size, self.seed)
        batches_per_epoch = -(-self.size // self.batch_size)
        for number in count(self.start_batch):
            epoch, batch = divmod(number, batches_per_epoch)
            first = batch * self.batch_size
            yield order.rows(epoch % 2**64, first, min(self.batch_size, self.size - first)).tolist()
