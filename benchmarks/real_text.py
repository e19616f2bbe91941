"""Writes real, unrepeated text as JSONL, from Debian's documentation packages.

    apt-get download linux-doc-6.1 dict-gcide python3.11-doc perl-doc
    python benchmarks/real_text.py *.deb -o text.jsonl

A document is a file of documentation, or a dictionary entry. Repeats are dropped.
"""

import argparse
import gzip
import json
import re
import subprocess
import tempfile
from collections.abc import Iterator
from html.parser import HTMLParser
from pathlib import Path


class PageText(HTMLParser):
    def __init__(self, page: str) -> None:
        super().__init__()
        self.parts: list[str] = []
        self.feed(page.partition('role="main"')[2].partition(">")[2].partition("<footer")[0])

    def handle_data(self, data: str) -> None:
        self.parts.append(data)


def documents(root: Path) -> Iterator[str]:
    for path in sorted(root.rglob("*")):
        if path.is_symlink() or not path.is_file():
            continue
        if path.name == "gcide.dict.dz":
            dictionary = gzip.decompress(path.read_bytes()).decode(errors="replace")
            yield from re.split(r"\n\n(?=\S)", dictionary)
        elif path.suffix == ".gz" and "linux-doc" in str(path):
            content = gzip.decompress(path.read_bytes())
            if b"\0" not in content and ".svg" not in path.name:  # fonts and pictures
                yield content.decode(errors="replace")
        elif path.suffix == ".pod":
            yield path.read_text(errors="replace")
        elif path.name.endswith(".rst.txt") and "linux-doc" not in str(path):
            yield path.read_text()
        elif path.suffix == ".html" and "linux-doc" in str(path):
            # A rendered page repeats its source, which is already taken, except for the reference
            # sections that it pulls in from the kernel's code comments.
            page = path.read_text()
            if "sig sig-object c" in page:
                yield "".join(PageText(page).parts)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("packages", nargs="+", type=Path)
    parser.add_argument("-o", "--output", type=Path, required=True)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as root, options.output.open("w") as output:
        for package in options.packages:
            subprocess.run(["dpkg", "-x", package, root], check=True)
        texts = list(dict.fromkeys(filter(str.strip, documents(Path(root)))))
        output.writelines(json.dumps({"text": text}, ensure_ascii=False) + "\n" for text in texts)
    size = sum(len(text.encode()) for text in texts)
    print(f"{len(texts):,} documents, {size / 1e6:.1f} MB of text")


if __name__ == "__main__":
    main()
