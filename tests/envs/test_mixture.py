import jax
import jax.numpy as jnp
import numpy as np
import pytest

from magellax.engine.evaluation import build_suite
from magellax.envs import GoalList, make_env, spell
from magellax.envs.goals import rows_of
from magellax.envs.testing import check_environment
from magellax.experiments import make_config
from magellax.experiments.config.choices import environment
from magellax.experiments.run.assembly import goal_stages

KEY = jax.random.key(0)


@pytest.mark.parametrize(
    ("name", "goals"), [("little-zoo+crafting", "little-zoo/500+crafting"), ("chain+programs", None)]
)
def test_a_mixture_keeps_the_contract(name, goals):
    check_environment(environment(name), goals, episodes=160)


def test_each_part_plays_as_it_does_alone():
    mixture = environment("programs + crafting")

    def episode(env, goal, actions):
        def step(state, action):
            state, outcome = env.step(state, action, KEY)
            return state, (env.render(state), outcome)

        texts, outcomes = jax.lax.scan(step, env.reset(jnp.asarray(env.parse_goal(goal)), KEY), jnp.array(actions))[1]
        offered = [spell(env.phrases, row) for row in texts.candidates[0] if row.any()]
        return [spell(env.phrases, row) for row in texts.prompt], offered, np.array(outcomes).tolist()

    for name, goal, actions in [("programs", "cut, fold", [2, 4]), ("crafting", "make 1 hammer", [7, 0, 1])]:
        alone = episode(make_env(name), goal, actions)
        assert episode(mixture, f"{name}/{goal}", actions) == alone and alone[2][0][-1] == 1


def test_categories_keep_their_names_unless_they_clash():
    env = environment("little-zoo+crafting")
    assert env.categories == (*make_env("little-zoo").categories, "tier-1", "tier-2", "tier-3", "tier-4")
    assert env.ladders == (make_env("little-zoo").categories[1:], env.categories[-4:])
    twice = environment("flashcards+flashcards,seed=1")
    assert twice.categories[::4] == ("flashcards.deck-1", "flashcards-2.deck-1")
    assert int(twice.category(jnp.asarray(twice.parse_goal(twice.format_goal(np.array([1, 2])))))) == 6


def test_goal_changes_move_from_one_part_to_the_next():
    settings = {
        "env": "chain+crafting",
        "goals": "chain",
        "goal_changes": ["10:replace:crafting/tier-1", "20:extend:chain"],
    }
    env = environment(settings["env"])
    stages = goal_stages(env, make_config("smoke", settings))
    assert [np.bincount(rows_of(one)[:, 0], minlength=2).tolist() for one in stages] == [[96, 0], [0, 6], [96, 6]]
    assert all(isinstance(one, GoalList) for one in stages)
    assert list(build_suite(env, stages[1], {"train": 2}).groups) == ["train/tier-1"]


@pytest.mark.parametrize(
    ("name", "goals", "message"),
    [
        ("chain+reasoning", None, "leave reasoning out"),
        ("chain+zombies", None, "leave zombies out"),
        ("chain+problems", None, "leave problems out"),
        ("chain+sokobann", None, "unknown environment 'sokobann'"),
        ("chain+crafting", "tier-1", "'tier-1' is no part of the mixture; begin with one of chain, crafting"),
        ("chain+crafting", "chain/far+chain/stretch-1", "names chain twice"),
        ("chain+crafting", "chain/tier-1", "no goal set 'tier-1'"),
    ],
)
def test_mistakes_are_named(name, goals, message):
    with pytest.raises(ValueError, match=message):
        environment(name).goal_space(goals)
