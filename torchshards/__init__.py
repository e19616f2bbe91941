"""A fast, exactly resumable data loader for pre-training with PyTorch.

The names in `__all__` are the public interface; the modules they come from are not.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from torchshards.arrays import ArrayRows
    from torchshards.attention import (
        block_mask,
        document_mask_mod,
        padding_free_kwargs,
        varlen_kwargs,
    )
    from torchshards.corpus import Corpus, from_tokens
    from torchshards.errors import DataError
    from torchshards.formats.base import Description, TokenFile
    from torchshards.headers import include_paths
    from torchshards.loader import Loader
    from torchshards.mix import Mix
    from torchshards.opening import open
    from torchshards.ops import gather
    from torchshards.order import BatchSampler
    from torchshards.records.cache import RecordCache
    from torchshards.rows import Rows
    from torchshards.samples import Samples
    from torchshards.series.dataset import Series, open_series
    from torchshards.series.writer import write_series
    from torchshards.text.prepare import from_texts, prepare
    from torchshards.text.stream import TextStream, stream
    from torchshards.text.vocabulary import build_vocabulary
    from torchshards.tokenizers import load_tokenizer
    from torchshards.tokenizers.base import Tokenizer
    from torchshards.tokenizers.compact import CompactVocabulary

__version__ = "0.1.0"

__all__ = [
    "ArrayRows",
    "BatchSampler",
    "CompactVocabulary",
    "Corpus",
    "DataError",
    "Description",
    "Loader",
    "Mix",
    "RecordCache",
    "Rows",
    "Samples",
    "Series",
    "TextStream",
    "TokenFile",
    "Tokenizer",
    "block_mask",
    "build_vocabulary",
    "document_mask_mod",
    "from_texts",
    "from_tokens",
    "gather",
    "include_paths",
    "load_tokenizer",
    "open",
    "open_series",
    "padding_free_kwargs",
    "prepare",
    "stream",
    "varlen_kwargs",
    "write_series",
]

# Imported on first use: torch takes seconds to import, and most commands need no tensors.
_MODULES = {
    "arrays": ("ArrayRows",),
    "attention": ("block_mask", "document_mask_mod", "padding_free_kwargs", "varlen_kwargs"),
    "corpus": ("Corpus", "from_tokens"),
    "formats.base": ("Description", "TokenFile"),
    "opening": ("open",),
    "errors": ("DataError",),
    "headers": ("include_paths",),
    "loader": ("Loader",),
    "mix": ("Mix",),
    "ops": ("gather",),
    "order": ("BatchSampler",),
    "records.cache": ("RecordCache",),
    "rows": ("Rows",),
    "samples": ("Samples",),
    "series.dataset": ("Series", "open_series"),
    "series.writer": ("write_series",),
    "text.prepare": ("from_texts", "prepare"),
    "text.stream": ("TextStream", "stream"),
    "text.vocabulary": ("build_vocabulary",),
    "tokenizers": ("load_tokenizer",),
    "tokenizers.base": ("Tokenizer",),
    "tokenizers.compact": ("CompactVocabulary",),
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        for module, names in _MODULES.items():
            if name in names:
                globals()[name] = getattr(import_module(f"{__name__}.{module}"), name)
                return globals()[name]
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
