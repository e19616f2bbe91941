"""Turns a conversation into ids with its tokenizer's own template, and finds the assistant's turns.

Most templates do not mark those turns. So each is found by rendering the conversation again with a
stand-in for that message's text, and seeing what changes.
"""

import json
import os
import re
from bisect import bisect_left
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from torchshards.common import extras, fingerprint
from torchshards.common.errors import DataError, warn
from torchshards.storage import paths
from torchshards.text.documents import Masked
from torchshards.text.tokenizers import hub
from torchshards.text.tokenizers.base import repair_surrogates
from torchshards.text.tokenizers.huggingface import HuggingFaceBackend
from torchshards.text.tokenizers.tokenizer import Tokenizer, backend_of

Message = dict[str, Any]
Span = tuple[int, int]  # of characters
_NONCHARACTERS = [chr(code) for code in range(0xFDD0, 0xFDF0)]  # Unicode keeps these for programs.
_GENERATION_BLOCK = re.compile(r"\{%-?\s*generation\s*-?%\}")


class BadConversation(ValueError):
    """The message says what is wrong with the record."""


class ChatTemplate:
    def __init__(self, given: Any, loaded: Tokenizer | None, template: str | None) -> None:
        """`given` is the tokenizer as the user named it, and `loaded` is ours for the same."""
        self._tokenizer = tokenizer = _transformers_tokenizer(given, loaded)
        self._template = template
        if not (chosen := template or tokenizer.chat_template):
            raise DataError(
                f"{tokenizer.name_or_path}: has no chat template. Use the tokenizer of an instruct "
                "model, or pass a template's Jinja text as chat_template=."
            )
        if "{" not in str(chosen):
            raise ValueError(f"chat_template= takes a template's Jinja text, not {template!r:.80}")
        self._marks_turns = bool(_GENERATION_BLOCK.search(str(chosen)))
        added = tokenizer.added_tokens_decoder
        named = set(tokenizer.all_special_tokens)
        self._controls = {i: t.content for i, t in added.items() if t.special or t.content in named}
        longest_first = sorted(self._controls.values(), key=len, reverse=True)
        self._control_pattern = re.compile("|".join(map(re.escape, longest_first)) or "(?!)")
        self._definition = tokenizer.backend_tokenizer.to_str()
        self.fingerprint = fingerprint.of_json(
            [chosen, longest_first, tokenizer.bos_token, tokenizer.eos_token]
        )
        self._encoders: dict[bool, Any] = {}

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_encoders": {}}  # Their pickles lose how special tokens are treated.

    def encode(self, messages: list[Message], tools: Any = None, first_trained: int = 0) -> Masked:
        """Only the assistant's messages from number `first_trained` on count in the loss."""
        spelled = json.dumps([messages, tools], ensure_ascii=False, skipkeys=True, default=str)
        unused = [each for each in _NONCHARACTERS if each not in spelled]
        if len(unused) < 2:
            raise BadConversation("holds nearly all of the noncharacters U+FDD0 to U+FDEF")
        guard, stand_in = unused[:2]
        if self._control_pattern.search(spelled):
            messages, tools = self._guarded([messages, tools], guard)
        text = self._render(messages, tools)
        if self._marks_turns:
            start = len(self._render(messages[:first_trained], tools)) if first_trained else 0
            spans = [span for span in self._marked_spans(text, messages, tools) if span[1] > start]
        else:
            turns = (n for n, message in enumerate(messages) if message["role"] == "assistant")
            spans = [
                self._span_of_turn(text, messages, tools, n, stand_in)
                for n in turns
                if n >= first_trained
            ]
        ids, offsets = self._tokenise(text)
        if guard in text:
            ids, offsets = self._without_guards(text, ids, offsets, guard)
        flags = np.zeros(len(ids), bool)
        for start, end in spans:
            flags |= (offsets[:, 1] > start) & (offsets[:, 0] < end)
        for number, message in enumerate(messages):
            # OpenAI's files turn a message off with a weight of 0.
            if message["role"] == "assistant" and message.get("weight") == 0:
                start, end = self._span_of_turn(text, messages, tools, number, stand_in)
                flags &= (offsets[:, 1] <= start) | (offsets[:, 0] >= end)
        return Masked(ids, flags)

    def _render(self, messages: list[Message], tools: Any, **options: Any) -> Any:
        options = {"tokenize": False, "chat_template": self._template, "tools": tools} | options
        try:
            rendered = self._tokenizer.apply_chat_template(messages, **options)
        except Exception as error:  # A template is a program, and may raise anything.
            raise BadConversation(f"is refused by the chat template ({error!s:.200})") from None
        # A template may print any field, such as a tool's arguments, and tokenizers need Unicode.
        return repair_surrogates(rendered) if isinstance(rendered, str) else rendered

    def _guarded(self, value: Any, guard: str) -> Any:
        """Puts `guard` inside any text that spells a control token, so that it is not one."""
        if isinstance(value, str):
            return re.sub(
                f"(?={self._control_pattern.pattern})(.)(?=.)",
                rf"\1{guard}",
                value,
                flags=re.DOTALL,
            )
        if isinstance(value, Mapping):
            return {self._guarded(k, guard): self._guarded(v, guard) for k, v in value.items()}
        return [self._guarded(each, guard) for each in value] if isinstance(value, list) else value

    def _marked_spans(self, text: str, messages: list[Message], tools: Any) -> list[Span]:
        options = {"tokenize": True, "return_dict": True, "return_assistant_tokens_mask": True}
        marked = np.array(self._render(messages, tools, **options)["assistant_masks"], np.int8)
        offsets, edges = (
            self._tokenise(text)[1],
            np.flatnonzero(np.diff(marked, prepend=0, append=0)),
        )
        return [(offsets[first, 0], offsets[end - 1, 1]) for first, end in edges.reshape(-1, 2)]

    def _span_of_turn(
        self, text: str, messages: list[Message], tools: Any, number: int, stand_in: str
    ) -> Span:
        """From where the model starts to write, up to and with the token that ends its turn."""
        if not (messages[number].get("tool_calls") and messages[number + 1 :]):
            return self._span_by_stand_in(text, messages, tools, number, stand_in)
        # Some templates put a tool's answer inside the turn that called it.
        answer = messages[number + 1] | {"content": stand_in}
        other = self._render([*messages[: number + 1], answer, *messages[number + 2 :]], tools)
        answer_start = _shared_length(text, other)
        with suppress(BadConversation):
            span = self._span_by_stand_in(text, messages, tools, number, stand_in)
            if span[1] <= answer_start:
                return span
        earlier, call = messages[:number], messages[number]
        start = _shared_length(text, self._render(earlier, tools, add_generation_prompt=True))
        is_after_earlier = start >= len(self._render(earlier, tools).rstrip())
        # A template may drop the reasoning of a call once a later turn has answered.
        for last in (call, {"role": "assistant", "content": "", "tool_calls": call["tool_calls"]}):
            until = self._render([*earlier, last], tools).rstrip()
            if is_after_earlier and text.startswith(until) and start < len(until) <= answer_start:
                return start, len(until)
        raise BadConversation(
            f"has a call of a tool, in message {number + 1}, whose end cannot be found. Pass a "
            "chat_template= with {% generation %} blocks"
        )

    def _span_by_stand_in(
        self, text: str, messages: list[Message], tools: Any, number: int, stand_in: str
    ) -> Span:
        plain = {"role": "assistant", "content": stand_in}
        try:
            other = self._render([*messages[:number], plain, *messages[number + 1 :]], tools)
        except BadConversation:  # A later message may depend on this one's call of a tool.
            other = self._render(
                [*messages[:number], messages[number] | plain, *messages[number + 1 :]], tools
            )
        before, found, after = other.partition(stand_in)
        if not found:
            raise BadConversation(
                f"has an assistant's message, number {number + 1}, whose text the chat template "
                "leaves out, so its turn cannot be found"
            )
        start = _shared_length(text, before)
        # The model also writes whatever lies between its prompt and the text, such as "<think>".
        prompt = (
            self._render(messages[:number], tools, add_generation_prompt=True) if number else ""
        )
        # A template that adds no prompt would have the turn's own header counted.
        if prompt and text.startswith(prompt) and prompt != self._render(messages[:number], tools):
            start = min(start, len(prompt))
        end = max(start, len(text) - _shared_length(text[::-1], after[::-1]))
        control = next(
            (m for m in self._control_pattern.finditer(text, start) if m.end() > end), None
        )
        if control and not text[end : control.start()].strip():
            # One token may end the answer, and the next the turn.
            eos = self._tokenizer.eos_token or ""
            has_both = control[0] != eos and text.startswith(eos, control.end())
            return start, control.end() + len(eos) * has_both
        # A template with no control token here may end a turn with words.
        closing = self._render([*messages[:number], plain], tools).partition(stand_in)[2].rstrip()
        return start, end + len(closing) * text.startswith(closing, end)

    def _tokenise(
        self, text: str, controls_are_text: bool = False
    ) -> tuple[NDArray[np.uint32], NDArray[np.int64]]:
        """The ids, and the span of each. A batch would start a pool of threads in every worker."""
        if controls_are_text not in self._encoders:
            settings = json.loads(self._definition) | {"truncation": None, "padding": None}
            settings["post_processor"] = None  # It may trim the spaces off the spans.
            encoder = type(self._tokenizer.backend_tokenizer).from_str(json.dumps(settings))
            encoder.encode_special_tokens = controls_are_text
            self._encoders[controls_are_text] = encoder
        encoding = self._encoders[controls_are_text].encode(text, add_special_tokens=False)
        return np.array(encoding.ids, np.uint32), np.array(encoding.offsets, np.int64).reshape(
            -1, 2
        )

    def _without_guards(
        self, text: str, ids: NDArray[np.uint32], offsets: NDArray[np.int64], guard: str
    ) -> tuple[NDArray[np.uint32], NDArray[np.int64]]:
        """Encodes again, as plain text, each stretch between control tokens that has a guard."""
        is_control = [
            self._controls.get(id_) == text[start:end].strip()  # Text may give UNK too.
            for id_, (start, end) in zip(ids.tolist(), offsets.tolist(), strict=True)
        ]
        parts, first, start = [], 0, 0
        for stop in [*np.flatnonzero(is_control).tolist(), len(ids)]:
            end = offsets[stop, 0] if stop < len(ids) else len(text)
            stretch = ids[first:stop], offsets[first:stop]
            if guard in text[start:end]:
                places = np.array([at for at in range(start, end) if text[at] != guard] + [end])
                plain, spans = self._tokenise(
                    text[start:end].replace(guard, ""), controls_are_text=True
                )
                if (set(plain.tolist()) - {self._tokenizer.unk_token_id}) & self._controls.keys():
                    raise BadConversation(
                        "spells a control token that this tokenizer cannot encode as text"
                    )
                stretch = plain, places[spans]
            parts += [stretch, (ids[stop : stop + 1], offsets[stop : stop + 1])]
            first, start = stop + 1, offsets[stop, 1] if stop < len(ids) else end
        return np.concatenate([part[0] for part in parts]), np.concatenate(
            [part[1] for part in parts]
        )


