"""The rules of the suite's tasks, against other implementations, searches and hand-worked episodes."""

import functools
import json
from collections import Counter
from pathlib import Path

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from magellax.envs import make_env, spell
from magellax.envs.goals import rows_of
from magellax.envs.suite import frozen_lake, sokoban
from magellax.envs.testing import check_environment

NAMES = ("crafting", "programs", "frozen-lake", "sokoban", "chain", "flashcards")
KEY = jax.random.key(0)
task = functools.cache(make_env)


@functools.cache
def stepper(env):
    def step(state, action):
        state, outcome = env.step(state, action, KEY)
        return state, outcome, env.render(state).prompt

    return jax.jit(step)


def play(env, goal, actions):
    """Each step's prompt and outcome. An action is its row or its text."""
    state, steps = env.reset(jnp.asarray(env.parse_goal(goal)), KEY), []
    for action in actions:
        state, outcome, prompt = stepper(env)(
            state, env.actions.index(f" {action}") if action == str(action) else action
        )
        steps.append((spell(env.phrases, prompt), jax.device_get(outcome)))
    return steps


def fewest_steps(env, goals):
    """Each goal's shortest solution within its step limit, or None, by a search over the environment's steps."""
    actions, size = np.arange(len(env.actions)), 4096
    step = jax.jit(jax.vmap(lambda state, action: env.step(state, action, KEY)))
    first = jax.vmap(env.reset, (0, None))(jnp.array(goals)[:, None], KEY)
    front, found = jax.device_get(first), dict.fromkeys(goals)
    for depth in range(1, env.max_steps + 1):
        if not (count := len(front[0]) * len(actions)):
            break
        chunks = np.arange(-(-count // size) * size).reshape(-1, size) % count
        stepped = [step(jax.tree.map(lambda x: x[c // len(actions)], front), c % len(actions)) for c in chunks]  # noqa: B023
        states, outcome = jax.tree.map(lambda *parts: np.concatenate(parts), *stepped)
        found |= {goal: depth for goal in set(states[0][outcome.success].tolist()) if found[goal] is None}
        going = np.flatnonzero(~outcome.done & np.isin(states[0], [goal for goal in found if found[goal] is None]))
        distinct = going[np.unique(np.column_stack(states)[going], axis=0, return_index=True)[1]]
        front = jax.tree.map(lambda x: x[distinct], states)  # noqa: B023
    return found


@pytest.mark.parametrize("name", NAMES)
def test_each_keeps_the_contract_in_another_instance_too(name):
    first, other = task(name), make_env(f"{name},seed=7")
    check_environment(other, episodes=64)

    def prompts(env):
        ids = jax.vmap(lambda goal: env.render(env.reset(goal, KEY)).prompt)(env.goal_space().at(jnp.arange(16)))
        return [spell(env.phrases, row) for row in ids]

    assert prompts(first) == prompts(make_env(f"{name},seed=0")) != prompts(other)


@pytest.mark.parametrize(
    ("name", "prompt"),
    [
        ("flashcards", "Card: domu\nColour:"),
        ("chain", "Go to: feze\nYou are in: kobi\nDoor:"),
        ("programs", "To do: sift, sift, peel, grind, fold, cut, grind,\nAction:"),
        ("crafting", "Goal: make 3 saw\nYou have:\nAction:"),
        ("frozen-lake", "Ice: glassy\nLake:\nFHFH\nFHFF\nHSHF\nFGFF\nYou are at: row 3 column 2\nAction:"),
        ("sokoban", "Board:\n######\n#__O_#\n#__X_#\n###P_#\n#____#\n######\nAction:"),
    ],
)
def test_the_instance_of_the_stored_results_stays_as_it_is(name, prompt):
    env = task(name)
    assert spell(env.phrases, env.render(env.reset(env.goal_space().at(jnp.int32(3)), KEY)).prompt) == prompt


def test_a_goal_set_names_categories_and_mistakes_are_named():
    env = task("sokoban")
    assert Counter(env.labels[rows_of(env.goal_space("hard, medium"))[:, 0]].tolist()) == {1: 12, 2: 12}
    assert env.parse_goal(" Level  17 ").tolist() == [17]
    for call, message in [
        (lambda: env.goal_space("easy"), "some of trivial,medium,hard"),
        (lambda: env.parse_goal("level 2024"), "such as 'level 0'"),
        (lambda: env.format_goal(np.array([-1])), "numbered 0 to 2,023"),
        (lambda: make_env("chain,seed=-1"), "seed must be between"),
        (lambda: task("programs").parse_goal("cut " * 8), "list 1 to 7 of"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()


def test_frozen_lake_moves_as_gymnasiums_does():
    env, draws = task("frozen-lake"), 600
    lakes = np.concatenate([np.flatnonzero(env.labels == label)[:8] for label in range(3)])

    def stepped(lake, cell, action, key):
        state, outcome = env.step(frozen_lake.State(lake, cell, jnp.int32(0)), action, key)
        return state.cell, outcome.reward, outcome.terminated

    grid = np.stack(np.meshgrid(lakes, range(16), range(4), indexing="ij"), axis=-1).reshape(-1, 3)
    each_key = jax.vmap(stepped, (None, None, None, 0))
    found = jax.device_get(jax.jit(jax.vmap(each_key, (0, 0, 0, None)))(*grid.T, jax.random.split(KEY, draws)))

    @functools.cache
    def theirs(lake):
        lines = spell(env.phrases, env.render(state := env.reset(jnp.array([lake]), KEY)).prompt).split("\n")
        rate = {"Ice: glassy": 1 / 3, "Ice: wet": 0.9, "Ice: firm": 1.0}[lines[0]]
        original = gymnasium.make("FrozenLake-v1", desc=lines[2:6], success_rate=rate).unwrapped
        assert original.reset(seed=0)[0] == state.cell
        return original

    for (lake, cell, action), *ours in zip(grid.tolist(), *found, strict=True):
        if theirs(lake).desc.flat[cell] in b"SF":
            wanted, seen = Counter(), Counter(zip(*(column.tolist() for column in ours), strict=True))
            for chance, *result in theirs(lake).P[cell][action]:
                wanted[tuple(result)] += chance
            assert seen.keys() == (+wanted).keys()
            assert max(abs(seen[result] / draws - wanted[result]) for result in seen) < 0.06


def test_skill_pays_on_good_ice_and_hardly_on_glassy_ice():
    env = task("frozen-lake")
    grip = np.array([1 / 3, 0.9, 1.0])[env.labels][:, None, None]

    def success(choose):
        value = np.zeros(env.lakes.shape)
        for _ in range(env.max_steps):
            after = np.select([env.lakes == frozen_lake.GOAL, env.lakes == frozen_lake.HOLE], [1, 0], value)
            q = after[:, frozen_lake.MOVED]
            value = choose(grip * q + (1 - grip) / 2 * (np.roll(q, 1, axis=2) + np.roll(q, -1, axis=2)), axis=2)
        starts = value[env.lakes == frozen_lake.START]
        return [starts[env.labels == label].mean() for label in range(3)]

    best, random = success(np.max), success(np.mean)
    assert best[2] == 1 and min(np.subtract(best, random)[1:]) > 0.75
    assert (best[0], random[0]) == pytest.approx((1 / 3, 1 / 4))


def test_sokoban_replays_what_gym_sokoban_did():
    env, episodes = task("sokoban"), json.loads(Path(__file__).with_name("sokoban.json").read_text("utf-8"))
    boards = set()
    for episode in episodes:
        actions, wanted, solved = zip(*episode["steps"], strict=True)
        prompts, outcomes = zip(*play(env, episode["goal"], actions), strict=True)
        assert tuple(" ".join(prompt.split()[1:-1]) for prompt in prompts) == wanted
        assert [one.success for one in outcomes] == list(solved) and outcomes[-1].done
        boards.update(*wanted)
    assert boards == {*sokoban.SYMBOLS, " "}


def test_a_sokoban_levels_category_is_the_length_of_its_shortest_solution():
    env = task("sokoban")
    lengths = fewest_steps(env, [*np.flatnonzero(env.labels > 0).tolist(), *range(100)])
    found = {(env.categories[env.labels[level]], length) for level, length in lengths.items()}
    assert found == {("trivial", 1), ("medium", 3), ("hard", 4), ("hard", 5)}


def test_a_tenth_of_the_crafting_goals_can_be_reached_in_the_steps_that_the_tree_says():
    env = task("crafting")
    possible = np.flatnonzero(env.labels > 0).tolist()
    misses = [int(env.parse_goal(goal)[0]) for goal in ("make 1 copper", "place 1 hammer", "collect 4 copper")]
    assert len(possible) * 10 == len(env.labels) and not env.labels[misses].any()
    wanted = {goal: env.shortest(*env.tree.goals[goal][1:]) for goal in possible}
    assert fewest_steps(env, possible + misses) == wanted | dict.fromkeys(misses)


def test_crafting_by_hand():
    actions = ["collect wood", "collect copper", "make hammer", "make hammer", "collect wood", "collect wood"]
    prompts, outcomes = zip(*play(task("crafting"), "collect 2 wood", actions), strict=True)
    held = ["", " 1 copper,", " 1 hammer,", " 1 hammer,", " 1 hammer, 1 wood,", " 1 hammer, 2 wood,"]
    assert [prompt.split("\n")[1].removeprefix("You have:") for prompt in prompts] == held
    assert [one.reward for one in outcomes] == [0, 0, 0, 0, 0, 1]


def test_programs_are_all_there_once_and_pay_only_at_their_end():
    env = task("programs")
    rows = rows_of(env.goal_space())
    assert len(np.unique((rows + 1) @ 7 ** np.arange(7))) == len(rows)
    assert np.bincount((rows >= 0).sum(axis=1)).tolist() == [0, *(6**length for length in range(1, 8))]
    (first, begun), (_, ended) = play(env, "Cut, fold", ["cut", "fold"])
    assert (first, begun.done, begun.reward, ended.reward) == ("To do: fold,\nAction:", False, 0, 1)
    ((_, wrong),) = play(env, "cut, fold", ["fold"])
    assert wrong.terminated and not wrong.success


def test_the_chain_has_one_way_to_each_room():
    env = task("chain")
    lengths = fewest_steps(env, list(range(96)))
    assert sorted(lengths.values()) == list(range(1, 97))
    assert [env.labels[goal] for goal in sorted(lengths, key=lengths.get)][:14] == [n // 2 for n in range(14)]
    ((_, wrong),) = play(env, env.goal_names[0], [(int(env.layout.exits[0]) + 1) % 4])
    assert wrong.terminated and not wrong.success


def test_each_flashcard_has_one_colour_and_no_deck_is_easier():
    env = task("flashcards")
    tries = jax.vmap(jax.vmap(lambda card, colour: env.step(card, colour, KEY)[1].success, (None, 0)), (0, None))
    right = np.asarray(tries(jnp.arange(512), jnp.arange(6)))
    assert (right.sum(axis=1) == 1).all()
    assert max(right[env.labels == deck].mean(axis=0).max() for deck in range(4)) < 0.27


def test_the_rare_reasoning_goals_are_seldom_easy_and_their_index_does_not_tell():
    env = make_env("reasoning")
    rows = rows_of(goals := env.goal_space("sorting,rare"))
    levels = np.maximum(rows[:, 1] - 4, 0)
    assert np.bincount(levels).tolist() == [320, 1_600, 8_000, 40_000, 200_000]
    assert len(np.unique(rows[levels == 1, 2])) == 1_600 and len(np.unique(rows[levels == 1, 2] // 10_000)) == 10
    assert np.mean(levels[:2_000] < 2) < 0.02
    splits, trained = env.evaluation_goals(goals, {"train": 8, "test": 8}), set(map(tuple, rows.tolist()))
    assert [len(trained.intersection(map(tuple, splits[split].tolist()))) for split in ("train", "test")] == [40, 0]
