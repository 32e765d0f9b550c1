"""Whole runs of many turns, in JAX and on Python games."""

import json
import re

import jax
import numpy as np
import pytest

from magellax.engine import advance, init_state, with_rewards
from magellax.envs import RewardError
from magellax.experiments import load_run, make_config, train
from magellax.experiments.cli import main
from magellax.experiments.config.choices import environment
from magellax.experiments.run.assembly import load_weights, plan_run
from magellax.experiments.run.programs import Programs
from tests.engine.test_conversation import chat_model
from tests.experiments import word_games
from tests.experiments.fake import train_with
from tests.experiments.tiny import untimed

ECHO = "gym:tests.experiments.word_games:Echo-v0,seeds=10"
SMALL = {"rollout.envs": 4, "rollout.group_size": 8, "devices": 1, "curriculum": "uniform", "estimator.batch_size": 4}
SMALL |= {"model": "decoder-tiny", "evaluation.train": 32, "evaluation.held_out": 8}
GAME = SMALL | {"env": ECHO, "learner.max_tokens": 2, "rollout.message_tokens": 4}


@pytest.mark.parametrize(
    ("given", "preset"),
    [
        ({"env": "little-zoo", "learner": "grpo"}, "multi-turn"),
        ({"env": "sokoban", "learner": "grpo", "model": "a/b"}, "games"),
        ({"env": ECHO, "model": "a/b"}, "gym"),
        ({"env": "magellax.envs:Reasoning", "learner": "grpo"}, "reasoning"),
        ({"env": "guess-number"}, "default"),
    ],
)
def test_an_environment_gets_the_preset_of_its_kind(given, preset):
    assert make_config("default", given).origin.preset == preset


@pytest.mark.parametrize(
    ("preset", "given", "message"),
    [
        ("reasoning", {"rollout.thinking": 4}, "rollout.thinking is for an environment with many turns"),
        ("reasoning", {"learner.step_weight": 1.0}, "has one turn"),
        ("default", {"env": "zombies", "learner": "grpo", "model": "decoder-tiny"}, "use another learner"),
        ("games", {"env": "babyai-text", "model": "tiny"}, "needs a model that writes"),
        ("gym", {}, "is no game"),
        ("default", {"env": "tests.experiments.word_games:Echo"}, "give --env gym:MODULE:ID"),
        ("gym", GAME | {"env": "gym:Nowhere-v0"}, "could not be made: NameNotFound"),
        ("gym", GAME | {"env": "gym:FrozenLake-v1"}, "gave int as its observation"),
        ("gym", GAME | {"env": f"{ECHO}+sokoban"}, "only be mixed with other Python games"),
        ("gym", GAME | {"rollout.constrained": True}, "with offered actions"),
        ("gym", GAME | {"rollout.episode_tokens": 1}, "raise rollout.episode_tokens"),
        ("gym", {"env": ECHO, "learner": "ppo", "model": "tiny"}, "use --learner grpo"),
    ],
)
def test_what_cannot_train_is_refused_before_it_compiles(preset, given, message):
    with pytest.raises(ValueError, match=message):
        plan_run(make_config(preset, given))


def test_a_conversation_past_the_models_positions_is_refused(tmp_path):
    model, config = chat_model(tmp_path)[0].name, tmp_path / "llama" / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"max_position_embeddings": 512}))
    with pytest.raises(ValueError, match="show only the last few"):
        plan_run(make_config("games", {"env": "sokoban", "model": model}))
    assert plan_run(
        make_config("games", {"env": "sokoban", "model": model, "rollout.window": 1})
    ).engine.agent.script.window


def test_a_group_shares_its_start_even_if_the_game_ignores_its_seed():
    env = environment(f"{ECHO}+{ECHO},seeded=False")
    games, openings = env.start(np.array([env.parse_goal("seed 3"), [1, 3], [1, 3]]), 4)
    assert [f"say {game.env.unwrapped.digit}" for game in games] == list(np.repeat(openings, 4))
    assert len(set(map(id, games))) == 12 and openings[0] == env.openings[0][3]
    held_out = env.evaluation_goals(env.goal_space(), {"test": 2})["test"]
    assert sorted(held_out.tolist()) == [[0, 10], [0, 11], [1, 10], [1, 11]] and env.max_steps == 3