def _shared_length(first: str, second: str) -> int:
    """How many characters at their starts are the same."""
    lengths = range(1, min(len(first), len(second)) + 1)
    return bisect_left(lengths, True, key=lambda length: first[:length] != second[:length])


def as_messages(value: Any, role_of_text: str | None = None) -> list[Message]:
    """Checks a record's list of messages. With `role_of_text`, a text is one message."""
    if isinstance(value, str) and role_of_text:
        value = [{"role": role_of_text, "content": value}]
    value = value.tolist() if isinstance(value, np.ndarray) else value
    if not isinstance(value, Sequence) or isinstance(value, str | bytes):
        raise BadConversation(f"holds no list of messages, but {value!r:.60}")
    messages = [_as_message(each) for each in value]
    # Only a table gives the key "tool_calls" to a message that has none.
    is_from_table = any(each.get("tool_calls", ()) is None for each in value)
    if is_from_table and any(map(_has_null_argument, messages)):
        warn(
            "some calls of tools have null arguments, which the chat template may print. Parquet "
            "and Arrow give each call the arguments of all the others: use the original JSONL."
        )
    return messages


def _has_null_argument(message: Message) -> bool:
    calls = message.get("tool_calls")
    for call in calls if isinstance(calls, list) else ():
        with suppress(AttributeError):  # The template decides what a call looks like.
            if any(each is None for each in call.get("function", call).get("arguments").values()):
                return True
    return False


