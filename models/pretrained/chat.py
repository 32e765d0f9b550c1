"""A model's chat template, and the tokens that end its replies, from the files that transformers reads them from."""

import json
from collections.abc import Mapping, Sequence
from datetime import datetime
from typing import Any, NoReturn

import jinja2
import jinja2.ext
import jinja2.sandbox

from magellax.models.pretrained import files
from magellax.models.pretrained.tokenizer import PretrainedTokenizer
from magellax.models.writing import Frame

Messages = Sequence[Mapping[str, Any]]

_PROBE = "PROBE"
_TEMPLATE = "chat_template.jinja"


class _Generation(jinja2.ext.Extension):
    """Accepts the block with which a template marks the assistant's words for supervised training."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Any) -> Any:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


class ChatTemplate:
    """Writes what transformers' `apply_chat_template` does with `add_generation_prompt`."""

    def __init__(self, model: str, source: str) -> None:
        sandbox = jinja2.sandbox.ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=[_Generation, jinja2.ext.loopcontrols]
        )
        sandbox.filters["tojson"] = lambda value, **options: json.dumps(value, **{"ensure_ascii": False} | options)
        sandbox.globals |= {"raise_exception": _refuse, "strftime_now": datetime.now().strftime}
        self._model, self._special = model, special_tokens(model)
        try:
            self._template = sandbox.from_string(source)
        except jinja2.TemplateError as error:
            raise ValueError(f"the chat template of {model} cannot be read ({error}); restore it") from error

    def __call__(self, messages: Messages, **arguments: Any) -> str:
        usual = {"tools": None, "documents": None, "add_generation_prompt": True, **self._special}
        try:
            return self._template.render(usual | arguments | {"messages": messages})
        except (jinja2.TemplateError, TypeError) as error:
            raise ValueError(f"the chat template of {self._model} refuses these messages ({error})") from error


def chat_template(model: str) -> ChatTemplate | None:
    """None for a model that has no template, such as one that was never tuned to chat."""
    if files.has(home := files.home_of(model, _TEMPLATE), _TEMPLATE):
        return ChatTemplate(model, files.fetch(home, _TEMPLATE).read_text(encoding="utf-8"))
    source = files.optional_json(model, "tokenizer_config.json").get("chat_template")
    if isinstance(source, list):
        source = next((one["template"] for one in source if one["name"] == "default"), None)
    return ChatTemplate(model, source) if source else None


def chat_frame(model: str, tokenizer: PretrainedTokenizer) -> Frame | None:
    """Reads a template's marks off short chats. None for a model that has no template."""
    if (template := chat_template(model)) is None:
        return None
    chat = [{"role": role, "content": _PROBE} for role in ("user", "assistant", "user")]
    # A conversation gives thinking its own budget, so a template's own is turned off.
    first, second = (template(chat[:count], enable_thinking=False).split(_PROBE) for count in (1, 3))
    if (len(first), len(second)) != (2, 4):
        raise ValueError(f"the chat template of {model} does not write each message once; use another model")
    return Frame(tuple(tokenizer.encode_whole(first[0])), *(tuple(tokenizer.encode(x)) for x in (first[1], second[2])))


def special_tokens(model: str) -> dict[str, str]:
    """The text of bos_token, eos_token and the like."""
    named = files.optional_json(model, "special_tokens_map.json") | files.optional_json(model, "tokenizer_config.json")
    tokens = {name: value.get("content") if isinstance(value, dict) else value for name, value in named.items()}
    return {name: text for name, text in tokens.items() if name.endswith("_token") and isinstance(text, str)}


def end_tokens(model: str, tokenizer: PretrainedTokenizer) -> tuple[int, ...]:
    """Every file that names an end of text counts, as a chat model's config often names only its base's."""
    ends = [tokenizer.token_id(special_tokens(model).get("eos_token", ""))]
    for name in ("config.json", "generation_config.json"):
        listed = files.optional_json(model, name).get("eos_token_id")
        ends += listed if isinstance(listed, list) else [listed]
    return tuple(sorted({token for token in ends if token is not None}))


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)
