"""What only a GPU can show. Run with `pytest -m gpu -n 0`."""

import json

import jax
import numpy as np
import pytest

from magellax.experiments import load_run, make_config, train
from magellax.models import Sampling
from tests.models.pretrained import fixtures
from tests.models.pretrained.test_bins import STATES, binned, repeated
from tests.models.pretrained.test_sampling import STOPS, sampled

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("optimized")]


def test_the_smoke_preset_learns_and_its_checkpoint_opens(tmp_path):
    summary = train(make_config("smoke"), tmp_path / "run", quiet=True)
    assert summary["success/train/grasp"] > 0.8  # chance is 0.08
    assert not json.loads((tmp_path / "run" / "config.json").read_text())["devices"][0].startswith("cpu")
    state = load_run(tmp_path / "run").state
    assert int(state.episodes) == summary["episodes"]
    assert {device.platform for device in state.episodes.devices()} == {"gpu"}


@pytest.mark.parametrize("name", ["t5", "llama"])
@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-3), ("bfloat16", 0.05)])
def test_pretrained_scores_equal_those_of_transformers_on_a_cpu(name, dtype, tolerance):
    backbone, frozen, adapters = fixtures.load(name, scoring="log-prob", dtype=dtype)
    scores, hidden = jax.jit(backbone.score)(frozen, adapters, *fixtures.tokens(name))
    fixtures.assert_close(scores[fixtures.OFFERED], fixtures.expected(name)["log-prob"], tolerance)
    fixtures.assert_close(hidden[fixtures.OFFERED], fixtures.expected(name)["hidden"], tolerance)


@pytest.mark.parametrize("name", ["t5", "llama"])
def test_log_probabilities_at_sampling_equal_those_in_training(name):
    backbone, frozen, adapters = fixtures.load(name, dtype="bfloat16")
    written, trained = sampled(backbone, frozen, adapters, fixtures.tokens(name)[0], Sampling(90, stops=STOPS), 16)
    np.testing.assert_allclose(written.log_probability, trained, atol=0.15)


@pytest.mark.parametrize("name", ["t5", "llama"])
def test_cudnn_passes_its_check_and_agrees_with_transformers_in_bins(name):
    backbone, frozen, adapters = fixtures.load(name, dtype="bfloat16")
    assert backbone.kernel == "cudnn"
    tokens = [x[:STATES] for x in repeated(name)]
    scores, hidden = jax.jit(binned(backbone, *repeated(name)).score)(frozen, adapters, *tokens)
    fixtures.assert_close(scores[fixtures.OFFERED], fixtures.expected(name)["logits"], 0.05)
    fixtures.assert_close(hidden[fixtures.OFFERED], fixtures.expected(name)["hidden"], 0.05)
