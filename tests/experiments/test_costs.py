import dataclasses
import types

import jax
import numpy as np
import pytest

from magellax.engine.checkpoint import fingerprint
from magellax.engine.tuning import policy_cost
from magellax.experiments import make_config
from magellax.experiments.run.assembly import plan_run
from magellax.experiments.run.costs import check_fit, estimate_memory, random_episode_steps, step_flops
from magellax.models import Cost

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
STATE = types.SimpleNamespace(learner=np.zeros(9), collector=(), estimator=(), curriculum=(), watchers={})


class Priced:
    """A backbone with round costs. A head with no hidden layer adds 10 forward and 20 backward."""

    width = 5

    def cost(self, prompt_tokens, candidates, candidate_tokens):
        return Cost(1000, 2000, 1e9) if candidates else Cost(100, 200, 1e8)


@pytest.fixture(scope="module")
def plan():
    return plan_run(make_config("default", SETTINGS))


def priced(plan, **agent):
    model = plan.engine.agent
    return plan.engine.replace(agent=model.replace(backbone=Priced(), settings=model.settings.replace(**agent)))


def test_a_random_grasp_episode_lasts_two_or_three_steps(plan):
    assert 2.8 < random_episode_steps(plan.engine.env, plan.goals[0]) < 3  # the limit is 3, and few succeed in 2


def test_step_flops_match_a_count_by_hand(plan):
    goals = plan.goals[0]
    estimator = 4 * (110 + 220) + 4000 * 110 / 40
    judged = 1000 + 5 * 10
    assert step_flops(priced(plan), goals) == (6 + 20) * judged + 10 * (judged + 2000 + 5 * 20) + estimator

    next_value, critic, actor = 1000 + 5 * 110, 110 + 220, 1000 + 2000 + 5 * 110
    assert step_flops(priced(plan, critic="pair"), goals) == 6 * 1000 + 10 * (next_value + critic + actor) + estimator

    watched = priced(plan).replace(watchers={"again": plan.engine.curriculum})
    assert step_flops(watched, goals) - step_flops(priced(plan), goals) == 4000 * 110 / 40
    frozen = priced(plan).replace(estimator=plan.engine.estimator.replace(adapters="frozen"))
    assert step_flops(priced(plan), goals) - step_flops(frozen, goals) == 4 * 200


def test_a_critic_that_trains_only_its_head_pays_for_no_backward_pass_of_the_backbone(plan):
    class CostlyPairs(Priced):
        def cost(self, prompt_tokens, candidates, candidate_tokens):
            return Cost(1000, 2000, 1e9) if candidates else Cost(100, 200, 3e9)

    def costs(critic, trains):
        engine = priced(plan, critic=critic)
        agent = engine.agent.replace(backbone=CostlyPairs())
        engine = engine.replace(agent=agent, learner=engine.learner.replace(critic_trains_adapters=trains))
        return np.array([step_flops(engine, plan.goals[0]), policy_cost(agent, engine.learner, 5).backward_bytes])

    assert (costs("pair", True) - costs("pair", False)).tolist() == [10 * 200, 2e9]
    assert np.array_equal(costs("candidate", True), costs("candidate", False))  # the actor needs that pass


def test_memory_follows_the_micro_batch_and_a_refusal_names_it(plan):
    memory, config = estimate_memory(priced(plan), plan.goals[0], [np.zeros(1000, np.float32)]), make_config("paper")
    assert (memory.activations, memory.state) == (8e9, 8000)
    check_fit(memory, 10**10, config, STATE)
    with pytest.raises(
        ValueError, match=r"there is 4.0 GB; use a lower --agent.micro-batch, or --backbone.remat True$"
    ):
        check_fit(memory, 4 * 10**9, config, STATE)
    with pytest.raises(ValueError, match=r"use a lower --learner\.replay-size"):
        check_fit(memory._replace(state=1e12), 4 * 10**9, config, STATE)


def test_the_fingerprint_sees_other_weights_but_not_their_precision(plan):
    engine, config = plan.engine, make_config("default", SETTINGS)
    other = plan_run(dataclasses.replace(config, backbone=dataclasses.replace(config.backbone, base_seed=1))).engine
    assert fingerprint(other) != fingerprint(engine)
    rounded = jax.tree.map(
        lambda x: np.asarray(x).astype("bfloat16") if x.dtype == "float32" else x, engine.agent.frozen
    )
    assert fingerprint(engine.replace(agent=engine.agent.replace(frozen=rounded))) == fingerprint(engine)
