"""Prompts that are lists of chat messages, whose content is text or a list of parts."""

from collections.abc import Mapping, Sequence
from typing import Any, TypeGuard

Chat = Sequence[Mapping[str, Any]]

_SHAREGPT_KEYS = {"from": "role", "value": "content"}
_SHAREGPT_ROLES = {"human": "user", "observation": "tool", "function_response": "tool"}
_SHAREGPT_ROLES |= dict.fromkeys(("gpt", "chatgpt", "bing", "bard", "model", "function_call"), "assistant")


def is_chat(value: object) -> TypeGuard[Chat]:
    return isinstance(value, (list, tuple)) and all(map(_is_message, value))


def _is_message(turn: object) -> bool:
    if not isinstance(turn, Mapping) or ("content" not in turn and "tool_calls" not in turn):
        return False
    content = turn.get("content") or ""
    return isinstance(content, str) or (isinstance(content, list) and all(isinstance(x, Mapping) for x in content))


def with_usual_roles(value: Any) -> Any:
    """Renames the keys and roles of ShareGPT's messages. Any other value is returned as it is."""
    if not isinstance(value, list) or not all(isinstance(turn, Mapping) for turn in value):
        return value
    turns = [{_SHAREGPT_KEYS.get(key, key): one for key, one in turn.items()} for turn in value]
    roles = (_SHAREGPT_ROLES.get(str(turn.get("role")).lower()) for turn in turns)
    return [turn | {"role": role} if role else turn for turn, role in zip(turns, roles, strict=True)]


def without_nulls(value: Any) -> Any:
    """Drops the fields of None that Parquet adds, to give each message or tool the fields of all the others."""
    if isinstance(value, Mapping):
        return {name: without_nulls(one) for name, one in value.items() if one is not None}
    return list(map(without_nulls, value)) if isinstance(value, list | tuple) else value


def unanswered(chat: Chat) -> Chat:
    """Drops a last message from the assistant, which a data set for supervised training holds."""
    return chat[:-1] if chat and chat[-1].get("role") == "assistant" else chat


def message_text(turn: Mapping[str, Any]) -> str:
    """Joins a message's text parts. Images and the like have none."""
    content = turn.get("content") or ""
    return content if isinstance(content, str) else "".join(str(part.get("text") or "") for part in content)


def chat_text(chat: Chat) -> str:
    return "\n".join(map(message_text, unanswered(chat)))
