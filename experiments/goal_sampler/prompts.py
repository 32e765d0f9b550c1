"""Prompts as a trainer holds them, strings or chat messages: their identity, and the text that a sampler reads."""

import json
import os
from collections import Counter
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import Any

from magellax.experiments.chat import Chat, chat_text, is_chat, message_text, without_nulls

Prompt = str | Chat

_SHARED = 0.1  # the share of the prompts from which a system message counts as shared
_MIN_OPENING = 100  # characters. A shorter common opening does no harm


def checked_prompts(prompts: Iterable[Any], what: str) -> list[Prompt]:
    if isinstance(prompts, str | bytes | Mapping) or not isinstance(prompts, Iterable):
        raise ValueError(f"{what} must be a list of strings, but got {type(prompts).__name__}; put one in [brackets]")
    listed = [one.tolist() if hasattr(one, "tolist") else one for one in prompts]  # pandas holds a chat as an array
    for number, prompt in enumerate(listed):
        if not isinstance(prompt, str) and not is_chat(prompt):
            raise ValueError(
                f"{what} must be strings or lists of chat messages, but item {number} is a {type(prompt).__name__}"
            )
    return listed


def key_of(prompt: Prompt) -> Hashable:
    """Equal for equal prompts. A data set may add fields of None to a message, and those do not count."""
    try:
        return prompt if isinstance(prompt, str) else json.dumps(without_nulls(prompt), sort_keys=True).encode()
    except TypeError as error:
        raise ValueError(
            f"a chat must be plain data, so that it can be saved ({error}); give an image's path"
        ) from None


def text_of(prompt: Prompt, openings: Sequence[str] = ()) -> str:
    """The prompt's text, without the first of `openings` that it has and that is not all of it."""
    text = prompt if isinstance(prompt, str) else chat_text(prompt)
    for opening in openings:
        if text.startswith(opening) and text[len(opening) :].strip():
            return text[len(opening) :].lstrip()
    return text


def shared_openings(prompts: Sequence[Prompt]) -> list[str]:
    """System prompts, and a long opening that all the prompts have. They would drown what tells prompts apart."""
    chats = (prompt for prompt in prompts if not isinstance(prompt, str) and prompt)
    systems = Counter(message_text(chat[0]) for chat in chats if chat[0].get("role") in ("system", "developer"))
    found = [text for text, count in systems.items() if count >= max(_SHARED * len(prompts), 2)]
    common = os.path.commonprefix(list(map(text_of, prompts))) if len(prompts) > 1 else ""  # noqa: RUF071
    common = common[: max(common.rfind(" "), common.rfind("\n"), 0)]  # whole words
    return sorted(found + [common] * (len(common) >= _MIN_OPENING), key=len, reverse=True)
