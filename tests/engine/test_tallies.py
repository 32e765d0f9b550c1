"""The count of tokens, and the sample of written episodes."""

import jax
import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from magellax.engine.tallies import EACH, Sample, Tokens
from magellax.envs import Text
from magellax.models import Lexicon
from tests.engine.tables import one_step

offered = jax.jit(Sample.offered)


def test_tokens_are_those_of_prompts_and_candidates_and_outgrow_32_bits():
    lexicon = Lexicon(np.zeros((6, 3), np.int32), np.array([0, 2, 3, 1, 1, 0]), 9, 3)  # a start token, and no end
    text = Text(np.array([[[1, 2], [0, 0]]]), np.array([[[[3], [2]], [[0], [0]]]]))  # the second step is padding
    rollout = one_step()._replace(text=text)
    assert Tokens.none().counted(lexicon, rollout).counted(lexicon, rollout).per_update() == (6, 4)
    nearly = Tokens.none()._replace(prompts=np.array([2**32 - 1, 1], np.uint32))
    assert jax.jit(Tokens.counted)(nearly, lexicon, rollout).per_update() == (2**33 + 5, 4)


@given(st.lists(st.sampled_from([-1.5, 0.0, 0.25, 1.0, np.nan]), min_size=18, max_size=18))
def test_the_sample_has_the_best_and_the_worst_of_all_that_had_a_reward(rewards):
    rewards, sample = np.float32(rewards), Sample.empty(np.zeros(6, np.int32))
    for some in np.arange(18).reshape(3, 6):
        sample = offered(sample, some, rewards[some], jax.random.key(some[0]))
    best, worst, drawn = (kept[lot > 0] for kept, lot in zip(*jax.device_get(sample[::2]), strict=True))
    ordered = np.sort(rewards[~np.isnan(rewards)]).tolist()
    assert (rewards[best].tolist(), rewards[worst].tolist()) == (ordered[::-1][:EACH], ordered[:EACH])
    assert len(set(drawn)) == len(best) and not np.isnan(rewards[drawn]).any()


def test_the_random_ones_are_drawn_apart_from_the_ties():
    some = np.arange(200, dtype=np.int32)
    best, worst, drawn = offered(Sample.empty(some), some, np.float32(some % 2), jax.random.key(0)).episodes.tolist()
    assert len(set(drawn) - {*best, *worst}) > EACH / 2
