from collections import Counter

import gymnasium
import pytest
from gymnasium.utils.env_checker import check_env
from scipy import stats

import magellax.envs.gym  # noqa: F401 (it registers the environments)
from tests.envs.babyai_driver import thing, traces

LEVEL = {"mission": "pick up the red ball", "agent": [2, 3, 0], "objects": [thing("red ball", 4, 3)]}
DOOR = {"color": "red", "x": 7, "y": 3, "state": "locked"}
OPEN = LEVEL | {"mission": "open the red door", "doors": [DOOR]}


@pytest.fixture(scope="module")
def env():
    return gymnasium.make("magellax/BabyAIText-v0", render_mode="ansi")


@pytest.mark.filterwarnings("error")
def test_gymnasiums_own_check_passes():
    check_env(gymnasium.make("magellax/BabyAIText-v0").unwrapped)


@pytest.mark.traces
def test_every_trace_replays_to_the_last_bit(env):
    for trace in traces():
        observation, info = env.reset(options=trace)
        assert (observation, info["category"]) == (", ".join(trace["descriptions"]), trace["family"])
        for step in trace["steps"]:
            prompt = info["prompt"]
            observation, reward, terminated, truncated, info = env.step(info["actions"][step["action"]])
            assert (observation, reward) == (", ".join(step["descriptions"]), step["reward"])
            assert (terminated, truncated) == (reward > 0, step["done"] and reward == 0)
        assert (prompt, info["is_success"]) == (trace["last_prompt"], trace["success"])


def test_an_episode_laid_out_by_hand(env):
    observation, info = env.reset(options=LEVEL)
    assert observation == "You see a wall 3 steps left, You see a red ball 2 steps forward"
    assert info["actions"] == ["turn left", "turn right", "go forward", "pick up", "drop", "toggle"]
    assert env.render().endswith(f"pick up the red ball \n Observation 0: {observation}, \n Action 0: ")
    assert env.step("go forward")[1:4] == (0.0, False, False)
    observation, *result, info = env.step(3)
    assert observation == "You carry a red ball, You see a wall 4 steps forward, You see a wall 3 steps left"
    assert result == [1 - 0.9 * (2 / 64), True, False]
    env.reset(options=LEVEL | {"max_steps": 1})
    assert env.step("drop")[1:4] == (0.0, False, True)


def test_families_come_alike_unless_one_is_asked_for(env):
    env.reset(seed=0)
    families = Counter(env.reset()[1]["category"] for _ in range(400))
    assert len(families) == 5 and stats.chisquare(list(families.values())).pvalue > 1e-3
    assert {env.reset(options={"family": "open"})[1]["category"] for _ in range(20)} == {"open"}


def test_a_mission_alone_gets_a_new_level_unless_it_is_numbered(env):
    for options, distinct in [({"mission": "go to a red ball"}, 5), ({"goal": "go to a red ball (level 9)"}, 1)]:
        prompts = {env.reset(seed=seed, options=options)[1]["prompt"] for seed in range(5)}
        assert len(prompts) == distinct and all(" red ball \n" in prompt for prompt in prompts)


def test_the_goal_set_is_a_setting():
    env = gymnasium.make("magellax/BabyAIText-v0", goals="test,open")
    missions = {env.reset(seed=seed)[1]["prompt"].split("\n")[1] for seed in range(12)}
    assert missions == {f" Goal of the agent: open the {colour} door " for colour in ("red", "grey")}
    with pytest.raises(ValueError, match="no family 'goto'; choose from open"):
        env.reset(options={"family": "goto"})
    with pytest.raises(ValueError, match="history must be"):
        gymnasium.make("magellax/BabyAIText-v0", history=0)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"colour": "red"}, "give a 'mission'"),
        (LEVEL | {"family": "fetch"}, "unknown family 'fetch'"),
        (LEVEL | {"family": "goto"}, "different missions"),
        (LEVEL | {"goal": {"a": thing("blue ball")}}, "different missions"),
        ({"family": "putnext", "goal": {"a": thing("blue ball")}}, "not a BabyAI-Text goal"),
        ({"mission": "go to a red ball", "max_steps": 5}, "both 'agent'"),
        (LEVEL | {"width": 15}, "8 wide and 8 high"),
        (LEVEL | {"doors": [DOOR]}, "0 in 'doors'"),
        (LEVEL | {"agent": [2, 3]}, r"\[x, y, direction\]"),
        (LEVEL | {"agent": [7, 3, 0]}, "agent's x must be from 1 to 6"),
        (LEVEL | {"agent": [2, 3, 4]}, "direction must be from 0 to 3"),
        (LEVEL | {"agent": [4, 3, 0]}, "share a cell"),
        (LEVEL | {"objects": "red ball"}, "must be a list"),
        (LEVEL | {"objects": [thing("pink ball", 4, 3)]}, "needs a 'type'"),
        (LEVEL | {"objects": [thing("red ball", 4, 3.5)]}, "y must be from 1 to 6"),
        (LEVEL | {"objects": [thing("red key", 4, 3)]}, "the level has none"),
        (LEVEL | {"objects": LEVEL["objects"] * 11}, "at most 10"),
        (LEVEL | {"max_steps": 0}, "max_steps must be"),
        (OPEN | {"agent": [9, 3, 0]}, "in the agent's room, an object's x must be from 8 to 13"),
        (OPEN | {"doors": [DOOR | {"state": "open"}]}, "starts 'locked'"),
        (OPEN | {"doors": [DOOR | {"x": 0}]}, "door's x must be 7"),
    ],
)
def test_bad_options_name_the_cause(env, options, cause):
    with pytest.raises(ValueError, match=cause):
        env.reset(options=options)