def _as_message(given: Any) -> Message:
    if not isinstance(given, Mapping) or not isinstance(given.get("role"), str):
        raise BadConversation(
            f'has a message with no "role": {given!r:.60}. Each needs "role" and "content"'
        )
    # Arrow gives every message the keys of all the others, as None, and templates ask for keys.
    message = {key: value for key, value in given.items() if value is not None}
    content = message.get("content", "")
    if isinstance(content, list) and all(
        isinstance(p, Mapping) and isinstance(p.get("text"), str) for p in content
    ):
        content = "".join(part["text"] for part in content)
    if not isinstance(content, str) or not message.keys() & {"content", "tool_calls"}:
        raise BadConversation(f'has a message with no "content" of text: {given!r:.60}')
    return message | {"content": repair_surrogates(content)}


def as_tools(value: Any) -> Any:
    """Tables often hold the tools as JSON text, since their schemas differ from row to row."""
    try:
        tools = json.loads(value) if value and isinstance(value, str) else value
    except (ValueError, RecursionError):
        raise BadConversation(f'has "tools" that are not JSON: {value!r:.60}') from None
    if isinstance(tools, Mapping) and tools:
        raise BadConversation(f'has "tools" that are not a list: {value!r:.60}')
    return list(tools) if isinstance(tools, list | tuple | np.ndarray) and len(tools) else None


