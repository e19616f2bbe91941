"""Telling training data from held-out data by its name."""

import os
import re
from collections.abc import Sequence

_SPLIT = re.compile(
    r"(?<![a-z])(train|val|valid|validation|dev|eval|test|held.?out|holdout)(?:ing|set)?(?![a-z])"
)
# In dev-docs or dev_blog, the word is the topic. In dev_data, it is a split.
_DEV_AS_TOPIC = re.compile(
    r"dev(?=[ _-](?!data|set|split|text|part|shard|chunk|token|ids)[a-z]{2})"
)
_CAMEL_CASE_BOUNDARY = re.compile(r"(?<=[a-z])(?=[A-Z])")


def _below_common_folder(files: Sequence[object]) -> list[str]:
    paths = [str(file) for file in files]
    common = os.path.commonprefix(paths).rfind("/") + 1  # noqa: RUF071 (they may be URLs)
    return [path[common:] for path in paths]


def stated_splits(files: Sequence[object]) -> list[str | None]:
    """The split that each file's name or folder states, if it states one."""
    return [[None, *_SPLIT.findall(name.lower())][-1] for name in _below_common_folder(files)]


def two_splits(files: Sequence[object]) -> str:
    """Names two files of different splits, for a message. It is empty if there is only one split.

    A file's split is the last split word in its path below the common folder, so
    train_data/val.bin is validation data.
    """
    names = _below_common_folder(files)[::-1]
    states_train = any("train" in _SPLIT.findall(name.lower()) for name in names)

    def words_in(name: str) -> list[str]:
        return _SPLIT.findall(name.lower() if states_train else _DEV_AS_TOPIC.sub("", name.lower()))

    # Files that state no split count as training data, but one that says so is the better example.
    names.sort(key=lambda name: bool(words_in(name)))
    splits = {["train", *words_in(name)][-1]: name for name in names}
    if len(splits) == 1:
        # Try camel case, as in dataTrain. A random name can spell one such word by chance, so
        # both files must state their split.
        parted = {
            name: _SPLIT.findall(_CAMEL_CASE_BOUNDARY.sub("_", name).lower()) for name in names
        }
        splits = {found[-1]: name for name, found in parted.items() if found}
        splits = splits if "train" in splits else {}
    if len(splits) < 2:
        return ""
    train_first = sorted(splits, key=lambda split: (split != "train", splits[split]))
    return ", ".join(sorted(splits[split] for split in train_first[:2]))
