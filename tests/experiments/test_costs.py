import dataclasses

import jax
import numpy as np
import pytest

from magellax.engine.checkpoint import fingerprint
from magellax.engine.tuning import state_cost
from magellax.experiments import make_config
from magellax.experiments.run import costs
from magellax.experiments.run.assembly import plan_run
from magellax.experiments.run.costs import plan_to_fit
from magellax.models import Cost
from tests.experiments.doors import doors_config

SETTINGS = {
    "goals": "grasp",
    "learner": "sac",
    "curriculum": "magellan",
    "devices": 1,
    "rollout.envs": 3,
    "rollout.steps": 2,
    "learner.batch_size": 10,
    "estimator.batch_size": 4,
    "estimator.refresh_every": 40,
    "agent.critic_layers": (),
    "agent.competence_layers": (),
    "agent.micro_batch": 8,
}


@dataclasses.dataclass(frozen=True)
class Priced:
    """A backbone with round costs. A head with no hidden layer adds 10 forward and 20 backward."""

    embedding_bytes: float = 1e8
    width = 5

    def cost(self, prompt_tokens, candidates, candidate_tokens):
        return Cost(1000, 2000, 1e9) if candidates else Cost(100, 200, self.embedding_bytes)


@pytest.fixture(scope="module")
def planned():
    return plan_to_fit(make_config("default", SETTINGS))[1]


def priced(planned, critic="candidate", embedding_bytes=1e8, **parts):
    agent = planned.engine.agent
    agent = agent.replace(backbone=Priced(embedding_bytes), settings=agent.settings.replace(critic=critic))
    estimate = dataclasses.replace(planned, engine=planned.engine.replace(agent=agent, **parts))
    vars(estimate)["state"] = planned.state  # the priced backbone cannot be traced
    return estimate


def test_the_flops_of_an_update_match_a_count_by_hand(planned):
    engine, flops = planned.engine, priced(planned).update_flops()
    estimator = 4 * (110 + 220) + 4000 * 110 / 40
    judged = 1000 + 5 * 10
    assert flops == (6 + 20) * judged + 10 * (judged + 2000 + 5 * 20) + estimator

    next_value, critic, actor = 1000 + 5 * 110, 110 + 220, 1000 + 2000 + 5 * 110
    assert priced(planned, "pair").update_flops() == 6 * 1000 + 10 * (next_value + critic + actor) + estimator

    assert priced(planned, watchers={"again": engine.curriculum}).update_flops() - flops == 4000 * 110 / 40
    assert flops - priced(planned, estimator=engine.estimator.replace(adapters="frozen")).update_flops() == 4 * 200


def test_a_critic_that_trains_only_its_head_pays_for_no_backward_pass_of_the_backbone(planned):
    def cost(critic, trains):
        learner = planned.engine.learner.replace(critic_trains_adapters=trains)
        estimate = priced(planned, critic, embedding_bytes=3e9, learner=learner)
        return np.array([estimate.update_flops(), state_cost(estimate.engine.agent, learner, 5).backward_bytes])

    assert (cost("pair", True) - cost("pair", False)).tolist() == [10 * 200, 2e9]
    assert np.array_equal(cost("candidate", True), cost("candidate", False))  # the actor needs that pass


def test_an_episodes_time_counts_its_share_of_updates_and_of_evaluations(planned, monkeypatch):
    monkeypatch.setattr(costs, "matmul_rate", lambda size: 1 / 0.3)
    estimate, env, evaluation = priced(planned), planned.engine.env, planned.config.evaluation
    evaluated = sum(evaluation.counts(env).values()) * len(env.categories) / evaluation.every
    each_step = estimate.update_flops() / 6 + evaluated * 1000
    assert estimate.unit_seconds == pytest.approx(each_step * (env.max_steps + 1) / 2)
    in_steps = dataclasses.replace(estimate, config=dataclasses.replace(planned.config, episodes=None, env_steps=9))
    assert in_steps.unit_seconds == pytest.approx(each_step + evaluated * 1000 * (env.max_steps - 1) / 2)


def test_memory_follows_the_micro_batch_and_a_refusal_names_the_largest_part(planned):
    estimate = priced(planned)
    gradients = 2 * sum(4 * leaf.size for leaf in jax.tree.leaves(estimate.state.policy))
    assert estimate.memory.activations == 8e9 + gradients
    assert estimate.memory.state == 2 * sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(planned.state))
    estimate.check_fit(estimate.memory.total)
    with pytest.raises(ValueError, match=r"there is 4.0 GB; use a lower --agent.micro-batch$"):
        estimate.check_fit(4 * 10**9)

    paper = dataclasses.replace(planned, config=make_config("paper"))
    vars(paper).update(state=planned.state, memory=estimate.memory)
    with pytest.raises(ValueError, match=r"use a lower --agent.micro-batch, or --backbone.remat True$"):
        paper.check_fit(4 * 10**9)
    with pytest.raises(ValueError, match=r"use a lower --learner\.replay-size"):
        planned.check_fit(10**6)


def test_frozen_weights_are_split_only_when_they_do_not_fit(monkeypatch):
    config = doors_config(devices=2, **{"agent.micro_batch": 1})  # so that no split changes the activations
    whole = plan_to_fit(config)[1]
    monkeypatch.setattr(costs, "memory_limit", lambda device: whole.memory.total - 1)
    split = plan_to_fit(config)[1]
    assert [estimate.engine.agent.batching.size("model") for estimate in (whole, split)] == [1, 2]
    assert split.memory.frozen < 0.7 * whole.memory.frozen
    with pytest.raises(ValueError, match="this run needs"):
        plan_to_fit(dataclasses.replace(config, frozen_shards=1))
    with pytest.raises(ValueError, match="must divide the 2 devices"):
        plan_to_fit(doors_config(devices=2, frozen_shards=3))


def test_the_fingerprint_sees_other_weights_but_not_their_precision(planned):
    engine, config = planned.engine, planned.config
    other = plan_run(dataclasses.replace(config, backbone=dataclasses.replace(config.backbone, base_seed=1))).engine
    assert fingerprint(other) != fingerprint(engine)
    rounded = jax.tree.map(
        lambda x: np.asarray(x).astype("bfloat16") if x.dtype == "float32" else x, engine.agent.frozen
    )
    assert fingerprint(engine.replace(agent=engine.agent.replace(frozen=rounded))) == fingerprint(engine)
