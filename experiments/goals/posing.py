"""Turns a problem into the text that a model reads: all of it, in one chat template, after one start token."""

import json
import re
from functools import cached_property
from typing import Any

from magellax.experiments.chat import Chat, chat_text, is_chat, message_text, without_nulls
from magellax.experiments.formatting import quoted
from magellax.experiments.goals.layouts import Problem
from magellax.experiments.goals.settings import TextSettings
from magellax.models.pretrained import files
from magellax.models.pretrained.chat import chat_template, special_tokens
from magellax.models.pretrained.tokenizer import PretrainedTokenizer

_TAG = r"<[^<>\s]+>|\[/?[A-Za-z_]+\]"  # how special tokens and the marks of turns are spelled
_ANY_TURN = re.compile(r"<[|\uff5c][^<>\s]+>|<start_of_turn>|\[INST\]")  # opens a turn in some model's template
_PROBE = "PROBE"


class Poser:
    """Poses problems to `model`, which is None if it is not pretrained."""

    def __init__(self, model: str | None, settings: TextSettings) -> None:
        self.model, self._verbatim = model, settings.verbatim
        self.template = chat_template(model) if model and settings.chat_template else None
        pairs = (argument.split("=", 1) for argument in settings.template_arguments)
        try:
            self._arguments = {name: json.loads(value) for name, value in pairs}
        except ValueError:
            raise ValueError("each of text.template_arguments must be NAME=JSON, as in enable_thinking=false") from None
        if self._arguments and self.template is None:
            raise ValueError("text.template_arguments are for a chat template, and this run uses none; leave them out")

    def problem(self, problem: Problem) -> str:
        try:
            return self(problem.chat, problem.tools)
        except ValueError as error:
            raise ValueError(f"{problem.place}: {quoted(problem.text)} cannot be posed: {error}") from error

    def __call__(self, prompt: str | Chat, tools: Any = None) -> str:
        chat = _text_messages(prompt if is_chat(prompt) else [{"role": "user", "content": prompt}])
        if self._verbatim:
            return self._render(chat) if self.template else chat_text(chat)
        chat = without_nulls(chat)
        starts, texts = zip(*(self._split_start(turn["content"]) for turn in chat), strict=True)
        start, chat = max(starts), [turn | {"content": text} for turn, text in zip(chat, texts, strict=True)]
        if self.template is None:  # the tokenizer adds its own start and end
            text = chat_text(_with_tools(_with_calls(chat), tools))
            end = re.search(rf"({_TAG})\s*$", text) if self.model else None
            return text[: end.start()] if end and self._tokenizer.token_id(end[1]) in self._tokenizer.suffix else text
        text = self._already_templated(start, chat, tools) or self._in_template(chat, tools)
        return text if text.startswith(start) else start + text

    def _in_template(self, chat: list[Any], tools: Any) -> str:
        """Writes whatever the template would leave out into the messages."""
        calls = any(turn.get("tool_calls") for turn in chat)
        if calls and self._render(self._with_system(chat)) == self._render(self._with_system(_without_calls(chat))):
            chat = _with_calls(chat)
        plain = self._render(self._with_system(chat))
        if isinstance(tools, list) and (text := self._render(self._with_system(chat), tools=tools)) != plain:
            return text
        return self._render(self._with_system(_with_tools(chat, tools))) if tools else plain

    def _with_system(self, chat: list[Any]) -> list[Any]:
        """Joins the opening system messages into one or, if the template has no such role, into the next message."""
        while len(chat) > 1 and chat[0].get("role") == "system":
            if chat[1].get("role") != "system" and self._reads_system:
                break
            chat = [{**chat[1], "content": f"{chat[0]['content']}\n\n{chat[1]['content']}"}, *chat[2:]]
        return chat

    def _already_templated(self, start: str, chat: list[Any], tools: Any) -> str | None:
        """Returns a prompt that is in the template already, completed if it stops short of the model's turn."""
        text, (opening, closing) = chat[-1]["content"], self._frame
        end = next(iter(re.findall(_TAG, closing)), closing.strip())  # of the user's turn
        rest, opens = closing[closing.find(end) :], bool(start or re.match(rf"\s*(?:{_TAG})", text))
        if not end or not ((opens and end in text) or text.rstrip().endswith(rest.rstrip())):
            if _ANY_TURN.match(text.lstrip()):
                raise ValueError("it is in another chat template; give it as messages, or set text.chat_template False")
            return None
        names = re.findall(r'"name": "([^"]+)"', json.dumps(tools))
        if len(chat) > 1 or not all(name in text for name in names):
            raise ValueError(
                "it is in the chat template already, but lacks its other messages or tools; add them to it"
            )
        head, _, tail = text.rpartition(end)
        text = head + rest if rest.startswith(end + tail) else text
        own = self._split_start(opening)[0]
        return text if text.startswith(own) else own + text

    def _split_start(self, text: str) -> tuple[str, str]:
        """Returns the start token that opens a text, or "", and the rest."""
        start = ""
        while self.model and (tag := re.match(rf"\s*({_TAG}) ?", text)):
            added = self._tokenizer.token_id(tag[1]) in self._tokenizer.prefix
            if not added and not (self.template and tag[1] == self._start):
                break
            start, text = tag[1], text[tag.end() :]
        return start, text

    def _render(self, chat: Chat, **more: Any) -> str:
        assert self.template is not None
        return self.template(chat, **{**self._arguments, **more})

    @cached_property
    def _frame(self) -> tuple[str, str]:
        """What the template writes before and after a lone message from the user."""
        opening, _, closing = self._probe([{"role": "user", "content": _PROBE}]).rpartition(_PROBE)
        return opening, closing

    @cached_property
    def _reads_system(self) -> bool:
        return _PROBE in self._probe([{"role": "system", "content": _PROBE}, {"role": "user", "content": "?"}])

    def _probe(self, chat: Chat) -> str:
        try:
            return self._render(chat)
        except ValueError:
            return ""

    @cached_property
    def _start(self) -> str | None:
        return special_tokens(str(self.model)).get("bos_token")

    @cached_property
    def _tokenizer(self) -> PretrainedTokenizer:
        return PretrainedTokenizer(files.fetch(files.home_of(str(self.model), "tokenizer.json"), "tokenizer.json"))


def _text_messages(chat: Chat) -> list[Any]:
    for turn in chat:
        parts = turn["content"] if isinstance(turn.get("content"), list) else ()
        if kinds := {part.get("type") for part in parts} - {"text", None}:
            raise ValueError(f"it has a part of type {kinds.pop()}, and the model reads only text")
    return [{**turn, "content": message_text(turn)} for turn in chat]


def _with_tools(chat: list[Any], tools: Any) -> list[Any]:
    listed = tools if isinstance(tools, str) else json.dumps(tools, ensure_ascii=False)
    return [{"role": "system", "content": f"You can call these tools:\n{listed}"}, *chat] if tools else chat


def _without_calls(chat: list[Any]) -> list[Any]:
    return [{name: value for name, value in turn.items() if name != "tool_calls"} for turn in chat]


def _with_calls(chat: list[Any]) -> list[Any]:
    """Moves each message's calls of tools into its text."""
    calls = (json.dumps(turn["tool_calls"], ensure_ascii=False) if turn.get("tool_calls") else "" for turn in chat)
    return [turn | {"content": turn["content"] + own} for turn, own in zip(_without_calls(chat), calls, strict=True)]
