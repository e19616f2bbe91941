"""Writes the files that the manual's samples use, from two dictionaries in the public domain.

    python examples/sample_data.py [FOLDER]

web/0.jsonl.zst   the Jargon File: text, url, and meta.score, the number of entries that link to it
text.jsonl        the same, not compressed
books.jsonl       the Devil's Dictionary: text and url
chat.jsonl        messages: 400 short entries of the Jargon File, as answers to fixed questions
data/web          the Jargon File, prepared with GPT-2's tokenizer
train.bin         its ids as bare uint16, as nanoGPT writes them
"""

import json
import lzma
import re
import sys
from collections import Counter
from pathlib import Path
from typing import Any
from urllib.parse import quote

import torchshards as ts

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

LINK = re.compile(r"\{\s*([^{}]+?)\s*\}")  # The Jargon File puts cross-references in braces.


def entries_of(name: str) -> list[dict[str, str]]:
    with lzma.open(
        Path(__file__).parent / f"data/{name}.jsonl.xz", "rt", encoding="utf-8"
    ) as lines:
        entries = list(map(json.loads, lines))
    return [
        entry | {"url": f"dict://dict.org/d:{quote(entry['word'])}:{name}"} for entry in entries
    ]


def write_jsonl(path: Path, records: list[dict[str, Any]]) -> None:
    path.write_text("".join(json.dumps(record) + "\n" for record in records))


def conversation_about(entries: list[dict[str, str]]) -> dict[str, Any]:
    messages = []
    for entry in entries:
        answer = LINK.sub(r"\1", entry["text"].partition("\n\n")[2])
        messages.append({"role": "user", "content": f'What does "{entry["word"]}" mean?'})
        messages.append({"role": "assistant", "content": answer})
    return {"messages": messages}


def main(folder: Path) -> None:
    jargon = entries_of("jargon")
    links = Counter(word.lower() for entry in jargon for word in set(LINK.findall(entry["text"])))
    pages = [
        {"text": LINK.sub(r"\1", e["text"]), "url": e["url"], "meta": {"score": links[e["word"]]}}
        for e in jargon
    ]
    short = [e for e in jargon if 40 < len(e["text"].partition("\n\n")[2]) < 300][:400]
    (folder / "web").mkdir(parents=True, exist_ok=True)
    write_jsonl(folder / "text.jsonl", pages)
    write_jsonl(
        folder / "books.jsonl", [{"text": e["text"], "url": e["url"]} for e in entries_of("devil")]
    )
    write_jsonl(
        folder / "chat.jsonl", [conversation_about(short[n : n + 2]) for n in range(0, 400, 2)]
    )
    (folder / "web/0.jsonl.zst").write_bytes(zstd.compress((folder / "text.jsonl").read_bytes()))
    corpus = ts.prepare(folder / "web/0.jsonl.zst", folder / "data/web", "gpt2")
    corpus.tokens().numpy().astype("uint16").tofile(folder / "train.bin")
    print(corpus)


if __name__ == "__main__":
    main(Path(sys.argv[1] if len(sys.argv) > 1 else "."))
