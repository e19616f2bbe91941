"""The order of shuffled documents in plain Python, which lays out whole epochs as lists."""

from fractions import Fraction
from itertools import groupby, zip_longest

from support.reference import derive, permuted, splitmix


def below(limit, random):
    return random * limit >> 64


def odd_at_least(a, b):
    return next(n for n in range(1, a + 2, 2) if n * b >= a)


def odd_at_most(a, b):
    return max(range(1, a // b + 1, 2))


def lanes_of(tokens, key, least_strip_tokens):
    """Each lane is two lists of positions in the corpus."""
    most_lanes = tokens // (2 * least_strip_tokens)
    if most_lanes < 4:
        return [(list(range(tokens)), [])]
    blocks = odd_at_least(odd_at_least(most_lanes, 63), 31)
    in_block = odd_at_most(odd_at_least(most_lanes, 63), blocks)
    regions = 2 * odd_at_most(most_lanes, blocks * in_block)
    size = tokens // (regions * blocks * in_block)
    offset = below(tokens, derive(key, 2 << 8))
    positions = [*range(offset, tokens), *range(offset)]
    strips = chunks(positions, size)
    ordered = []
    for turn in range(regions):
        region = permuted(regions, derive(key, 3 << 8), turn)
        its_blocks = chunks(chunks(strips, blocks * in_block)[region], in_block)
        numbers = [permuted(blocks, derive(key, 4 << 8, region), n) for n in range(blocks)]
        ordered.append([strip for number in numbers for strip in its_blocks[number]])
    lanes = [lane for pair in chunks(ordered, 2) for lane in zip(*pair, strict=True)]
    return lanes + [(rest, []) for rest in chunks(positions[len(lanes) * 2 * size :], 2 * size)]


def chunks(items, size):
    return [items[start : start + size] for start in range(0, len(items), size)]


def epoch_of(owners, key, least_strip_tokens):
    """The epoch's positions in the corpus, each with a name for its part of a document.

    `owners` has the number of each token's document.
    """
    parts = []
    for number, lane in enumerate(lanes_of(len(owners), key, least_strip_tokens)):
        turns = []
        for side, strip in enumerate(lane):
            # A strip that wraps round the corpus's end may start and end in the same document.
            runs = groupby(strip, lambda at, strip=strip: (owners[at], at < strip[0]))
            shuffled = [list(run) for _, run in runs]
            side_key = derive(key, int.from_bytes(b"doc", "big"), number, side)
            for i in range(1, len(shuffled)):
                j = below(i + 1, splitmix(side_key + i))
                shuffled[i], shuffled[j] = shuffled[j], shuffled[i]
            turns += [(Fraction(2 * i + 1, len(shuffled)), side, p) for i, p in enumerate(shuffled)]
        parts += [part for _, _, part in sorted(turns)]
    laid_out = [(position, name) for name, part in enumerate(parts) for position in part]
    first = below(len(owners), derive(key, 1 << 8))
    return laid_out[first:] + laid_out[:first]


def by_turns(rows, bits):
    if bits == 0 or len(rows) < 2:
        return rows
    middle = (len(rows) + 1) // 2
    halves = by_turns(rows[:middle], bits - 1), by_turns(rows[middle:], bits - 1)
    return [row for pair in zip_longest(*halves) for row in pair if row]


class ShuffledDocuments:
    """One source, which gives a row at a time. Rows have the form that `reference.batch` takes."""

    def __init__(self, documents, seed, source=0, strip_tokens=2**20, track_bits=10, fixed=False):
        self.tokens = [token for document in documents for token in document]
        self.owners = [number for number, document in enumerate(documents) for _ in document]
        self.key_of = lambda epoch: derive(seed, source, 0 if fixed else epoch)
        self.strip_tokens, self.track_bits = strip_tokens, track_bits
        self.epoch, self.length = -1, None
        self._start_epoch()

    def _start_epoch(self):
        self.epoch += 1
        self.laid_out = epoch_of(self.owners, self.key_of(self.epoch), self.strip_tokens)
        self.left, self.rows = set(range(len(self.tokens))), None

    def set_length(self, length):
        if length != self.length:
            self.length, self.rows = length, None

    @property
    def rows_left(self):
        return len(self.left) // self.length

    def draw(self):
        """The next row's number, and the row."""
        if not self.rows_left:
            self._start_epoch()
        if self.rows is None:
            whole = chunks(sorted(self.left), self.length)[: self.rows_left]
            self.rows = by_turns(whole, self.track_bits)
        number, places = len(self.tokens) // self.length - self.rows_left, self.rows.pop(0)
        self.left -= set(places)
        cells, run = [], 0
        for before, place in zip([None, *places], [*places, places[-1] + 1], strict=True):
            run += before != place - 1  # A jump starts a new segment, even in the same document.
            position, name = self.laid_out[place % len(self.tokens)]
            if cells and cells[-1][1] == (name, run) and position != cells[-1][2] + 1:
                run += 1  # The corpus is one document, and has wrapped round.
            cells.append((self.tokens[position], (name, run), position))
        if not self.rows_left:
            self._start_epoch()
        return number, ([cell[:2] for cell in cells[:-1]], cells[-1][:2])
