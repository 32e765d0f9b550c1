"""A model's tokenizer.json behind the `Tokenizer` protocol."""

import json
import re
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path

import numpy as np
import tokenizers

_WORD = "a"  # stands in for whatever text comes before a phrase
# The tags around thinking and answers are special tokens in some models, but a reward must see them.
_TAG = re.compile(r"think|thought|reasoning|answer|channel|<\|message\|>", re.IGNORECASE)


class PretrainedTokenizer:
    """Tokenizes phrases so that their tokens, joined, are those of the whole text."""

    def __init__(self, path: Path) -> None:
        try:
            self._tokenizer = tokenizers.Tokenizer.from_file(str(path))
        except Exception as error:  # the library raises nothing narrower
            raise ValueError(f"{path} is not a tokenizer ({error}); restore it or download it again") from error
        # A file can remember both from training, and either would change the text silently.
        self._tokenizer.no_truncation()
        self._tokenizer.no_padding()

        framed = self._tokenizer.encode(_WORD)
        own = [position for position, sequence in enumerate(framed.sequence_ids) if sequence is not None]
        if not own:
            raise ValueError(f"{path} has no token for {_WORD!r}; use a tokenizer that covers English text")
        self.prefix: tuple[int, ...] = tuple(framed.ids[: own[0]])
        self.suffix: tuple[int, ...] = tuple(framed.ids[own[-1] + 1 :])
        self.size: int = max(self._tokenizer.get_vocab().values()) + 1
        self._word_length = len(own)

    def encode(self, text: str) -> list[int]:
        """Returns a text's tokens, with no special tokens. Text that opens with whitespace continues other text."""
        if text[:1].isspace():
            # SentencePiece marks the start of a text with a space of its own, which a later phrase must not get.
            return self.encode_whole(_WORD + text)[self._word_length :]
        return self.encode_whole(text)

    def encode_whole(self, text: str) -> list[int]:
        """Returns the tokens of a text that nothing comes before, such as a chat template writes."""
        return self._tokenizer.encode(text, add_special_tokens=False).ids

    def token_id(self, token: str) -> int | None:
        return self._tokenizer.token_to_id(token)

    @cached_property
    def known(self) -> np.ndarray:
        """bool[size]: the ids that stand for a token. A vocabulary may have gaps."""
        return np.isin(np.arange(self.size), list(self._tokenizer.get_vocab().values()))

    @cached_property
    def unknown(self) -> int | None:
        """The token that replaces text outside the vocabulary."""
        model = json.loads(self._tokenizer.to_str())["model"]
        return self.token_id(model["unk_token"]) if model.get("unk_token") else model.get("unk_id")

    def decode(self, tokens: Sequence[int]) -> str:
        """Returns the text without its special tokens, but with the tags around thinking and answers."""
        shown = [token for token in tokens if token not in self._special or _TAG.search(self._special[token])]
        return self._tokenizer.decode(shown, skip_special_tokens=False)

    @cached_property
    def line_ends(self) -> tuple[int, ...]:
        """The tokens that end a line: those with a line break, and special ones such as the end of text."""
        texts = self._tokenizer.decode_batch([[token] for token in range(self.size)])
        return tuple(token for token, text in enumerate(texts) if "\n" in text or token in self._special)

    @cached_property
    def _special(self) -> dict[int, str]:
        added = self._tokenizer.get_added_tokens_decoder()
        return {token: one.content for token, one in added.items() if one.special}
