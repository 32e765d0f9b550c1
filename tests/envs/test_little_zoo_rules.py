from itertools import pairwise

import jax
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from magellax.envs import Text, make_env, step_and_reset
from tests.envs import oracle
from tests.envs.driver import ENV, KEY, category_names, play, read, render, reset, step, strings

GROW_CARROT = "Go to water; Grasp; Go to carrot seed; Release water"
GROW_COW = f"{GROW_CARROT}; Grasp; Go to baby cow; Release carrot"


def observation(state):
    return read(state)[0].split("\n")[1:-1]


def test_make_env_gives_equal_hashable_environments_and_lists_the_names():
    assert len({make_env("little-zoo"), ENV}) == 1
    with pytest.raises(ValueError, match=r"'zoo'.*little-zoo"):
        make_env("zoo")


@pytest.mark.traces
def test_every_trace_replays_exactly(zoo_traces):
    goals = np.stack([ENV.parse_goal(f"{trace['goal']}: {', '.join(trace['objects'])}") for trace in zoo_traces])
    assert len(goals) == 3000
    assert category_names(goals).tolist() == [trace["category"] for trace in zoo_traces]

    # Each recorded action becomes its row among the recorded candidates, which are then compared with ours.
    moments = [[trace, *trace["steps"]] for trace in zoo_traces]
    rows = np.zeros((len(goals), ENV.max_steps + 1), np.int32)
    for i, episode in enumerate(moments):
        rows[i, : len(episode) - 1] = [now["actions"].index(then["action"]) for now, then in pairwise(episode)]

    def turn(state, row):
        after, outcome = ENV.step(state, row, KEY)
        return after, (ENV.render(state), outcome.reward, outcome.success, outcome.done)

    replay = jax.jit(jax.vmap(lambda goal, rows: jax.lax.scan(turn, ENV.reset(goal, KEY), rows)[1]))
    texts, reward, success, done = jax.device_get(replay(goals, rows))
    for i, episode in enumerate(moments):
        for t, now in enumerate(episode):
            prompt = f"Goal: {episode[0]['goal']}\n{now['observation']}\nAction: "
            assert strings(Text(texts.prompt[i, t], texts.candidates[i, t])) == (prompt, now["actions"])
        for t, then in enumerate(episode[1:]):
            assert (reward[i, t], success[i, t], done[i, t]) == (then["reward"], then["reward"], then["done"])


@st.composite
def goals(draw):
    # Uniform scenes almost never react, so favour a food chain, and with it repeated objects.
    chain = [draw(st.sampled_from(oracle.KINDS[kind].split())) for kind in ("supply", *oracle.FOOD)]
    name = st.sampled_from(chain) | st.sampled_from(list(oracle.KIND))
    kept = draw(st.sampled_from([3, 2, 4, 0]))
    scene = draw(st.permutations(chain[:kept] + [draw(name) for _ in range(4 - kept)]))
    return f"{draw(st.sampled_from(['Grow', 'Grow', 'Grasp']))} {draw(name)}: {', '.join(scene)}"


def next_useful_action(zoo):
    """A step towards some reaction, with the eater held or the food held, or None."""
    pairs = [(a, b) for a in zoo.held + zoo.ground for b in zoo.ground if a.eats(b) or b.eats(a)]
    for carried, other in pairs[:1]:
        if carried.place == "held":
            return f"Release {carried.shown}" if other is zoo.underfoot else f"Go to {other.shown}"
        return "Grasp" if carried is zoo.underfoot else f"Go to {carried.shown}"
    return None


@settings(max_examples=120)
@given(goals(), st.integers(0, 2**32), st.sampled_from([0.2, 0.0, 1.0]))
def test_play_agrees_with_the_oracle(goal, seed, noise):
    zoo, state, rng = oracle.Zoo(goal), reset(ENV.parse_goal(goal)), np.random.default_rng(seed)
    assert category_names(ENV.parse_goal(goal)) == zoo.category
    success = truncated = False
    while not (success or truncated):
        assert read(state) == (zoo.prompt, zoo.actions)
        useful = next_useful_action(zoo)
        row = zoo.actions.index(useful) if useful and rng.random() >= noise else int(rng.integers(len(zoo.actions)))
        success, truncated = zoo.step(zoo.actions[row])
        state, outcome = step(state, row)
        assert jax.device_get(outcome) == (float(success), success, success, truncated)
    assert read(state) == (zoo.prompt, zoo.actions)


def test_a_prompt_worked_by_hand():
    state, _ = play("Grow cow: water, carrot, cow, door", "Go to water; Grasp; Go to carrot seed")
    assert read(state) == (
        "Goal: Grow cow\nYou see: carrot seed, baby cow, door\nYou are standing on: carrot seed\n"
        "Inventory (1/2): water\nAction: ",
        ["Grasp", "Go to carrot seed", "Go to baby cow", "Go to door", "Release water"],
    )


