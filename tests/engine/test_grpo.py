"""GRPO's loss and gradients against TRL's, which peers/trl_peer.py recorded, and its parts by hand."""

import json
from pathlib import Path
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from magellax.engine import Agent, AgentSettings, Network, completions
from magellax.engine.batching import Batching, make_mesh
from magellax.engine.completions import Groups, WritingAgent
from magellax.engine.learners import GRPO
from magellax.engine.learners.grpo import group_advantages
from magellax.envs import Outcome, Text
from magellax.models import PAD, Lexicon, Sampling
from tests.models.pretrained.fixtures import assert_close, load, quick_jit, sample_gradients

TRL = json.loads(Path(__file__).with_name("trl_losses.json").read_text())
VARIANTS = {
    "dapo": {"clip_high": 0.28},
    "grpo": {"mean_over": "completions", "kl_weight": 0.3},
    "dr-grpo": {"mean_over": "max-tokens", "scale_advantages": False, "clip": 0.1},
}


def groups(rewards=TRL["rewards"]):
    """The fixed batch. A reward of None leaves its completion out."""
    reward = np.array(rewards, np.float32)
    tokens = np.array([row + [PAD] * (6 - len(row)) for row in TRL["completions"]]).reshape(3, 4, 6)
    text = Text(np.broadcast_to(np.arange(3)[:, None, None], (3, 4, 1)), np.ones((3, 4, 1, 1), int))
    outcome, old = (
        Outcome(np.nan_to_num(reward), reward >= 1, reward < 9, reward > 9),
        np.reshape(TRL["old"], (3, 4, 6)),
    )
    return jax.tree.map(lambda x: jnp.swapaxes(x, 0, 1), Groups(text, tokens, old, -old, outcome, ~np.isnan(reward)))


@pytest.fixture(scope="module")
def model():
    backbone, frozen, adapters = load("llama")
    tokenizer = SimpleNamespace(prefix=(), suffix=(), encode=lambda phrase: TRL["prompts"][int(phrase)])
    lexicon = Lexicon.build(tokenizer, ["0", "1", "2"], lambda lengths: (lengths.max(), 1))
    agent = Agent(frozen, lexicon, AgentSettings(micro_batch=8), backbone, Batching(8, make_mesh(jax.devices()[:1])))
    return WritingAgent(**vars(agent), sampling=Sampling(6, temperature=0.8, stops=(1,))), adapters


@pytest.mark.parametrize(("name", "micro_batch"), [("dapo", 8), ("dapo", 1), ("grpo", 3), ("dr-grpo", 8)])
def test_the_loss_and_its_gradient_equal_trls(model, name, micro_batch):
    (agent, adapters), learner = model, GRPO(max_tokens=6, **VARIANTS[name])
    agent = agent.replace(settings=AgentSettings(micro_batch=micro_batch))

    def gradient(agent, adapters):
        batch, off = learner.batch(groups()), jax.tree.map(jnp.zeros_like, adapters)
        return learner.gradient(agent, adapters, batch, learner.kl_weight and learner.reference(agent, off, batch))

    loss, gradients, kl = quick_jit(gradient)(agent, adapters)
    assert loss == pytest.approx(TRL[name]["loss"], abs=1e-5) and (kl > 0) == (name == "grpo")
    assert_close(sample_gradients(agent.backbone, gradients), np.array(TRL[name]["gradients"]), 2e-3)


def test_a_group_is_cut_into_even_parts_that_fit_the_micro_batch(model):
    def split(micro_batch, group):
        found = model[0].replace(settings=AgentSettings(micro_batch=micro_batch)).training_split(group)
        return found.parts, found.size, found.batching.micro_batch

    assert [split(16, 8), split(8, 8), split(3, 8), split(4, 5), split(1, 4)] == [
        (1, 8, 2),
        (1, 8, 1),
        (3, 3, 1),
        (2, 3, 1),
        (4, 1, 1),
    ]
    cut, rows = model[0].replace(settings=AgentSettings(micro_batch=4)).training_split(5), np.arange(10).reshape(2, 5)
    assert cut.cut(rows, PAD).tolist() == [[0, 1, 2], [3, 4, PAD], [5, 6, 7], [8, 9, PAD]]
    np.testing.assert_array_equal(cut.join(cut.cut(rows, PAD), 5), rows)


def test_a_group_that_is_sampled_in_parts_is_the_same_under_any_micro_batch(model, monkeypatch):
    monkeypatch.setattr(completions, "_MAX_SAMPLED_TOKENS", 18)  # three completions of six tokens

    def written(micro_batch):
        agent = model[0].replace(settings=AgentSettings(micro_batch=micro_batch))
        write = quick_jit(
            lambda agent: agent.write(Network(model[1], None), np.arange(3)[:, None], jax.random.key(0), 5)
        )
        return np.asarray(write(agent).tokens)

    tokens = written(1)
    np.testing.assert_array_equal(tokens, written(64))
    assert tokens.shape == (3, 5, 6) and len(np.unique(tokens.reshape(15, 6), axis=0)) == 15


def test_advantages_by_hand():
    reward = jnp.array([[1.0, 0.0, 7.0], [0.1, 0.1, 0.1], [5.0, 9.0, 9.0], [3.0, 3.0, 3.0]])
    counted = jnp.array([[True, True, False], [True] * 3, [True, False, False], [False] * 3])
    assert group_advantages(reward, counted, scaled=False).tolist() == [[0.5, -0.5, 0], *[[0, 0, 0]] * 3]
    np.testing.assert_allclose(group_advantages(reward, counted, scaled=True)[0], [0.707, -0.707, 0], atol=1e-3)


def test_a_completion_with_no_reward_has_no_tokens_to_learn_from():
    batch = GRPO().batch(groups([[1, None, 0, 0], [1, 1, 1, 1], [None] * 4]))
    assert (batch.tokens != PAD).any(axis=-1).tolist() == [[True, False, True, True], [True] * 4, [False] * 4]


def test_dynamic_sampling_steps_only_on_a_full_batch_of_groups_with_a_signal(model):
    (agent, adapters), learner = model, GRPO(max_tokens=6, dynamic_sampling=True, epochs=2)
    policy, update = Network(adapters, None), quick_jit(learner.update)
    state, steps = learner.init(policy, groups()), []
    for rewards in (TRL["rewards"], [[0] * 4] * 3, TRL["rewards"], TRL["rewards"]):  # 2, 0, 2 and 2 have a signal
        state, changed, logged = update(state, agent, policy, groups(rewards), 0, None)
        moved = not jax.tree.all(jax.tree.map(np.array_equal, changed, policy))
        steps.append((moved, int(state.adam.count), int(state.waiting.advantage.any(axis=1).sum())))
    assert steps == [(False, 0, 2), (False, 0, 2), (True, 2, 0), (False, 2, 2)]
    assert logged["no_signal"] == pytest.approx(1 / 3) and logged["reward"] == pytest.approx(6.75 / 12)
    assert logged["length"] == pytest.approx(np.mean(list(map(len, TRL["completions"]))))
