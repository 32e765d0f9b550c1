"""The examples, run as their guides say."""

import importlib
import json
import os
import re
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest

from magellax.engine.testing import check_backbone, check_curriculum
from magellax.envs.testing import check_environment
from magellax.experiments import make_config
from magellax.models import Lexicon

EXAMPLES = Path(__file__).parents[1] / "examples"


def run(*arguments, folder):
    path = os.pathsep.join([str(EXAMPLES), *filter(None, [os.environ.get("PYTHONPATH")])])
    environment = os.environ | {"PYTHONPATH": path}
    return subprocess.run(
        [sys.executable, *arguments], cwd=folder, env=environment, check=True, stdout=subprocess.PIPE, text=True
    ).stdout


def test_the_paint_shop_and_its_sampler_keep_their_contracts(monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLES)
    paint_shop = importlib.import_module("paint_shop")
    check_environment(paint_shop.PaintShop(), episodes=64)
    check_curriculum(paint_shop.Hardest())


def test_the_curriculum_that_retries_keeps_its_contract(monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLES)
    check_curriculum(importlib.import_module("retry").Retry())


def test_counting_keeps_its_contract_and_has_its_share_of_impossible_goals(monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLES)
    env = importlib.import_module("counting").Counting()
    check_environment(env, episodes=64)
    shares = [np.bincount(env.category(env.goal_space(name).rows.T)).tolist() for name in ("near", "far")]
    assert shares == [[30, 40, 40, 40], [480, 40, 40, 40]]


def test_the_recurrent_model_keeps_its_contract_and_brings_its_settings(monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLES)
    env = importlib.import_module("counting").Counting()
    config = make_config("default", {"model": "recurrent:Recurrent", "backbone.width": 8})
    backbone, frozen = config.backbone.load(env.phrases)
    lexicon = Lexicon.build(backbone.tokenizer, env.phrases, env.longest_text)
    text = jax.vmap(lambda goal: env.render(env.reset(goal, None)))(env.goal_space().rows[:4])
    check_backbone(backbone, frozen, lexicon.prompt(text.prompt), lexicon.candidates(text.candidates))
    assert (backbone.width, config.learner) == (8, make_config().learner)
    with pytest.raises(ValueError, match="implements BackboneLoader"):
        make_config("default", {"model": "recurrent:Words"})


@pytest.mark.slow
@pytest.mark.exhaustive
@pytest.mark.usefixtures("optimized")
def test_the_recurrent_model_learns_the_paint_shop(tmp_path):
    command = "train --env paint_shop:PaintShop --model recurrent:Recurrent --episodes 30000 --out paint"
    run("-m", "magellax.experiments", *command.split(), folder=tmp_path)
    assert json.loads((tmp_path / "paint" / "summary.json").read_text())["success/train/primary"] > 0.9


@pytest.mark.slow
@pytest.mark.usefixtures("optimized")
def test_the_paint_shop_is_learned(tmp_path):
    command = "train --env paint_shop:PaintShop --curriculum paint_shop:Hardest --episodes 20000 --out paint"
    run("-m", "magellax.experiments", *command.split(), folder=tmp_path)
    summary = json.loads((tmp_path / "paint" / "summary.json").read_text())
    assert min(summary["success/train/primary"], summary["success/train/mixed"]) > 0.9
    assert summary["share/impossible"] > 0.3  # an eighth of the goals, and the hardest


@pytest.mark.slow
@pytest.mark.usefixtures("optimized")
def test_the_own_trainer_finds_the_learnable_prompts(tmp_path):
    output = run(EXAMPLES / "own_trainer.py", folder=tmp_path)
    assert max(map(int, re.findall(r"(\d+)% of draws", output))) > 25  # they are a tenth of the prompts
    estimates = re.findall(r"predicted ([\d.]+), true ([\d.]+)", output)
    assert len(estimates) == 3 and all(abs(float(ours) - float(true)) < 0.25 for ours, true in estimates)
