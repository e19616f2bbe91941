"""What the files beside a tokenizer.json add to it, as transformers reads them."""

from typing import Any

from torchshards.common.errors import warn
from torchshards.text.tokenizers import files, hub, special
from torchshards.text.tokenizers.definition import Definition, looks_like_markup

Config = dict[str, Any]


def read(definition: Definition, beside: files.Beside, is_on_hub: bool) -> Config:
    """tokenizer_config.json, overridden by special_tokens_map.json where it is of the older kind.

    Older versions of transformers wrote special tokens that were set later only to that map.
    """
    config = files.settings_in(beside("tokenizer_config.json"))
    # Not every hub cache remembers that a file is missing, so needless requests are left out.
    if "added_tokens_decoder" in config or (is_on_hub and special.is_settled(definition, config)):
        return config
    try:
        return config | files.settings_in(beside("special_tokens_map.json"))
    except hub.UnreachableError as error:
        # Earlier releases did not fetch this file, and the caches they filled must still serve.
        warn(f"{error} Until then, special tokens that only this file names are not known.")
        return config


def without_unknown_tokens(config: Config, definition: Definition) -> Config:
    """For a file that is not named tokenizer.json: the config beside it may be another one's."""
    named = {role: special.named_in(config, role) for role in (*special.ROLES, "cls", "sep")}
    return {f"{role}_token": token for role, token in named.items() if token in definition.ids}


def add_tokens(definition: Definition, config: Config) -> list[str]:
    """Adds the tokens that only the config defines, and returns them.

    If none of them could occur in a corpus, nothing is added, and the fingerprint stays.
    """
    listed = config.get("added_tokens_decoder") or {}
    missing = {
        entry["content"]: (int(key), entry)
        for key, entry in sorted(listed.items(), key=lambda item: int(item[0]))
        if entry["content"] and entry["content"] not in definition.added
    }
    named = [special.named_in(config, role) for role in special.ROLES]
    if not any(
        not entry.get("special") or (token in named and token not in definition.ids)
        for token, (_, entry) in missing.items()
    ):
        return []
    for token, (stated_id, entry) in missing.items():
        definition.add(token, stated_id, entry)
    return list(missing)


def mark_specials(definition: Definition, config: Config, chosen: special.Specials) -> list[str]:
    """Flags the control tokens that tokenizer.json leaves ordinary, and returns them.

    Text that spells an ordinary added token is given its id, which would end a document early.
    """
    listed = (config.get("added_tokens_decoder") or {}).values()
    controls = {entry["content"] for entry in listed if entry.get("special")}
    controls |= {token for token in definition.added if definition.ids.get(token) in chosen.used}
    if definition.is_unigram:  # it makes any of its pieces out of text, added or not
        controls |= {special.named_in(config, role) for role in special.ROLES} - {None}
    marked = []
    for token in sorted(filter(looks_like_markup, controls)):
        if token in definition.added and not definition.added[token].get("special"):
            definition.added[token]["special"] = True
            marked.append(token)
        elif token not in definition.added and definition.is_unigram and token in definition.ids:
            definition.add(token, definition.ids[token], {"special": True})
            marked.append(token)
    return marked
