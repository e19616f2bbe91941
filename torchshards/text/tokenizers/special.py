"""The one place that decides which ids are BOS, EOS and PAD, and that says when it is unsure."""

import re
from collections.abc import Container, Mapping
from typing import Any, NamedTuple

from torchshards.common.errors import warn
from torchshards.text.tokenizers.base import Doubt, Tokenizer
from torchshards.text.tokenizers.definition import Definition, looks_like_markup

ROLES = ("bos", "eos", "pad")
END_OF_TEXT = "<|endoftext|>"
# Tried in order where the tokenizer's files name no token for the role.
_USUAL_NAMES = {
    "eos": ("<|end_of_text|>", END_OF_TEXT, "</s>", "<eos>", "[EOS]", "[SEP]"),
    "bos": ("<|begin_of_text|>", "<s>", "<bos>", "[BOS]", "[CLS]", END_OF_TEXT),
    "pad": ("<pad>", "[PAD]"),
}
# Encoders such as BERT have these in place of BOS and EOS.
_STAND_INS = {"bos": "cls", "eos": "sep"}
# Published rank files whose end-of-text is not the first id after their ranks, by that id.
_END_OF_TEXT_ELSEWHERE = {
    50281: ("p50k_base", 50256),
    100256: ("cl100k_base", 100257),
    128000: ("Llama 3", 128001),
    163584: ("Kimi K2", 163585),
    199998: ("o200k_base", 199999),
    200000: ("Llama 4", 200001),
}
# Not to the call that warns: stream and from_texts take neither.
_CHOOSE = {role: f"{role}_id= to ts.load_tokenizer (--{role}-id)" for role in ("bos", "eos")}
_ENDS_A_TURN = re.compile(r"(?i)turn|im_end|\beot(?![a-z])|<\|(?:end|user)\|>")
_STARTS_A_TURN = re.compile(r"(?i)turn|im_start")


class Specials(NamedTuple):
    ids: dict[str, int | None]  # by role
    doubts: tuple[Doubt, ...] = ()

    @property
    def used(self) -> set[int]:
        return {number for number in self.ids.values() if number is not None}

    def give_to(self, tokenizer: Tokenizer) -> None:
        for role, number in self.ids.items():
            setattr(tokenizer, f"{role}_id", number)
        tokenizer._doubts = self.doubts


def warn_of_choices(
    tokenizer: Tokenizer, *, bos: bool, eos: bool, given: Container[str] = ()
) -> None:
    """Warns where adding BOS and EOS like this may not be what the model expects.

    `bos` and `eos` say whether each will be added, and `given` holds the names of the options
    that the user passed. Neither an id that the user gave nor their bos=False is questioned.
    """
    added = {"bos": bos, "eos": eos}
    for doubt in tokenizer._doubts:
        left_out_on_purpose = not added[doubt.role] and doubt.role in given
        if added[doubt.role] == doubt.if_added and not left_out_on_purpose:
            warn(f"{tokenizer.name}: {doubt.message}")


def of_encoding(specials: Mapping[str, int]) -> Specials:
    """For a tiktoken encoding, whose end-of-text also serves as BOS."""
    end_of_text = specials.get(END_OF_TEXT)
    return Specials({"bos": end_of_text, "eos": end_of_text})


def of_unnamed_rank_file(first_free_id: int) -> Specials:
    """A rank file holds no special tokens. Most vocabularies put end-of-text after the ranks."""
    lacking = "a rank file does not hold its special tokens"
    guess = f"is a guess: {first_free_id}, the first id after its ranks"
    of_bos = Doubt("bos", True, f"{lacking}, so BOS {guess}. Pass {_CHOOSE['bos']} to choose.")
    if first_free_id in _END_OF_TEXT_ELSEWHERE:
        owner, eos_id = _END_OF_TEXT_ELSEWHERE[first_free_id]
        why = f"{lacking}. This one is the size of {owner}'s, whose end-of-text is {eos_id}"
        return Specials({"bos": first_free_id, "eos": None}, (of_bos, Doubt("eos", None, why)))
    of_eos = Doubt("eos", True, f"{lacking}, so EOS {guess}. Pass {_CHOOSE['eos']} to choose.")
    return Specials({"bos": first_free_id, "eos": first_free_id}, (of_bos, of_eos))


