"""Decides which ids are BOS, EOS and PAD, and records the doubts that users are warned of."""

import re
from collections.abc import Mapping
from enum import Enum, auto
from typing import Any, NamedTuple

from torchshards.text.tokenizers.definition import Definition, looks_like_markup


class Role(Enum):
    """The job of a special token. The values are the prefixes of config keys and of options."""

    BOS = "bos"
    EOS = "eos"
    PAD = "pad"
    CLS = "cls"
    SEP = "sep"


class Matters(Enum):
    """When a doubt is shown to the user."""

    IF_ADDED = auto()  # The id is added to documents.
    IF_LEFT_OUT = auto()  # The id is not added, and the user did not say so.
    IF_UNKNOWN = auto()  # The id is wanted but was not found. The doubt explains that error.


class Doubt(NamedTuple):
    """A reason why the BOS or EOS that was found may not be the one to use."""

    role: Role
    matters: Matters
    message: str


class SpecialIds(NamedTuple):
    ids: dict[Role, int | None]
    doubts: tuple[Doubt, ...] = ()

    @property
    def used(self) -> set[int]:
        return {number for number in self.ids.values() if number is not None}


ROLES = (Role.BOS, Role.EOS, Role.PAD)  # A `Tokenizer` has an id for each of these.
END_OF_TEXT = "<|endoftext|>"
# These names are tried in order if the tokenizer's files name no token for the role.
_USUAL_NAMES = {
    Role.EOS: ("<|end_of_text|>", END_OF_TEXT, "</s>", "<eos>", "[EOS]", "[SEP]"),
    Role.BOS: ("<|begin_of_text|>", "<s>", "<bos>", "[BOS]", "[CLS]", END_OF_TEXT),
    Role.PAD: ("<pad>", "[PAD]"),
}
# Encoders such as BERT have these in place of BOS and EOS.
_STAND_INS = {Role.BOS: Role.CLS, Role.EOS: Role.SEP}
# In these published rank files, end-of-text is not the first id after the ranks. The key is that
# first id, and the value is the file's owner and its real end-of-text id.
_END_OF_TEXT_ELSEWHERE = {
    50281: ("p50k_base", 50256),
    100256: ("cl100k_base", 100257),
    128000: ("Llama 3", 128001),
    163584: ("Kimi K2", 163585),
    199998: ("o200k_base", 199999),
    200000: ("Llama 4", 200001),
}
# The advice names load_tokenizer, because stream and from_texts take neither bos_id nor eos_id.
_CHOOSE = {
    Role.BOS: "bos_id= to ts.load_tokenizer (--bos-id)",
    Role.EOS: "eos_id= to ts.load_tokenizer (--eos-id)",
}
_ENDS_A_TURN = re.compile(r"(?i)turn|im_end|\beot(?![a-z])|<\|(?:end|user)\|>")
_STARTS_A_TURN = re.compile(r"(?i)turn|im_start")


def of_encoding(specials: Mapping[str, int]) -> SpecialIds:
    """For a tiktoken encoding, whose end-of-text also serves as BOS."""
    end_of_text = specials.get(END_OF_TEXT)
    return SpecialIds({Role.BOS: end_of_text, Role.EOS: end_of_text})


def of_unnamed_rank_file(first_free_id: int) -> SpecialIds:
    """A rank file holds no special tokens. Most vocabularies put end-of-text after the ranks."""
    lacking = "a rank file does not hold its special tokens"
    guess = f"is a guess: {first_free_id}, the first id after its ranks"
    of_bos = Doubt(
        Role.BOS,
        Matters.IF_ADDED,
        f"{lacking}, so BOS {guess}. Pass {_CHOOSE[Role.BOS]} to choose.",
    )
    if first_free_id in _END_OF_TEXT_ELSEWHERE:
        owner, eos_id = _END_OF_TEXT_ELSEWHERE[first_free_id]
        why = f"{lacking}. This one is the size of {owner}'s, whose end-of-text is {eos_id}"
        return SpecialIds(
            {Role.BOS: first_free_id, Role.EOS: None},
            (of_bos, Doubt(Role.EOS, Matters.IF_UNKNOWN, why)),
        )
    of_eos = Doubt(
        Role.EOS,
        Matters.IF_ADDED,
        f"{lacking}, so EOS {guess}. Pass {_CHOOSE[Role.EOS]} to choose.",
    )
    return SpecialIds({Role.BOS: first_free_id, Role.EOS: first_free_id}, (of_bos, of_eos))