@pytest.mark.parametrize(
    ("padding", "limits", "turns"),
    [(0, {"rollout.window": 1, "rollout.thinking": 2}, 3), (3, {}, 1), (0, {"rollout.episode_tokens": 7}, 2)],
)
def test_a_game_trains_on_what_it_sampled_and_counts_what_does_not_fit(padding, limits, turns):
    config = make_config("gym", GAME | {"env": f"{ECHO},padding={padding}"} | limits)
    engine, (goals,) = plan_run(config)
    state = with_rewards(engine, init_state(engine, goals, 0))

    @jax.jit
    def trained(engine, state):
        groups = engine.collector.collect(state.collector, engine.actor(state.policy, None), None, None)[1].rollout
        batch = engine.learner.batch(groups)
        return groups.turns, batch.log_probability, engine.learner.reference(engine.agent, state.policy.adapters, batch)

    found, sampled, again = trained(engine, state)
    np.testing.assert_allclose(sampled, again, atol=1e-4)
    assert np.median(found.played.sum(axis=-1)) == turns and found.events["too_long"].any() == (turns < 3)


@pytest.mark.slow
def test_a_run_on_a_game_learns_survives_its_fault_and_resumes_exactly(tmp_path):
    config = make_config("gym", GAME | {"episodes": 3200, "evaluation.every": 1600, "learner.learning_rate": 3e-3})
    compiled = Programs(config)
    whole = train_with(compiled, config, tmp_path / "whole", quiet=True)
    assert whole[f"success/test/{ECHO[4:]}"] > 0.8 and whole["turns"] < 3

    word_games.FAIL_AT.append(len(word_games.STEPS) + 1000)
    with pytest.raises(
        RewardError, match=r"under seed \d, and raised KeyError: 'lost at \d+' \(at .*word_games.py.* is saved at [1-9]"
    ):
        train_with(compiled, config, tmp_path / "broken", quiet=True)
    assert untimed([train_with(compiled, config, tmp_path / "broken", quiet=True)]) == untimed([whole])
    (episode,) = load_run(tmp_path / "whole").play(["seed 11"])
    assert len(episode["steps"]) > 1 and all(re.fullmatch(r"say ?[01]\n", step["prompt"]) for step in episode["steps"])
    assert episode["steps"][-1]["closing"].startswith("say") and episode["steps"][-1]["reward"] == 1


@pytest.mark.slow
def test_a_run_on_a_game_that_ignores_its_seed_resumes(tmp_path):
    for episodes in (32, 64):
        config = make_config("gym", GAME | {"env": f"{ECHO},seeded=False", "episodes": episodes})
        assert train(config, tmp_path, quiet=True)["episodes"] == episodes


@pytest.mark.slow
def test_a_real_game_of_gem(tmp_path):
    pytest.importorskip("gem", reason="needs gem-llm, which .ci/run installs")
    given = {"env": "gym:gem:game:Sudoku-v0-easy,max_turns=12,seeds=5", "model": chat_model(tmp_path)[0].name}
    config = make_config("gym", SMALL | given | {"learner.max_tokens": 4, "rollout.episode_tokens": 16})
    engine, (goals,) = plan_run(config)
    assert len(set(engine.env.openings[0])) == 6  # each has its board
    (game,), _ = engine.env.start(np.array([[0, 2]]), 1)
    blanks = np.argwhere(np.array(game.env.board) == 0)
    steps = [game.step(f"\\boxed{{{y + 1} {x + 1} {game.env.full_grid[y][x]}}}") for y, x in blanks]
    totals = np.cumsum([step.reward for step in steps], dtype=np.float32)
    assert [step.is_success(total, 1) for step, total in zip(steps, totals, strict=True)] == [False] * (
        len(steps) - 1
    ) + [True]
    assert "current board" in steps[0].observation

    engine = load_weights(engine, config)
    state = advance(engine, with_rewards(engine, init_state(engine, goals, 0)), 10**6, 1)
    assert engine.env.max_steps == 12 and state.episodes == 32
    assert state.metrics.scalars["reward"] == pytest.approx(-0.1)  # GEM's price for a reply with no guess


@pytest.mark.slow
def test_a_run_in_jax_learns_resumes_exactly_and_shows_its_conversations(tmp_path, capsys):
    settings = SMALL | {
        "env": "guess-number,highest=4,turns=4",
        "devices": 2,
        "evaluation.every": 2400,
        "evaluation.held_out": 0,
    }
    settings |= {"learner.decay_updates": 160.0}
    config = make_config("multi-turn", settings | {"episodes": 4800})
    compiled = Programs(config)
    whole = train_with(compiled, config, tmp_path / "whole", quiet=True)
    assert whole["success/train/guess"] > 0.9 and whole["invalid_actions"] == 0  # random guesses get 0.68
    for episodes in (2400, 4800):
        resumed = train_with(
            compiled, make_config("multi-turn", settings | {"episodes": episodes}), tmp_path / "cut", quiet=True
        )
    assert resumed["state_digest"] == whole["state_digest"]
    assert re.search("(Higher|Lower) than", (tmp_path / "whole" / "report.html").read_text())
    assert main(["play", str(tmp_path / "whole"), "--goal", "number 3", "--seed", "0"]) == 0
    assert "First guess?" in capsys.readouterr().out
