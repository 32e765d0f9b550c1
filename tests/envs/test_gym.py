import contextlib
import os

import gymnasium
import pytest
from gymnasium.utils.env_checker import check_env

from magellax.envs.gym import TextEnv
from tests.envs.corridor import Corridor

EPISODE = {"goal": "Grasp cow", "objects": ["water", "carrot", "cow", "door"]}


@pytest.fixture
def env():
    return gymnasium.make("magellax/LittleZoo-v0", goals="grasp", render_mode="ansi")


@pytest.mark.filterwarnings("error")
def test_gymnasiums_own_check_passes():
    check_env(gymnasium.make("magellax/LittleZoo-v0").unwrapped)


@pytest.mark.traces
def test_traces_replay(env, zoo_traces):
    for trace in zoo_traces[::20]:
        observation, info = env.reset(options=trace)
        assert (observation, info["actions"]) == (trace["observation"], trace["actions"])
        assert info["category"] == trace["category"]
        for turn in trace["steps"]:
            observation, reward, terminated, truncated, info = env.step(turn["action"])
            assert (observation, info["actions"], reward) == (turn["observation"], turn["actions"], turn["reward"])
            assert (terminated, truncated) == (reward == 1, turn["done"] and reward == 0)
            assert observation in env.observation_space


def test_an_episode_by_text_and_by_row(env):
    observation, info = env.reset(options=EPISODE)
    assert observation == (
        "You see: water, carrot seed, baby cow, door\nYou are standing on: nothing\nInventory (0/2): empty"
    )
    assert info["prompt"] == env.render() == f"Goal: Grasp cow\n{observation}\nAction: "
    assert env.reset(options={"goal": info["prompt"]})[0] == observation
    assert "Go to baby cow" in env.action_space
    assert env.step("Go to baby cow")[1:4] == (0.0, False, False)
    _, *result, info = env.step(0)
    assert (result, info["is_success"], info["actions"][-1]) == ([1.0, True, False], True, "Release baby cow")
    with pytest.raises(gymnasium.error.ResetNeeded):
        env.step("Grasp")


def test_seeds_pick_goals_from_the_named_set(env):
    infos = [env.reset(seed=seed)[1] for seed in (0, 1, 2, 3, 0)]
    assert len({info["prompt"] for info in infos}) == 4
    assert {info["category"] for info in infos} == {"grasp"}


@pytest.mark.parametrize("action", ["Go to cow", "", 5, -1, None])
def test_a_bad_action_lists_the_candidates_and_costs_no_step(env, action):
    env.reset(options=EPISODE)
    with pytest.raises(ValueError, match=r"choose from.*Go to baby cow"):
        env.unwrapped.step(action)
    assert [env.step("Grasp")[3] for _ in range(3)] == [False, False, True]


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"objects": EPISODE["objects"]}, "need a 'goal'"),
        ({"goal": "Grasp cow"}, "4 objects"),
        (EPISODE | {"objects": "cow"}, "list of four names"),
        (EPISODE | {"objects": ["cow", "cow", "cow", "unicorn"]}, "unknown object 'unicorn'"),
    ],
)
def test_bad_options_name_the_cause(env, options, cause):
    with pytest.raises(ValueError, match=cause):
        env.reset(options=options)


def test_any_environment_can_be_adapted():
    env = TextEnv(Corridor())
    check_env(env, skip_render_check=True, skip_close_check=True)
    observation, info = env.reset(options={"goal": "1"})
    assert (observation, info["actions"], info["action_mask"].tolist()) == ("Door ahead ", ["wait", "walk"], [1, 0, 1])
    assert env.step("walk")[:3] == ("Door ", 1.0, True)
    with pytest.raises(ValueError, match="render mode 'human'"):
        TextEnv(Corridor(), render_mode="human")


@pytest.mark.slow
def test_spawned_workers_play_as_environments_in_this_process_do():
    def play(**mode):
        with contextlib.closing(gymnasium.make_vec("magellax/LittleZoo-v0", 2, goals="grasp", **mode)) as envs:
            return [envs.reset(seed=0)[0], *(envs.step([0, 1])[0] for _ in range(5))]

    assert play(vectorization_mode="async", vector_kwargs={"context": "spawn"}) == play(vectorization_mode="sync")


def test_forked_workers_are_refused_before_they_can_hang(env, monkeypatch):
    with pytest.raises(ValueError, match="spawn"):
        gymnasium.make_vec(env.spec, 2, "async", {"context": "fork"})
    monkeypatch.setattr(os, "getpid", lambda: -1)  # as in a fork that shares no memory
    with pytest.raises(ValueError, match="spawn"):
        TextEnv(Corridor())
