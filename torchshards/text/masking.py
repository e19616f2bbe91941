"""Gives a record its loss mask: from a conversation, a prompt, or a mask that it already has."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from torchshards.text.chat import BadConversation, ChatTemplate, as_messages, as_tools
from torchshards.text.documents import Masked
from torchshards.text.read.chunks import Malformed, as_value
from torchshards.text.read.options import TextOptions
from torchshards.tokens.formats import masks


def of_conversation(
    template: ChatTemplate, value: Any, fields: Mapping[str, Any], options: TextOptions
) -> tuple[Masked, str] | Malformed | None:
    """The document, and its messages' text for a filter. None if it has no messages."""
    try:
        prompt = []
        if options.prompt_field:
            if fields.get(options.prompt_field) is None:
                return _no_field(options.prompt_field)
            prompt = as_messages(fields[options.prompt_field], "user")
        messages = prompt + as_messages(value, "assistant" if options.prompt_field else None)
        if not messages:
            return None
        document = template.encode(messages, as_tools(fields.get("tools")), len(prompt))
    except BadConversation as error:
        return Malformed(str(error))
    return document, "\n".join(message["content"] for message in messages)


def prompt_of(fields: Mapping[str, Any], name: str) -> str | Malformed:
    if name not in fields:
        return _no_field(name)
    if not isinstance(prompt := as_value("" if fields[name] is None else fields[name]), str):
        return Malformed(f"has no text in {name!r}, but {prompt!r:.60}. For messages, use chat=")
    return prompt


def after_prompt(alone: NDArray[Any], ids: NDArray[Any]) -> Masked:
    """`alone` are the prompt's ids, and `ids` those of the prompt and the completion as one text.

    A token that has some of each counts in the loss.
    """
    shared = min(len(alone), len(ids))
    differing = np.flatnonzero(alone[:shared] != ids[:shared])
    return Masked(ids, np.arange(len(ids)) >= (differing[0] if len(differing) else shared))


def with_stored_mask(ids: NDArray[Any], fields: Mapping[str, Any], name: str) -> Masked | Malformed:
    if fields.get(name) is None:
        return _no_field(name)
    given = fields[name]
    is_flat = isinstance(given, np.ndarray) or (
        isinstance(given, list | tuple) and set(map(type, given)) <= {int, bool, float}
    )
    if not is_flat or (values := np.asarray(given)).dtype.kind not in "biuf":
        return Malformed(f"has no list of numbers in {name!r}, but {given!r:.60}")
    are_labels = masks.are_labels(name, values)
    if fault := masks.misfit(values, ids, are_labels):
        return Malformed(f"its loss mask {name!r} {fault}")
    return Masked(ids, values >= 0 if are_labels else values != 0)


def _no_field(name: str) -> Malformed:
    return Malformed(f"has no value for the field {name!r}")
