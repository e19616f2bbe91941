"""Which loaders are compared, and which release of each."""

from dataclasses import dataclass
from typing import Literal

# A "pipeline" is a library with no reader for token files: the NumPy reads inside it are ours.
Kind = Literal["ours", "limit", "script", "pipeline", "reader"]


@dataclass(frozen=True)
class Peer:
    title: str
    module: str
    kind: Kind
    pin: str | None = None  # None runs in the caller's environment
    add: tuple[str, ...] = ()  # imported by the peer, but not among its requirements
    omit: tuple[str, ...] = ()  # prefixes of requirements that the benchmarks never import


PEERS = {
    "bare": Peer("bare C++ loop", "bare", "limit"),
    "torchshards": Peer("torchshards", "ours", "ours"),
    "numpy": Peer("vectorised NumPy", "vectorised", "script"),
    "memmap": Peer("memmap Dataset", "memmap_dataset", "script"),
    "get_batch": Peer("nanoGPT-style get_batch", "get_batch", "script"),
    "torchdata": Peer("torchdata", "torchdata", "pipeline", "torchdata==0.11.0"),
    "grain": Peer("Grain", "grain", "pipeline", "grain==0.2.19"),
    "datatrove": Peer(
        "datatrove", "datatrove", "reader", "datatrove==0.10.1", add=("tokenizers<1",)
    ),
    "litdata": Peer("litdata", "litdata", "reader", "litdata==0.2.76", add=("packaging",)),
    "datasets": Peer("HF datasets", "datasets", "reader", "datasets==5.2.0"),
    "megatron": Peer("Megatron GPTDataset", "megatron", "reader", "megatron-core==0.16.1"),
    "olmo": Peer("OLMo-core", "olmo", "reader", "ai2-olmo-core==3.0.0"),
    "mosaic": Peer(
        "Mosaic Streaming",
        "mosaic",
        "reader",
        "mosaicml-streaming==0.13.0",
        add=("pillow",),
        omit=("azure", "google-cloud", "matplotlib", "oci", "paramiko"),
    ),
}
