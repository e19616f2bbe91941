"""TinyStories -> a 4,096-id vocabulary -> padded train and validation loaders.

    python examples/tinystories.py data/stories [--train FILE --validation FILE]

Without files it downloads TinyStories (Eldan and Li, 2023), about 2 GB, from Hugging Face.
"""

import argparse
from pathlib import Path

import torchshards as ts

URL = "https://huggingface.co/datasets/roneneldan/TinyStories/resolve/main"
STORIES = {"marker": "<|endoftext|>", "collapse_whitespace": True, "min_characters": 80}


def make_loaders(folder: Path, train: str, validation: str) -> tuple[ts.Loader, ts.Loader]:
    vocabulary = ts.build_vocabulary(train, 4096, **STORIES)

    def rows(text: str, name: str) -> ts.Rows:
        corpus = ts.prepare(text, folder / name, vocabulary, bos=True, **STORIES)
        return corpus.padded(256, min_length=16, trim_to_multiple=8, prompt_lengths=(4, 28))

    fields = ["input_ids", "targets", "attention_mask", "prompt_lengths"]
    return (
        ts.Loader(rows(train, "train"), 32, epochs=None, fields=fields),
        ts.Loader(
            rows(validation, "validation"), 32, shuffle=False, drop_last=False, fields=fields
        ),
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--train", default=f"{URL}/TinyStories-train.txt")
    parser.add_argument("--validation", default=f"{URL}/TinyStories-valid.txt")
    options = parser.parse_args()
    loaders = make_loaders(options.folder, options.train, options.validation)
    tokenizer = ts.load_tokenizer(options.folder / "train")  # stored with the corpus
    for name, loader in zip(("train", "validation"), loaders, strict=True):
        batch = next(iter(loader))
        print(f"{name}: {loader.rows}, a batch of {list(batch['input_ids'].shape)}")
        print(f"  {tokenizer.decode(batch['input_ids'][0])[:90]}")
