import jax
import jax.numpy as jnp
import numpy as np
import pytest
from pytest import approx

from magellax.engine import AgentSettings, RolloutSettings
from magellax.engine.agent import Network
from magellax.engine.collectors import Actor, Episodic, GoalSource
from magellax.engine.collectors.episodic import reset_batch, roll_out
from magellax.engine.curricula import Draws
from magellax.envs import GoalList, Text
from magellax.models import PAD
from tests.engine.toy import BACKBONE, ENV, FROZEN, build

KEY = jax.random.key(0)
HEAD = {"params": {"Dense_0": {"kernel": np.eye(8, 1, dtype=np.float32), "bias": np.zeros(1, np.float32)}}}


def test_episodes_report_their_own_goal_expectation_and_advantage():
    """The policy always goes left, and every Q is 0.25."""
    agent = build(agent=AgentSettings(critic_layers=())).agent
    score = np.zeros(FROZEN.shape[:2], np.float32)
    score[:, BACKBONE.encode("left")] = 50
    policy = Network({"hidden": -FROZEN, "score": score}, HEAD)
    goals = GoalList.of([[2, 0], [1, 1], [0, 0]])  # won in two steps, lost in one, and cut after three

    @jax.jit
    def play():
        players = reset_batch(ENV, goals, Draws(jnp.array([0]), jnp.array([0.9])), KEY)
        draws = Draws(jnp.array([0, 1, 2, 1, 1, 0])[:, None], jnp.arange(6)[:, None] / 10)
        actor = Actor(ENV, agent, None, policy, None, lambda critic: critic + 0.25)
        return roll_out(actor, players, goals, draws, KEY)

    players, rollout, episodes = jax.device_get(play())
    assert episodes.ended.tolist() == [0, 1, 1, 0, 0, 1]
    assert episodes.index[episodes.ended].tolist() == [0, 1, 2] and players.draws.index == 0
    assert episodes.success[episodes.ended].tolist() == [1, 0, 0]
    assert episodes.expected[episodes.ended] == approx([0.9, 0.1, 0.2])
    assert episodes.advantage[episodes.ended] == approx([0.75 / 2, 0, 0])
    assert rollout.outcome.truncated.ravel().tolist() == [0, 0, 0, 0, 0, 1]
    # The text that ended an episode is kept, though the next step reads a new goal.
    assert rollout.next_text.prompt[1, 0].tolist() == [3, 4, 10] and rollout.text.prompt[2, 0].tolist() == [2, 5, 0]


def test_a_steps_news_is_what_it_changed_in_the_prompt_and_never_the_next_goal():
    """Each episode has three steps, of which the first adds a word."""
    agent = build(agent=AgentSettings(critic_layers=())).agent
    policy = Network(BACKBONE.init_adapters(FROZEN, KEY), HEAD)
    actor = Actor(ENV, agent, RolloutSettings(envs=2, steps=4), policy, None, lambda critic: critic)
    source = GoalSource(GoalList.of([[0, 0]]), lambda key, count: Draws(jnp.zeros(count, int), jnp.zeros(count)), False)
    _, experience = jax.jit(lambda: Episodic().collect(Episodic().init(actor, source, KEY), actor, source, KEY))()
    news = experience.episodes.news
    again = list(BACKBONE.encode("again"))
    assert [row[row != PAD].tolist() for row in np.asarray(news)] == [again] * 2 + [[]] * 4 + [again] * 2


@pytest.mark.parametrize("critic", ["candidate", "pair"])
def test_each_critic_reads_the_vector_it_should(critic):
    agent = build(agent=AgentSettings(critic=critic, critic_layers=())).agent
    policy = Network(BACKBONE.init_adapters(FROZEN, KEY), HEAD)
    text = Text(np.array([[2, 4, 0], [3, 5, 10]]), np.array([[[11], [0], [12]], [[12], [11], [0]]]))

    def q(prompt, action):
        words, [action] = BACKBONE.encode(prompt), BACKBONE.encode(action)
        return FROZEN[[*words, action], 0, 0].sum() if critic == "pair" else FROZEN[words, action, 0].sum()

    wanted = [q("once red", "left"), q("once red", "right"), *(q("twice green again", a) for a in ("right", "left"))]
    judged, taken = jax.jit(
        lambda: (agent.policy_and_q(policy, text), agent.critic_of(policy, text, np.array([2, 1])))
    )()
    assert np.asarray(judged.critic)[text.offered] == approx(wanted, abs=1e-5)
    assert np.asarray(taken) == approx(wanted[1::2], abs=1e-5)
    assert np.exp(judged.log_policy) == approx(0.5 * text.offered)