def of_definition(definition: Definition, config: Mapping[str, Any]) -> SpecialIds:
    """For a tokenizer.json, with the settings of the files beside it.

    The first of these decides: the config's name for the role, the token that the post-processor
    puts at that end of every text, the config's CLS or SEP token, and the usual names.
    """
    ids: dict[Role, int | None] = {}
    doubts: list[Doubt] = []
    for role in ROLES:
        token = named_in(config, role) or _implied(role, definition, config)
        if token is None:
            guesses = _guesses(role, definition)
            token = next(iter(guesses), None)
            if role is Role.EOS and len(guesses) > 1:
                doubts.append(_unsure_of_eos(guesses, definition))
        ids[role] = None if token is None else definition.ids.get(token)
        if token is not None and role is not Role.PAD:
            doubts += _doubts_of(role, token, definition, config)
    return SpecialIds(ids, tuple(doubts))


def named_in(config: Mapping[str, Any], role: Role) -> str | None:
    stated = config.get(f"{role.value}_token")
    stated = stated.get("content") if isinstance(stated, dict) else stated
    return stated or None


def is_eos_settled(definition: Definition, config: Mapping[str, Any]) -> bool:
    """Whether EOS is so clear that special_tokens_map.json could not sensibly name another."""
    eos = named_in(config, Role.EOS)
    if len(definition.suffix) == 1:
        return eos in (None, definition.suffix[0])
    return list(definition.added) == [eos or END_OF_TEXT]


def _implied(role: Role, definition: Definition, config: Mapping[str, Any]) -> str | None:
    """The token that the post-processor adds in this role, or else the config's CLS or SEP."""
    if role not in _STAND_INS:
        return None
    around = definition.prefix if role is Role.BOS else definition.suffix
    if len(around) > 1:  # The extra tokens name a language or a task.
        around = [token for token in around if token in _USUAL_NAMES[role]]
    candidates = [*around, named_in(config, _STAND_INS[role])]
    return next((token for token in candidates if token in definition.ids), None)


def _guesses(role: Role, definition: Definition) -> list[str]:
    """The added tokens that have a usual name for this role, with the likeliest first."""
    names = [name for name in _USUAL_NAMES[role] if name in definition.added]
    # Gemma has "</s>" as well as "<eos>", but only as an HTML tag.
    if role is Role.EOS and definition.prefix == ["<bos>"] and "<eos>" in names:
        return ["<eos>"]
    return [name for name in names if definition.added[name].get("special")] or names


def _unsure_of_eos(guesses: list[str], definition: Definition) -> Doubt:
    chosen, *others = (f"{token} ({definition.ids[token]})" for token in guesses)
    message = (
        f"its files name no EOS, so {chosen} is a guess, and {' or '.join(others)} could be meant. "
        f"Put the model's tokenizer_config.json beside it, or pass {_CHOOSE[Role.EOS]}."
    )
    return Doubt(Role.EOS, Matters.IF_ADDED, message)


def _doubts_of(
    role: Role, token: str, definition: Definition, config: Mapping[str, Any]
) -> list[Doubt]:
    if token not in definition.ids:
        message = f"its config names {token}, which is not in its vocabulary"
        return [Doubt(role, Matters.IF_UNKNOWN, message)]
    number = definition.ids[token]
    chosen = f"its {role.name}, {token} ({number}),"
    choose = _CHOOSE[role]
    doubts = []
    if (stated := definition.added.get(token, {}).get("id", number)) != number:
        message = (
            f"{chosen} has the id that tokenizers and transformers give it, but its files say "
            f"{stated}. Pass {choose} to choose."
        )
        doubts.append(Doubt(role, Matters.IF_ADDED, message))
    if _is_chat_token(role, token):
        others = [name for name in _USUAL_NAMES[Role.EOS] if name in definition.specials]
        usual = f", such as {others[0]} ({definition.ids[others[0]]})" if others else ""
        message = (
            f"{chosen} {'ends' if role is Role.EOS else 'starts'} a turn of a chat. Documents for "
            f"pre-training are usually parted by the base model's end-of-text{usual}. "
            f"Pass {choose} with either id to choose."
        )
        doubts.append(Doubt(role, Matters.IF_ADDED, message))
    if role is Role.BOS and config.get("add_bos_token", definition.prefix[:1] == [token]):
        message = (
            f"{chosen} is put before every text by the tokenizer itself, so its model expects "
            "it, but it is not being added. Pass bos=True (--bos) to add it, or bos=False "
            "(--no-bos) to leave it out."
        )
        doubts.append(Doubt(role, Matters.IF_LEFT_OUT, message))
    return doubts


def _is_chat_token(role: Role, token: str) -> bool:
    if not looks_like_markup(token):
        return False
    return bool((_ENDS_A_TURN if role is Role.EOS else _STARTS_A_TURN).search(token))
