"""Prompts that are lists of chat messages, whose content is text or a list of parts."""

from collections.abc import Mapping, Sequence
from typing import Any, TypeGuard

Chat = Sequence[Mapping[str, Any]]


def is_chat(value: object) -> TypeGuard[Chat]:
    def is_message(turn: object) -> bool:
        if not isinstance(turn, Mapping) or ("content" not in turn and "tool_calls" not in turn):
            return False
        content = turn.get("content") or ""
        return isinstance(content, str) or (isinstance(content, list) and all(isinstance(x, Mapping) for x in content))

    return isinstance(value, list | tuple) and all(map(is_message, value))


def unanswered(chat: Chat) -> Chat:
    """Drops a last message from the assistant, which a data set for supervised training holds."""
    return chat[:-1] if chat and chat[-1].get("role") == "assistant" else chat


def message_text(turn: Mapping[str, Any]) -> str:
    """Joins a message's text parts. Images and the like have none."""
    content = turn.get("content") or ""
    return content if isinstance(content, str) else "".join(str(part.get("text") or "") for part in content)


def chat_text(chat: Chat) -> str:
    return "\n".join(map(message_text, unanswered(chat)))
