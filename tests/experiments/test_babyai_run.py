"""BabyAI-Text with the rest of the product: the command line, every sampler and learner, and every backbone."""

import io
import json

import jax
import numpy as np
import pytest
import tokenizers

from magellax.engine import Engine, RolloutSettings, advance
from magellax.engine.curricula import CURRICULA
from magellax.engine.learners import LEARNERS
from magellax.engine.step import initial_state
from magellax.engine.testing import TableBackbone
from magellax.envs import BabyAIText, spell
from magellax.experiments.cli import main
from magellax.models import PAD, Lexicon
from magellax.models.pretrained import describe_pretrained
from magellax.models.pretrained.files import fetch
from tests.envs.babyai_driver import ENV, generated, replay
from tests.envs.babyai_oracle import ACTIONS
from tests.experiments.tiny import flags
from tests.models.pretrained import fixtures

SMALL = {
    "env": "babyai-text,history=1",
    "goals": "goto,levels=50",
    "learner": "ppo",
    "episodes": 8,
    "devices": 1,
    "rollout.envs": 4,
    "rollout.steps": 8,
    "learner.epochs": 1,
    "estimator.batch_size": 2,
    "estimator.refresh_every": 8,
    "curriculum.pool_size": 8,
    "evaluation.train": 2,
    "evaluation.held_out": 1,
}


def test_playing_by_hand(monkeypatch, capsys):
    monkeypatch.setattr("sys.stdin", io.StringIO("turn left\n" + "2\n" * 63))
    main(["play", "--env", "babyai-text,history=2", "--goal", "pick up a red ball (level 1)"])
    shown = capsys.readouterr().out
    assert " Action 0: turn left \n Observation 1: You see" in shown and "Observation 2" not in shown
    assert "6. toggle" in shown and shown.endswith("Goal not reached after 64 steps.\n")


@pytest.mark.slow
@pytest.mark.parametrize("model", ["tiny", pytest.param("t5", marks=pytest.mark.exhaustive)])
def test_a_run_trains_predicts_and_plays(model, tmp_path, capsys):
    settings = SMALL | {"model": model if model == "tiny" else fixtures.locate(model)}
    main(["train", "--out", str(tmp_path / "run"), *flags(settings)])
    summary = json.loads((tmp_path / "run" / "summary.json").read_text())
    assert {f"success/{split}/goto" for split in ("train", "unseen_scenes", "unseen_objects")} <= set(summary)
    assert summary["share/goto"] == 1 and 0 < summary["entropy"] <= np.log(6)
    capsys.readouterr()
    main(["predict", str(tmp_path / "run"), "open the door", "--json"])
    assert 0 < json.loads(capsys.readouterr().out)[0]["competence"] < 1
    main(["play", str(tmp_path / "run"), "--goal", "go to the red ball"])
    assert "=== go to a red ball\n" in capsys.readouterr().out


@pytest.mark.slow
@pytest.mark.parametrize("learner", sorted(set(LEARNERS) - {"simulated", "grpo"}))  # those have their own environments
def test_the_step_traces_with_every_sampler_and_learner(learner):
    env, goals = BabyAIText(history=2), ENV.goal_space()
    samplers = (
        {name: sampler() for name, sampler in CURRICULA.items() if not sampler.regulates} if learner == "ppo" else {}
    )
    for sampler in samplers.values():
        sampler.check(goals)
    parts = {"learner": LEARNERS[learner](), "rollout": RolloutSettings(envs=4), "watchers": samplers}
    engine = Engine.build(env, *TableBackbone.load(env.phrases), **parts)
    state = jax.eval_shape(initial_state, engine, goals, np.uint32(0))
    assert jax.tree.structure(advance.eval_shape(engine, state, 1, 1)) == jax.tree.structure(state)


@pytest.mark.parametrize(
    "name",
    [
        *(pytest.param(name, marks=pytest.mark.slow) for name in ("t5", "llama", "llama3-rope-biases-bf16")),
        *(pytest.param(name, marks=pytest.mark.download) for name in fixtures.REAL),
    ],
)
def test_assembled_tokens_are_those_of_the_whole_prompt(name):
    levels = generated(np.asarray(ENV.goal_space("levels=100").rows))
    texts = replay(levels, np.random.default_rng(0).choice(ACTIONS, (100, 128)))[0]
    prompts = texts.prompt[:, [0, 1, 2, 30, 60]].reshape(500, -1)
    candidates = texts.candidates[0, 0][np.arange(500) % 6]
    source = fixtures.locate(name)
    lexicon = Lexicon.build(describe_pretrained(source)[0].tokenizer, ENV.phrases, ENV.longest_text)
    own = tokenizers.Tokenizer.from_file(str(fetch(source, "tokenizer.json")))
    whole = own.encode_batch([spell(ENV.phrases, row) for row in np.hstack([prompts, candidates])])
    assembled = np.asarray(jax.jit(Lexicon.pair)(lexicon, prompts, candidates))
    assert [row[row != PAD].tolist() for row in assembled] == [text.ids for text in whole]
