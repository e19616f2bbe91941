"""The bytes that each id of a tokenizer.json stands for.

Decoding one id at a time would not do: it loses parts of characters, and the spaces between words.
"""

import json
import re

from torchshards.text.tokenizers.base import NOT_TEXT
from torchshards.text.tokenizers.definition import Definition

# Byte-level vocabularies write these bytes as themselves, and the others as U+0100 and up.
_PRINTABLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
_OTHERS = [byte for byte in range(256) if byte not in _PRINTABLE]
BYTE_OF_CHARACTER = {chr(byte): byte for byte in _PRINTABLE} | {
    chr(256 + place): byte for place, byte in enumerate(_OTHERS)
}
_FALLBACK_BYTE = re.compile(r"<0x([0-9A-F]{2})>")


def pieces_of(definition: Definition) -> list[bytes]:
    model = definition.settings["model"]
    is_byte_level = definition.is_byte_level or '"ByteLevel"' in json.dumps(
        definition.settings.get("decoder")
    )
    within_word, word_end = model.get("continuing_subword_prefix"), model.get("end_of_word_suffix")
    has_only_words = model.get("type") == "WordLevel"

    def piece_of(token: str) -> bytes:
        before = after = b""
        if within_word and token.startswith(within_word):
            token = token.removeprefix(within_word)
        elif within_word or has_only_words:
            before = b" "
        if word_end and token.endswith(word_end):
            token, after = token.removesuffix(word_end), b" "
        if is_byte_level and set(token) <= BYTE_OF_CHARACTER.keys():
            return before + bytes(BYTE_OF_CHARACTER[each] for each in token) + after
        if model.get("byte_fallback") and (byte := _FALLBACK_BYTE.fullmatch(token)):
            return bytes.fromhex(byte[1])
        return before + token.replace("▁", " ").encode() + after

    pieces = [NOT_TEXT] * definition.vocab_size
    for token, number in definition.ids.items():
        added = definition.added.get(token)
        if added is None:
            pieces[number] = piece_of(token)
        elif not added.get("special"):
            pieces[number] = (token if is_byte_level else token.replace("▁", " ")).encode()
    return pieces