def of_definition(definition: Definition, config: Mapping[str, Any]) -> Specials:
    """For a tokenizer.json, with the settings of the files beside it.

    The first of these decides: the config's name for the role, the token that the post-processor
    puts at that end of every text, the config's CLS or SEP token, and the usual names.
    """
    ids: dict[str, int | None] = {}
    doubts: list[Doubt] = []
    for role in ROLES:
        token = named_in(config, role) or _implied(role, definition, config)
        if token is None:
            guesses = _guesses(role, definition)
            token = next(iter(guesses), None)
            if role == "eos" and len(guesses) > 1:
                doubts.append(_unsure_of_eos(guesses, definition))
        ids[role] = None if token is None else definition.ids.get(token)
        if token is not None and role != "pad":
            doubts += _doubts_of(role, token, definition, config)
    return Specials(ids, tuple(doubts))


def named_in(config: Mapping[str, Any], role: str) -> str | None:
    stated = config.get(f"{role}_token")
    stated = stated.get("content") if isinstance(stated, dict) else stated
    return stated or None


def is_settled(definition: Definition, config: Mapping[str, Any]) -> bool:
    """Whether no further file could sensibly name another EOS."""
    eos = named_in(config, "eos")
    if len(definition.suffix) == 1:
        return eos in (None, definition.suffix[0])
    return list(definition.added) == [eos or END_OF_TEXT]


def _implied(role: str, definition: Definition, config: Mapping[str, Any]) -> str | None:
    if role not in _STAND_INS:
        return None
    around = definition.prefix if role == "bos" else definition.suffix
    if len(around) > 1:  # the others are marks of a language or a task
        around = [token for token in around if token in _USUAL_NAMES[role]]
    candidates = [*around, named_in(config, _STAND_INS[role])]
    return next((token for token in candidates if token in definition.ids), None)


def _guesses(role: str, definition: Definition) -> list[str]:
    """The likeliest first. Gemma's "<s>" and "</s>" are HTML tags, beside "<bos>" and "<eos>"."""
    names = [name for name in _USUAL_NAMES[role] if name in definition.added]
    if role == "eos" and definition.prefix == ["<bos>"] and "<eos>" in names:
        return ["<eos>"]
    return [name for name in names if definition.added[name].get("special")] or names


def _unsure_of_eos(guesses: list[str], definition: Definition) -> Doubt:
    chosen, *others = (f"{token} ({definition.ids[token]})" for token in guesses)
    message = (
        f"its files name no EOS, so {chosen} is a guess, and {' or '.join(others)} could be meant. "
        f"Put the model's tokenizer_config.json beside it, or pass {_CHOOSE['eos']}."
    )
    return Doubt("eos", True, message)


def _doubts_of(
    role: str, token: str, definition: Definition, config: Mapping[str, Any]
) -> list[Doubt]:
    if token not in definition.ids:
        return [Doubt(role, None, f"its config names {token}, which is not in its vocabulary")]
    number = definition.ids[token]
    chosen = f"its {role.upper()}, {token} ({number}),"
    choose = _CHOOSE[role]
    doubts = []
    if (stated := definition.added.get(token, {}).get("id", number)) != number:
        message = (
            f"{chosen} has the id that tokenizers and transformers give it, but its files say "
            f"{stated}. Pass {choose} to choose."
        )
        doubts.append(Doubt(role, True, message))
    if _marks_a_turn(role, token):
        others = [name for name in _USUAL_NAMES["eos"] if name in definition.specials]
        usual = f", such as {others[0]} ({definition.ids[others[0]]})" if others else ""
        message = (
            f"{chosen} {'ends' if role == 'eos' else 'starts'} a turn of a chat. Documents for "
            f"pre-training are usually parted by the base model's end-of-text{usual}. "
            f"Pass {choose} with either id to choose."
        )
        doubts.append(Doubt(role, True, message))
    if role == "bos" and config.get("add_bos_token", definition.prefix[:1] == [token]):
        message = (
            f"{chosen} is put before every text by the tokenizer itself, so its model expects "
            "it, but it is not being added. Pass bos=True (--bos) to add it, or bos=False "
            "(--no-bos) to leave it out."
        )
        doubts.append(Doubt(role, False, message))
    return doubts


def _marks_a_turn(role: str, token: str) -> bool:
    if not looks_like_markup(token):
        return False
    return bool((_ENDS_A_TURN if role == "eos" else _STARTS_A_TURN).search(token))
