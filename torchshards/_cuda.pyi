from collections.abc import Sequence

def expand(
    tokens: int,
    rows: int,
    spans: int,
    segment_starts: int,
    flags: int,
    token_bytes: int,
    num_rows: int,
    width: int,
    num_segments: int,
    outputs: Sequence[int],
    device: int,
    stream: int,
    /,
) -> None: ...
def gather(
    tokens: int,
    token_bytes: int,
    num_tokens: int,
    starts: int,
    num_rows: int,
    length: int,
    out: int,
    device: int,
    stream: int,
    /,
) -> None: ...
def launches() -> int: ...
def runtime_version() -> int: ...
