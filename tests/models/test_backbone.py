"""The assertions at the border of a backbone."""

import numpy as np
import pytest

from magellax.models.builtin import BuiltinSettings
from magellax.models.builtin.backbone import load_builtin_for_text
from magellax.models.pretrained import describe_pretrained
from tests.models.pretrained.fixtures import TINY_T5

PROMPT, CANDIDATES = np.zeros((2, 5), np.int32), np.zeros((2, 3, 4), np.int32)


@pytest.fixture(scope="module")
def backbones():
    return load_builtin_for_text("tiny", BuiltinSettings(), ["a"]), describe_pretrained(TINY_T5)


@pytest.mark.parametrize(
    ("prompt", "candidates", "message"),
    [
        (PROMPT[0], CANDIDATES, r"prompt must be \[batch, tokens\]"),
        (np.float32(PROMPT), CANDIDATES, "prompt must hold token ids"),
        (PROMPT, CANDIDATES[:1], r"candidates must be \[batch, candidates, tokens\]"),
        (PROMPT, np.float32(CANDIDATES), "candidates must hold token ids"),
    ],
)
def test_tokens_of_a_wrong_shape_or_type_are_named(backbones, prompt, candidates, message):
    for backbone, frozen in backbones:
        with pytest.raises(AssertionError, match=message):
            backbone.score(frozen, None, prompt, candidates)
