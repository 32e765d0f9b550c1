"""Eight updates of the paper's agent against the authors' own code, which peers/record_magellan.py recorded.

Both start from the same weights and get the same batches. As in their code, prompts have no special tokens, and a
next state has the current state's candidates.
"""

import json
from itertools import pairwise
from pathlib import Path
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.flatten_util import ravel_pytree

from magellax.engine import AgentSettings, Estimator, Network
from magellax.engine.agent import Agent
from magellax.engine.batching import Batching, make_mesh
from magellax.engine.buffers import Ring
from magellax.engine.curricula.pool import absolute_learning_progress
from magellax.engine.estimator import Attempt, network_at, predict
from magellax.engine.learners import SAC
from magellax.engine.rollout import Rollout
from magellax.envs import Outcome, Text
from magellax.experiments import make_config
from magellax.models import Lexicon
from tests.models.pretrained.fixtures import STATES, load, noise, quick_jit

THEIRS = json.loads(Path(__file__).with_name("authors.json").read_text())
PHRASES = ["", *(text for state in STATES for text in (state["prompt"], *state["candidates"]))]
PROMPTS = np.array([[PHRASES.index(state["prompt"])] for state in STATES])
CANDIDATES = np.array([[*map(PHRASES.index, one["candidates"]), *[0] * 5][:5] for one in STATES])[..., None]


def head(name, *widths):
    def layer(number, inputs, outputs):
        weight, bias = noise(f"{name} {number} weight", (outputs, inputs)), noise(f"{name} {number} bias", (outputs,))
        return {"kernel": weight.T * inputs**-0.5, "bias": bias * outputs**-0.5}

    return {"params": {f"Dense_{n}": layer(n, *pair) for n, pair in enumerate(pairwise(widths))}}


def rollout_of(batch):
    state, done, zeros = np.array(batch["state"]), np.array(batch["done"]), np.zeros(len(batch["done"]), np.float32)
    outcome = Outcome(np.float32(batch["reward"]), np.bool(batch["reward"]), done, done & False)
    texts = Text(PROMPTS[state], CANDIDATES[state]), Text(PROMPTS[batch["next"]], CANDIDATES[state])
    step = Rollout(texts[0], np.array(batch["action"]), zeros, zeros, zeros, outcome, texts[1])
    return jax.tree.map(lambda x: jnp.asarray(x)[None], step)


def moments(tree):
    whole = ravel_pytree(tree)[0]
    return jnp.stack([jnp.linalg.norm(whole), whole.sum()])


def test_losses_gradients_and_alp_are_those_of_the_authors_code(monkeypatch):
    for name in ("sample", "sample_recent"):  # each buffer holds one batch
        monkeypatch.setattr(Ring, name, lambda ring, key, count: ring.rows)
    settings, paper, (backbone, frozen, adapters) = THEIRS["settings"], make_config("paper"), load("t5")
    tokenizer = SimpleNamespace(prefix=(), suffix=(), encode=backbone.tokenizer.encode)
    lexicon = Lexicon.build(tokenizer, PHRASES, lambda lengths: (lengths.max(), lengths[CANDIDATES].max()))
    assert isinstance(paper.agent, AgentSettings) and isinstance(paper.learner, SAC)
    agent = Agent(frozen, lexicon, paper.agent, backbone, Batching(6, make_mesh(jax.devices()[:1])))
    rates = {"learning_rate": settings["rate"], "batch_size": 6}
    learner = paper.learner.replace(replay_size=6, n_step=1, alpha_learning_rate=settings["alpha_rate"], **rates)
    learner = learner.replace(gamma=settings["gamma"], actor_start=settings["actor_start"])
    estimator: Estimator = paper.estimator.replace(memory=6, queue_length=settings["queue_length"], **rates)

    @quick_jit
    def update(agent, policy, state, estimates, rollout, done):
        key = jax.random.key(0)
        state, policy, logged = learner.update(state, agent, policy, rollout, done, key)
        attempts = Attempt(rollout.text.prompt[0], rollout.outcome.success[0])
        estimates = estimator.update(estimates, agent, policy, attempts, jnp.ones(6, bool), key)[0]
        estimates = estimator.enqueue(estimates, (done + 1) % settings["refresh_every"] == 0)
        now, old = jax.lax.map(
            lambda old: predict(agent, network_at(estimates, old), PROMPTS), jnp.array([False, True])
        )
        found = {
            "critic loss": logged["loss/critic"],
            "actor loss": logged["loss/actor"],
            "alpha": logged["alpha"],
            "critic's head": moments(state.critic_adam.mu),
            "actor's adapters": moments(state.actor_adam.mu),
            "estimator's head": moments(estimates.adam.mu.head),
            "estimator's adapters": moments(estimates.adam.mu.adapters),
        }
        refreshed = {"competence": now, "alp": absolute_learning_progress(now, old, paper.curriculum.alp_floor)}
        return policy, state, estimates, found, refreshed

    policy = Network(adapters, head("critic", backbone.width, 1024, 1024, 1))
    negated = jax.tree.map_with_path(lambda path, x: -x if path[-1].key == "b" else x, adapters)
    first = Network(negated, head("sr", backbone.width, 128, 1))
    state = learner.init(policy, rollout_of(THEIRS["updates"][0]["batch"]))
    estimates = estimator.init(agent, policy, jnp.asarray(PROMPTS[0]), jax.random.key(0), first)
    for done, theirs in enumerate(THEIRS["updates"]):
        policy, state, estimates, found, refreshed = update(
            agent, policy, state, estimates, rollout_of(theirs["batch"]), done
        )
        for name, ours in (found | refreshed if (done + 1) % settings["refresh_every"] == 0 else found).items():
            assert np.asarray(ours) == pytest.approx(theirs["results"][name], rel=2e-3, abs=1e-4), (done, name)
    last = THEIRS["updates"][-1]["results"]
    assert min(last["alp"]) > 0 and any(last["critic's adapters"]) == learner.critic_trains_adapters
