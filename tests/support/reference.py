"""The documented behaviour in plain Python, a token at a time, sharing no code with the package."""

import copy
import hashlib
from itertools import pairwise

MASK = 2**64 - 1
FIELDS = (
    *("input_ids", "targets", "labels", "attention_mask", "lengths", "position_ids"),
    *("document_ids", "cu_seqlens", "max_seqlen", "row_ids", "source_ids", "prompt_lengths"),
    *("loss_mask", "num_targets", "step_targets"),
)


def splitmix(x):
    x = (x + 0x9E3779B97F4A7C15) & MASK
    x = ((x ^ x >> 30) * 0xBF58476D1CE4E5B9) & MASK
    x = ((x ^ x >> 27) * 0x94D049BB133111EB) & MASK
    return x ^ x >> 31


def derive(key, *values):
    for value in values:
        key = splitmix(splitmix(key) ^ value)
    return key


def shuffled_row(size, seed, epoch, position, source=0):
    return permuted(size, derive(seed & MASK, source, epoch), position)


def permuted(size, key, position):
    bits = max(6, (size - 1).bit_length())
    lows, highs = 2 ** (bits // 2), 2 ** (bits - bits // 2)
    while True:
        high, low = divmod(position, lows)
        for turn in range(0, 8, 2):
            high = (high + splitmix(low ^ derive(key, turn))) % highs
            low = (low + splitmix(high ^ derive(key, turn + 1))) % lows
        position = high * lows + low
        if position < size:
            return position


def prompt_length(seed, epoch, row, length, shortest, longest, min_completion):
    random = derive(seed, 0, epoch, int.from_bytes(b"prompt", "big"), row)
    drawn = shortest + (random * (longest - shortest + 1) >> 64)
    return max(0, min(drawn, length - min_completion))


# A row is (cells, following): each cell is (token, its document's name), and `following` is the
# cell after the row, if that is its last target. The token None is padding within a document.


def cells_of(document, name):
    return [(token, name) for token in document]


def split_at(tokens, eos_id, eos_first):
    documents = [[]]
    for token in tokens:
        if token == eos_id and eos_first:
            documents.append([])
        documents[-1].append(token)
        if token == eos_id and not eos_first:
            documents.append([])
    return [document for document in documents if document]


def windows(files, length, across_files=False):
    streams = [
        [cell for d, document in enumerate(documents) for cell in cells_of(document, (f, d))]
        for f, documents in enumerate(files)
    ]
    if across_files:
        streams = [[cell for stream in streams for cell in stream]]
    return [
        (stream[end - length : end], stream[end] if end < len(stream) else None)
        for stream in streams
        for end in range(length, len(stream) + 1, length)
    ]


def padded(documents, length, eos_id=None, overflow="truncate", min_length=0):
    rows = []
    for document in documents:
        if len(document) < min_length:
            continue
        if len(document) <= length:
            rows.append(document)
        elif overflow == "split":
            rows += [document[i : i + length] for i in range(0, len(document), length)]
        else:
            rows.append(
                [*document[: length - 1], eos_id] if document[-1] == eos_id else document[:length]
            )
    return [(cells_of(row, 0), None) for row in rows]


def packed(documents, length, pad_to_multiple=1, max_documents=None):
    rows, rests = [], []
    for number, document in enumerate(documents):
        whole = len(document) // length * length
        rows += [cells_of(document[i : i + length], number) for i in range(0, whole, length)]
        rests.append(
            cells_of(document[whole:] + [None] * (-len(document) % pad_to_multiple), number)
        )
    bins = []
    for time, rest in enumerate(sorted(filter(None, rests), key=len, reverse=True)):
        fitting = [
            bin_
            for bin_ in bins
            if len(bin_["cells"]) + len(rest) <= length
            and len({name for _, name in bin_["cells"]}) != max_documents
        ]
        if not fitting:
            bins.append({"cells": [], "time": time})
        chosen = max(fitting or bins[-1:], key=lambda bin_: (len(bin_["cells"]), bin_["time"]))
        chosen.update(cells=chosen["cells"] + rest, time=time)
    rows += [sorted(bin_["cells"], key=lambda cell: cell[1]) for bin_ in bins]
    return [(row, None) for row in rows]


def batch(rows, ids, width, pad_id, mask_boundaries=False, prompts=None, mask_prompt=False):
    """Every field, for the rows numbered `ids`; -1 is a filler."""
    out = {name: [] for name in FIELDS}
    starts, document = [], -1
    for number, (row_id, prompt) in enumerate(zip(ids, prompts or [0] * len(ids), strict=True)):
        cells, following = rows[row_id] if row_id >= 0 else ([], None)
        labels, positions, documents = [], [], []
        for i, (token, name) in enumerate(cells):
            is_first = i == 0 or name != cells[i - 1][1]
            if is_first:
                starts.append(number * width + i)
                document += 1
            positions.append(0 if is_first else positions[-1] + 1)
            documents.append(-1 if token is None else document)
            hidden = (mask_boundaries and is_first) or (mask_prompt and i < prompt)
            hidden = hidden or token is None or (i and cells[i - 1][0] is None)
            labels.append(-100 if hidden else token)
        last_target = -100
        if following and not (mask_boundaries and following[1] != cells[-1][1]):
            last_target = following[0]
        padding = width - len(cells)
        if padding:
            starts.append(number * width + len(cells))
        tokens = [token for token, _ in cells] + [None] * padding
        out["input_ids"].append([pad_id if token is None else token for token in tokens])
        out["labels"].append(labels + [-100] * padding)
        out["targets"].append(([*labels, last_target] + [-100] * padding)[1:])
        out["attention_mask"].append([token is not None for token in tokens])
        out["position_ids"].append(positions + list(range(padding)))
        out["document_ids"].append(documents + [-1] * padding)
        out["lengths"].append(width - tokens.count(None))
        out["row_ids"].append(row_id)
        out["source_ids"].append(0 if row_id >= 0 else -1)
        out["prompt_lengths"].append(prompt)
    out["loss_mask"] = [[target != -100 for target in row] for row in out["targets"]]
    out["num_targets"] = out["step_targets"] = sum(map(sum, out["loss_mask"]))
    out["cu_seqlens"] = [*starts, len(ids) * width]
    out["max_seqlen"] = max(end - start for start, end in pairwise(out["cu_seqlens"]))
    return out


def masked_and_excluded(batch, untrained, excluded, pad_id):
    """Takes every field of a batch of a corpus whose ids all differ, and gives what they become.

    `untrained` has the ids whose flag is not set, and `excluded` those of excluded documents.
    """
    out, left_out = copy.deepcopy(batch), untrained | excluded
    gone = set()
    for r, ids in enumerate(batch["input_ids"]):
        for j, token in enumerate(ids):
            if token in excluded:
                out["input_ids"][r][j], out["attention_mask"][r][j] = pad_id, False
                gone.add(batch["document_ids"][r][j])
            if token in left_out or (j and ids[j - 1] in excluded):
                out["labels"][r][j] = -100
            if token in excluded or batch["targets"][r][j] in left_out:
                out["targets"][r][j] = -100
    numbers = sorted({number for row in batch["document_ids"] for number in row} - gone - {-1})
    out["document_ids"] = [
        [numbers.index(n) if n in numbers else -1 for n in row] for row in batch["document_ids"]
    ]
    out["lengths"] = list(map(sum, out["attention_mask"]))
    out["prompt_lengths"] = list(map(min, batch["prompt_lengths"], out["lengths"]))
    out["loss_mask"] = [[target != -100 for target in row] for row in out["targets"]]
    out["num_targets"] = out["step_targets"] = sum(map(sum, out["loss_mask"]))
    return out


def dealt_to(weights, position):
    """Which weight gets `position`."""
    if len(weights) == 1:
        return 0
    middle, total = len(weights) // 2, sum(weights)
    left = [(p * sum(weights[:middle]) + total // 2) // total for p in (position, position + 1)]
    if left[1] > left[0]:
        return dealt_to(weights[:middle], left[0])
    return middle + dealt_to(weights[middle:], position - left[0])


def source_key(name):
    return int.from_bytes(hashlib.sha256(name.encode()).digest()[:8], "little")


def source_row(name, size, seed, draw):
    return shuffled_row(size, seed, *divmod(draw, size), source=source_key(name))
