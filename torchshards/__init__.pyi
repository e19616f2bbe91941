# The one list of public names. Type checkers read it, and so does __init__.py.
from .common.errors import DataError as DataError
from .common.headers import include_paths as include_paths
from .dataset import ArrayRows as ArrayRows
from .loading.attention import block_mask as block_mask
from .loading.attention import document_mask_mod as document_mask_mod
from .loading.attention import padding_free_kwargs as padding_free_kwargs
from .loading.attention import varlen_kwargs as varlen_kwargs
from .loading.evaluation import EvalLoader as EvalLoader
from .loading.filling import fill_cache as fill_cache
from .loading.loader import Loader as Loader
from .loading.mix import Mix as Mix
from .loading.ops import gather as gather
from .loading.samples import Samples as Samples
from .order.batch_sampler import BatchSampler as BatchSampler
from .records.cache import RecordCache as RecordCache
from .series.dataset import Series as Series
from .series.dataset import open_series as open_series
from .series.writer import write_series as write_series
from .text.prepare.functions import from_texts as from_texts
from .text.prepare.functions import prepare as prepare
from .text.streaming.mix import StreamMix as StreamMix
from .text.streaming.stream import TextStream as TextStream
from .text.streaming.stream import stream as stream
from .text.tokenizers.compact import CompactVocabulary as CompactVocabulary
from .text.tokenizers.load import load_tokenizer as load_tokenizer
from .text.tokenizers.tokenizer import Tokenizer as Tokenizer
from .text.vocabulary import build_vocabulary as build_vocabulary
from .tokens.corpus import Corpus as Corpus
from .tokens.corpus import from_tokens as from_tokens
from .tokens.formats.base import Description as Description
from .tokens.formats.base import TokenFile as TokenFile
from .tokens.opening import open as open
from .tokens.rows import Rows as Rows

__version__: str
