"""Every registered sampler and learner keeps its contract, and each clause catches a part that breaks it."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from magellax.engine.curricula import CURRICULA, Curriculum, Distribution, Magellan, Uniform
from magellax.engine.learners import LEARNERS, Passes
from magellax.engine.testing import TableBackbone, check_backbone, check_curriculum, check_learner
from magellax.models import PAD
from tests.engine.toy import BACKBONE, FROZEN


@pytest.mark.parametrize("name", CURRICULA)
def test_every_curriculum_keeps_the_contract(name):
    curriculum = CURRICULA[name]()
    check_curriculum(curriculum.replace(pool_size=128) if getattr(curriculum, "pool_size", None) else curriculum)


def test_pooled_magellan_keeps_the_contract():
    check_curriculum(Magellan(pool_size=8))


def entries(probability, uniform):
    return Distribution(jnp.arange(len(probability)), probability, jnp.zeros(len(probability)), jnp.float32(uniform))


class Leaks(Curriculum):
    def distribution(self, state, context):
        return entries(jnp.array([0.2]), 0.7)


class DrawsOtherwise(Curriculum):
    def draw(self, state, context, key, count):
        draws = super().draw(state, context, key, count)
        return draws._replace(index=jnp.maximum(draws.index, 1))


class DividesByZero(Curriculum):
    def distribution(self, state, context):
        scores = context.predict(context.goals.at(jnp.arange(3)), False)
        return entries(scores / scores.sum(), 0)


class DrawsSpareRoom(Curriculum):
    def distribution(self, state, context):
        return entries(jnp.full(context.goals.capacity, 1 / context.goals.capacity), 0)


class Counts(Curriculum):
    def init(self, context, key):
        return jnp.zeros(context.goals.capacity, jnp.int32)


class ChangesType(Counts):
    def observe(self, state, context, episodes):
        return state * 0.5


class HoldsNaN(Curriculum):
    def init(self, context, key):
        return jnp.float32(jnp.nan)


class HoldsKey(Curriculum):
    def init(self, context, key):
        return key


class Peeks(Curriculum):
    def init(self, context, key):
        return context.labels.of(context.goals.at(jnp.arange(3)))


class PlaysForFree(Curriculum):
    def refresh(self, state, context, key):
        context.play(context.goals.at(jnp.arange(3)), key)
        return state


class ClingsToOldGoals(Curriculum):
    def distribution(self, state, context):
        return entries(jnp.full(12, 1 / 12), 0)


@pytest.mark.parametrize(
    ("broken", "clause"),
    [
        (Leaks, "sum to 1"),
        (DrawsOtherwise, "follow the probabilities"),
        (DividesByZero, "when every score is 0"),
        (DrawsSpareRoom, "spare room .* in training"),
        (ChangesType, "shapes and dtypes"),
        (HoldsNaN, "checkpoint"),
        (HoldsKey, "key_data"),
        (Peeks, "expert_knowledge"),
        (PlaysForFree, "count the episodes played"),
        (ClingsToOldGoals, "spare room .* on fewer, new goals"),
        (Counts, "refuse a goal space too large"),
    ],
)
def test_a_broken_curriculum_is_caught(broken, clause):
    with pytest.raises(AssertionError, match=clause):
        check_curriculum(broken())


def test_jit_tells_curricula_with_the_same_fields_apart():
    structures = [jax.tree.structure(sampler()) for sampler in (*CURRICULA.values(), Leaks, Counts)]
    assert all(structures.count(structure) == 1 for structure in structures)


def test_a_curriculum_is_passed_as_an_instance():
    with pytest.raises(AssertionError, match="subclass"):
        check_curriculum(Uniform)


@pytest.mark.parametrize("name", ["sil", "rehearsal", "sac"])  # test_ppo.py checks PPO
@pytest.mark.slow
def test_every_learner_finds_the_known_q_values(name):
    learner = LEARNERS[name](learning_rate=0.01, gamma=0.8, batch_size=32, replay_size=4096, target_rate=0.1)
    check_learner(learner.replace(initial_alpha=0.01) if name == "sac" else learner, gamma=0.8)


class Idle:
    def init(self, policy, rollout):
        return ()

    def q_values(self, critic):
        return critic

    def update(self, state, agent, policy, rollout, updates, key):
        return state, policy, {}

    def passes(self, rollout):
        return Passes(1, 1)


class Grows(Idle):
    def update(self, state, agent, policy, rollout, updates, key):
        return (*state, rollout), policy, {}


class LogsNaN(Idle):
    def update(self, state, agent, policy, rollout, updates, key):
        return state, policy, {"loss/mean": rollout.q.sum() / 0}


class HasNoCritic(Idle):
    def update(self, state, agent, policy, rollout, updates, key):
        score = policy.adapters["score"].at[:, agent.backbone.encode("on")[0]].add(5)
        return state, policy._replace(adapters=policy.adapters | {"score": score}), {}


@pytest.mark.parametrize(
    ("broken", "clause"),
    [
        (object, "must have init"),
        (Idle, "learn the rewarded action"),
        (Grows, "shapes and dtypes"),
        (LogsNaN, "loss/mean must be a finite"),
        (HasNoCritic, "true values"),
    ],
)
def test_a_broken_learner_is_caught(broken, clause):
    with pytest.raises(AssertionError, match=clause):
        check_learner(broken(), updates=2, gamma=0.8)


PROMPTS = np.int32([[0, 3, PAD], [1, 4, 9]])
CANDIDATES = np.int32([[[10], [PAD], [11]], [[11], [10], [PAD]]])


def test_the_table_backbone_keeps_the_contract():
    check_backbone(BACKBONE, FROZEN, PROMPTS, CANDIDATES)


@pytest.mark.parametrize(
    ("spoil", "clause"),
    [
        (lambda scores, prompt, candidates: scores / prompt.shape[1], "depend on padding"),
        (lambda scores, prompt, candidates: scores - scores.mean(axis=0), "the other rows"),
        (lambda scores, prompt, candidates: scores + jnp.arange(scores.shape[1]), "the order"),
        (lambda scores, prompt, candidates: scores + 0 * jnp.sqrt(scores**2), "finite"),
        (lambda scores, prompt, candidates: jnp.ones_like(scores), "reach every output"),
        (lambda scores, prompt, candidates: scores.astype(jnp.bfloat16), "float32"),
    ],
)
def test_a_broken_backbone_is_caught(spoil, clause):
    @dataclass(frozen=True)
    class Broken(TableBackbone):
        def score(self, frozen, adapters, prompt, candidates):
            scored = super().score(frozen, adapters, prompt, candidates)
            return scored._replace(scores=spoil(scored.scores, prompt, candidates))

    with pytest.raises(AssertionError, match=clause):
        check_backbone(Broken(BACKBONE.words), jax.device_put(FROZEN), PROMPTS, CANDIDATES)
