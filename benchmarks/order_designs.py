"""Compares designs for the order of shuffled documents, on a NumPy model that reads no tokens.

python benchmarks/order_designs.py

The design in use is marked. benchmarks/shuffled_documents.py measures the real thing.
"""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

STEP_ROWS, SHARE, PIECE_TOKENS = 1024, 0.1, 2**22
Numbers = NDArray[np.int64]


@dataclass(frozen=True)
class Design:
    strip_bits: int
    strips_in_lane: int
    tracks: int
    alternating: bool = False  # whether a lane's documents come from its strips by turns
    groups: int | None = None  # of regions that share lanes; None permutes all strips at once
    block: int = 1  # how many consecutive strips of a region stay together

    def lanes(self, tokens: int, random: np.random.Generator) -> Numbers:
        """The numbers of each lane's strips."""
        count = (tokens >> self.strip_bits) // self.strips_in_lane
        if self.groups is None:
            return random.permutation(count * self.strips_in_lane).reshape(count, -1)
        blocks = -(-count // (self.groups * self.block))
        in_block = -(-count // (self.groups * blocks))
        regions = count // (blocks * in_block) * self.strips_in_lane
        strips = np.arange(regions * blocks * in_block).reshape(regions, blocks, in_block)
        shuffled = np.array([random.permutation(region) for region in random.permutation(strips)])
        grouped = shuffled.reshape(-1, self.strips_in_lane, blocks * in_block)
        return grouped.transpose(0, 2, 1).reshape(-1, self.strips_in_lane)


IN_USE = Design(20, 2, 1024, alternating=True, groups=63, block=31)
DESIGNS = [
    Design(18, 4, 1024),
    Design(19, 2, 1024),
    Design(20, 1, 1024),
    Design(20, 2, 256),
    Design(20, 2, 512),
    Design(20, 2, 1024),
    Design(20, 4, 1024),
    Design(20, 2, 1024, alternating=True),
    Design(20, 2, 1024, alternating=True, groups=63),
    IN_USE,
]


def epoch_of(design: Design, ends: Numbers, random: np.random.Generator) -> tuple[Numbers, Numbers]:
    """The document and the length of each part of an epoch, in order."""
    tokens = int(ends[-1])
    lanes = design.lanes(tokens, random)
    edges = np.arange(lanes.size + 1) * tokens // lanes.size
    offset = random.integers(tokens)
    starts = np.union1d(edges[:-1], (ends - offset) % tokens)
    documents = np.searchsorted(ends, (starts + offset) % tokens, "right")
    first_part = np.searchsorted(starts, edges)
    order = []
    for lane in lanes:
        parts = [random.permutation(np.arange(*first_part[s : s + 2])) for s in lane]
        evenly = np.concatenate([(np.arange(len(p)) + 0.5) / len(p) for p in parts])
        turns = evenly if design.alternating else random.random(len(evenly))
        order.append(np.concatenate(parts)[np.argsort(turns, kind="stable")])
    served = np.concatenate(order)
    return documents[served], np.diff(starts, append=tokens)[served]


def document_ends(mean: int, count: int, random: np.random.Generator) -> Numbers:
    return np.cumsum(1 + random.lognormal(np.log(mean) - 0.5, 1, count).astype(np.int64))


def neighbours_kept(design: Design, mean: int) -> float:
    """The share of adjacent documents that are adjacent in the next epoch too, either way round."""
    random = np.random.default_rng(0)
    ends = document_ends(mean, max(20_000, 10**8 // mean), random)
    pairs = []
    for _ in range(2):
        documents, _ = epoch_of(design, ends, random)
        low, high = np.sort([documents[:-1], documents[1:]], axis=0)
        pairs.append((low * len(ends) + high)[low != high])
    return float(np.isin(*pairs).mean())


def cuts_over_windows(design: Design, length: int) -> float:
    random = np.random.default_rng(0)
    ends = document_ends(700, 400_000, random)
    _, lengths = epoch_of(design, ends, random)
    row_ends = np.arange(length, ends[-1], length)
    ours = len(lengths) - len(ends) + (~np.isin(row_ends, np.cumsum(lengths))).sum()
    return float(ours / (~np.isin(row_ends, ends)).sum())


def share_errors(design: Design) -> tuple[float, float]:
    """Over a true shuffle's error in one step: that of a step, and that which lasts for a lane.

    The corpus has 10^11 tokens, sorted by kind. Documents are longer than a track reads in one
    step, which is the worst case.
    """
    random, in_step, lasting = np.random.default_rng(0), [], []
    for _ in range(20):
        lanes = design.lanes(10**11, random)
        is_of_kind = (lanes / lanes.size + random.random()) % 1 < SHARE
        for start in random.random(50):
            places = (np.arange(design.tracks) / design.tracks + start) % 1
            live = is_of_kind[(places * len(lanes)).astype(int)]
            lasting.append(live.mean() - SHARE)
            in_step.append(random.permuted(live, axis=1)[:, 0].mean() - SHARE)
    true = np.sqrt(SHARE * (1 - SHARE) / STEP_ROWS)
    return tuple(float(np.sqrt(np.mean(np.square(e))) / true) for e in (in_step, lasting))


def fetched_over_used(design: Design) -> float:
    """If 8 MiB pieces of uint16 are fetched whole, and kept only while a strip is in them."""
    random = np.random.default_rng(0)
    lanes = design.lanes(10**11, random)
    starts = (lanes << design.strip_bits) + random.integers(PIECE_TOKENS)
    first, last = starts // PIECE_TOKENS, (starts + (1 << design.strip_bits) - 1) // PIECE_TOKENS
    is_kept = (first[1:] >= first[:-1]) & (first[1:] <= last[:-1])
    pieces = (last - first + 1).sum() - is_kept.sum()
    return float(pieces * PIECE_TOKENS / (lanes.size << design.strip_bits))


def main() -> None:
    means = (700, 20_000, 200_000)
    columns = ["strip", "in lane", "tracks", "by turns", "groups", "block", "live G", "fetched"]
    columns += ["cuts 4k", "128k", "step", "lasting", *(f"kept {mean}" for mean in means)]
    print("".join(f"{column:>12}" for column in columns))
    for design in DESIGNS:
        live = design.tracks * design.strips_in_lane << design.strip_bits
        cells = [f"2^{design.strip_bits}", design.strips_in_lane, design.tracks]
        cells += [str(design.alternating), str(design.groups), design.block, f"{live / 1e9:.1f}"]
        cells += [f"{fetched_over_used(design):.2f}"]
        cells += [f"{cuts_over_windows(design, length):.3f}" for length in (4096, 131072)]
        cells += [f"{error:.2f}" for error in share_errors(design)]
        cells += [f"{neighbours_kept(design, mean):.2%}" for mean in means]
        print("".join(f"{cell:>12}" for cell in cells), "in use" * (design == IN_USE), flush=True)


if __name__ == "__main__":
    main()