@pytest.mark.parametrize(
    ("scene", "script", "see", "underfoot", "inventory"),
    [
        pytest.param(
            "carrot, door, water, bed", "Go to carrot seed; Grasp; Go to water; Release carrot seed",
            "carrot, door, bed", "carrot", "(0/2): empty", id="a held eater lands in its own slot",
        ),
        pytest.param(
            "carrot, cow, water, bed", "Go to carrot seed; Grasp; Go to baby cow; Release carrot seed",
            "baby cow, water, bed", "baby cow", "(1/2): carrot seed", id="a seed is not food and stays held",
        ),
        pytest.param(
            "door, bed, sofa, desk", "Go to desk; Grasp; Go to door; Grasp; Go to bed; Grasp",
            "bed, sofa", "bed", "(2/2): door, desk", id="two hands, listed in slot order",
        ),
        pytest.param(
            "water, door, carrot, bed", "Go to water; Grasp; Go to door; Grasp; Go to carrot seed; Release door",
            "carrot seed, bed", "carrot seed", "(2/2): water, door", id="the other held object takes no part",
        ),
        pytest.param(
            "water, carrot, water, bed", f"{GROW_CARROT}; Go to water; Grasp; Go to carrot; Release water",
            "carrot, bed", "carrot", "(1/2): water", id="a grown plant drinks no more",
        ),
        pytest.param(
            "water, carrot, cow, door", f"{GROW_COW}; Grasp; Go to door; Grasp",
            "", "nothing", "(2/2): cow, door", id="an empty ground keeps its trailing space",
        ),
    ],
)  # fmt: skip
def test_cases_worked_by_hand(scene, script, see, underfoot, inventory):
    state, _ = play(f"Grow lion: {scene}", script)
    assert observation(state) == [f"You see: {see}", f"You are standing on: {underfoot}", f"Inventory {inventory}"]


def test_a_repeated_candidate_means_the_lowest_slot():
    state, _ = step(play("Grow lion: door, bed, door, sofa")[0], 3)
    assert observation(step(state, 0)[0])[0] == "You see: bed, door, sofa"
    state, _ = play("Grow lion: carrot, door, carrot, water", "Go to carrot seed; Grasp; " * 2 + "Go to water")
    assert observation(step(state, 4)[0])[0] == "You see: carrot, door"


@pytest.mark.parametrize(
    ("task", "limit"),
    [
        ("Grasp lion", 3),
        ("Grow carrot", 6),
        ("Grow goat", 10),
        ("Grow lion", 15),
        ("Grow door", 10),
        ("Grow water", 10),
    ],
)
def test_step_limits(task, limit):
    goal = f"{task}: bed, bed, bed, bed"
    assert not play(goal, "Grasp; " * (limit - 1))[1].done
    assert play(goal, "Grasp; " * limit)[1] == (0, False, False, True)


def test_success_on_the_last_step_is_not_a_truncation():
    assert play("Grasp cow: cow, bed, bed, bed", "Grasp; Go to baby cow; Grasp")[1] == (1, True, True, False)


def test_a_padding_row_only_costs_a_step():
    state, _ = play("Grow cow: water, carrot, cow, door", GROW_CARROT)
    after, _ = step(state, 4)
    assert (read(after), after.steps) == (read(state), 5)


def test_a_finished_episode_ignores_further_steps():
    state, _ = play("Grasp cow: cow, bed, bed, bed", "Go to baby cow; Grasp")
    after, outcome = step(state, 1)
    assert (read(after), outcome) == (read(state), (0, False, True, False))
    assert play("Grasp cow: cow, bed, bed, bed", "Go to baby cow; " * 3 + "Grasp")[1] == (0, False, False, True)


def explore(goal):
    """Every (state, outcome) that can follow the goal's reset, breadth first, with each state once."""
    frontier, seen = [reset(ENV.parse_goal(goal))], set()
    while frontier:
        state = frontier.pop(0)
        for row in range(len(read(state)[1])):
            after, outcome = jax.device_get(step(state, row))
            if (identity := (*after.location, *after.grown, int(after.underfoot))) not in seen:
                seen.add(identity)
                frontier += [] if outcome.done else [after]
                yield after, outcome


@pytest.mark.parametrize(
    ("goal", "category", "shortest"),
    [
        ("Grasp cow: door, water, cow, cow", "grasp", 2),
        ("Grow carrot: carrot, lion, door, water", "grow_plant", 4),
        ("Grow goat: goat, berry, water, bed", "grow_herbivore", 7),
        ("Grow lion: cow, lion, water, carrot", "grow_carnivore", 10),
        ("Grow lion: cow, lion, water, water", "impossible", None),
        ("Grow cow: cow, carrot, carrot, lion", "impossible", None),
        ("Grow water: water, carrot, cow, door", "impossible", None),
        ("Grow door: water, carrot, cow, door", "impossible", None),
        ("Grasp bed: water, carrot, cow, door", "impossible", None),
    ],
)
def test_shortest_solutions(goal, category, shortest):
    assert category_names(ENV.parse_goal(goal)) == category
    assert min((state.steps for state, outcome in explore(goal) if outcome.success), default=None) == shortest


def test_longest_text_is_reached():
    lengths = np.array([len(phrase) for phrase in ENV.phrases])
    texts = [jax.device_get(render(state)) for state, _ in explore("Grasp bookshelf: " + "cucumber, " * 4)]
    longest = tuple(max(lengths[ids].sum(-1).max() for ids in part) for part in zip(*texts, strict=True))
    assert ENV.longest_text(lengths) == longest


def test_auto_reset_starts_the_next_goal_and_keeps_the_last_observation():
    advance = jax.jit(step_and_reset, static_argnums=0)
    following = ENV.parse_goal("Grow door: bed, bed, bed, bed")
    running, _ = play("Grow lion: water, carrot, cow, lion", f"{GROW_COW}; Grasp; Go to baby lion")

    state, outcome, final = advance(ENV, running, 0, following, KEY)
    assert not outcome.done
    assert read(state) == read(final) == read(step(running, 0)[0])

    state, outcome, final = advance(ENV, running, 2, following, KEY)
    assert outcome.success
    assert observation(final) == ["You see: lion", "You are standing on: lion", "Inventory (0/2): empty"]
    assert (read(state), state.steps) == (read(reset(following)), 0)

    state, outcome, final = advance(ENV, play("Grasp cow: cow, bed, bed, bed", "Grasp; Grasp")[0], 0, following, KEY)
    assert (outcome.truncated, final.steps, read(state)) == (True, 3, read(reset(following)))
