"""Applies the config files beside a tokenizer.json to it, in the way that transformers does."""

from typing import Any

from torchshards.common.errors import warn
from torchshards.text.tokenizers import files, hub, special
from torchshards.text.tokenizers.definition import Definition, looks_like_markup

Config = dict[str, Any]


def read(definition: Definition, find: files.FindFile, is_on_hub: bool) -> Config:
    """Reads tokenizer_config.json, and lets special_tokens_map.json override an older one.

    Older versions of transformers wrote a special token that was set after loading only to the map.
    """
    config = files.settings_in(find("tokenizer_config.json"))
    # Some hub caches do not remember that a file is missing, so the map is fetched only if needed.
    if "added_tokens_decoder" in config or (
        is_on_hub and special.is_eos_settled(definition, config)
    ):
        return config
    try:
        return config | files.settings_in(find("special_tokens_map.json"))
    except hub.UnreachableError as error:
        # The first release did not fetch this file, and a cache that it filled must work offline.
        warn(f"{error} Until then, special tokens that only this file names are not known.")
        return config


def without_unknown_tokens(config: Config, definition: Definition) -> Config:
    """Keeps only the special tokens that `definition` has.

    The config beside a file that is not named tokenizer.json may belong to another tokenizer.
    """
    named = {role.value: special.named_in(config, role) for role in special.Role}
    return {f"{role}_token": token for role, token in named.items() if token in definition.ids}


def add_tokens(definition: Definition, config: Config) -> list[str]:
    """Adds the tokens that only the config defines, and returns them.

    If none of them could occur in a corpus, nothing is added. The fingerprint then stays that of
    the unedited file, which corpora have stored.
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


def flag_specials(definition: Definition, config: Config, chosen: special.SpecialIds) -> list[str]:
    """Sets "special" on the control tokens that tokenizer.json leaves ordinary, and returns them.

    Text that spells an ordinary added token gets that token's id. For EOS, this would end a
    document early.
    """
    listed = (config.get("added_tokens_decoder") or {}).values()
    controls = {entry["content"] for entry in listed if entry.get("special")}
    controls |= {token for token in definition.added if definition.ids.get(token) in chosen.used}
    if definition.is_unigram:  # Such a model can make any token in its vocabulary out of text.
        controls |= {special.named_in(config, role) for role in special.ROLES} - {None}
    flagged = []
    for token in sorted(filter(looks_like_markup, controls)):
        if token in definition.added and not definition.added[token].get("special"):
            definition.added[token]["special"] = True
            flagged.append(token)
        elif token not in definition.added and definition.is_unigram and token in definition.ids:
            definition.add(token, definition.ids[token], {"special": True})
            flagged.append(token)
    return flagged