def _transformers_tokenizer(given: Any, loaded: Tokenizer | None) -> Any:
    if hasattr(given, "apply_chat_template"):
        return given
    if loaded is None or not isinstance(backend := backend_of(loaded), HuggingFaceBackend):
        raise DataError("chat= needs a Hugging Face tokenizer, since templates are made for those.")
    transformers = extras.require("transformers", "chat=")
    extras.require("jinja2", "chat=")
    name = os.fspath(given) if isinstance(given, str | os.PathLike) else loaded.name
    path, revision = paths.absolute(name), ""
    if isinstance(path, Path) and path.exists():
        name = str(path if path.is_dir() else path.parent)
    else:
        name, _, revision = (hub.GPT2 if name == "gpt2" else name).partition("@")
    try:
        found = transformers.AutoTokenizer.from_pretrained(
            name, revision=revision or None, trust_remote_code=False
        )
    except (OSError, ValueError) as error:
        raise DataError(
            f"{name}: transformers cannot load it ({error!s:.200}). With chat=, give a hub name, a "
            "model's folder or a transformers tokenizer."
        ) from None
    # transformers takes a folder's tokenizer.json, which need not be the file that was given.
    # Added tokens are passed over, since a model's config may rename them.
    ids, added = found.get_vocab(), found.added_tokens_decoder
    if any(ids.get(token) != id_ and id_ not in added for token, id_ in backend.ids.items()):
        raise DataError(
            f"{name}: transformers finds another vocabulary there than that of {loaded.name}. With "
            "chat=, give a hub name, a model's folder or a transformers tokenizer."
        )
    return found
