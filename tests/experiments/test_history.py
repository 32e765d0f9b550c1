"""Kept checkpoints, and the other things that a run keeps of its past."""

import gzip
import json
from functools import partial

import jax
import numpy as np
import pytest

from magellax.engine.checkpoint import Checkpoints, state_digest
from magellax.experiments import branch_config, load_run, train
from magellax.experiments.cli import main
from magellax.experiments.run.history import Progress, find_checkpoint, retained
from magellax.experiments.run.profile import phases_of
from magellax.experiments.run.programs import Programs
from magellax.experiments.statistics import mean_success
from magellax.experiments.storage import migration
from magellax.experiments.storage.folder import FIRST_EVALUATION, RunFolder
from tests.experiments.doors import doors_config
from tests.experiments.fake import faked, sharing

PROGRAM = """HloModule jit_advance, is_scheduled=true

ENTRY %main (x: f32[]) -> f32[] {
  %dot.1 = f32[2]{0} dot(%a, %b), metadata={op_name="jit(advance)/while/body/learner/transpose(jvp(collect))/dot"}
  %while.2 = (s32[], f32[2]{0}) while(%t), body=%b, metadata={op_name="jit(advance)/while/body/collect/while"}
  ROOT %copy.3 = f32[] copy(%x)
}"""


def test_the_newest_the_milestones_and_the_best_are_kept_and_found(tmp_path):
    checkpoints = Checkpoints(tmp_path / "checkpoints", {}, partial(retained, 3))
    for episodes in range(0, 100, 9):
        best_at = None if episodes < 9 else 9 if episodes < 45 else 45
        progress = Progress(episodes=episodes, milestone={27: 25, 54: 50}.get(episodes), best_at=best_at)
        checkpoints.save({"x": np.int32(episodes)}, progress._asdict())
    assert [notes["episodes"] for notes in checkpoints.notes().values()] == [27, 45, 54, 81, 90, 99]
    template = jax.device_put({"x": np.int32(0)})
    found = (find_checkpoint(checkpoints, choice) for choice in (25, 27, "best", None))
    assert [checkpoints.restore(template, pytest.fail, step).state["x"] for step in found] == [27, 27, 45, 99]
    with pytest.raises(ValueError, match=r"no checkpoint at 9 episodes.* choose from 25, 45, 50, 81, 90, 99, best$"):
        find_checkpoint(checkpoints, 9)


@pytest.mark.parametrize(("updates", "expected"), [(0, 0), (3, np.nan)])
def test_a_scalar_that_was_not_logged_yet_is_unknown_and_not_zero(tmp_path, updates, expected):
    def state(*names):
        return {"metrics": {"updates": np.int32(updates), "scalars": dict.fromkeys(names, np.float32(2))}}

    Checkpoints(tmp_path, {}).save(state("loss", "dropped"), {})
    restored = Checkpoints(tmp_path, {}).restore(
        jax.device_put(state("loss", "entropy")), pytest.fail, migrate=migration.arrays
    )
    np.testing.assert_equal(jax.device_get(restored.state["metrics"]["scalars"]), {"loss": 2, "entropy": expected})


def test_an_operation_belongs_to_its_outermost_phase_and_a_loop_to_none():
    assert phases_of(PROGRAM) == ("jit_advance", {"dot.1": "learner", "copy.3": "other"})


@pytest.fixture(scope="module")
def kept(tmp_path_factory):
    """A real run, whose programs the module's other runs share."""
    folder, config = tmp_path_factory.mktemp("kept"), doors_config(keep_every=200, **{"estimator.refresh_every": 4})
    with sharing(Programs(config)):
        train(config, folder, quiet=True, profile=True)
        yield folder


def test_a_kept_checkpoint_is_the_state_of_a_shorter_run_and_evaluates_as_it_did(kept, tmp_path, capsys):
    short = train(doors_config(episodes=200, **{"estimator.refresh_every": 4}), tmp_path, quiet=True)
    assert state_digest(load_run(kept, checkpoint=200).state) == short["state_digest"]
    best = max(reversed(load_run(kept).metrics()), key=mean_success)
    assert main(["eval", str(kept), "--checkpoint", "best", "--json"]) == 0
    line = json.loads(capsys.readouterr().out)
    assert line == pytest.approx({name: best[name] for name in line}, abs=1e-6)  # two devices round otherwise
    assert main(["eval", str(kept), "--checkpoint", "1e3"]) == 2
    assert "no checkpoint at 1,000 episodes" in capsys.readouterr().err


def test_evaluation_follows_the_seed_and_is_paired_across_variants(kept, tmp_path):
    def branch(name, **changes):
        """Its first evaluation is of the parent's policy, so only the evaluation's luck can differ."""
        config = branch_config(kept, {"checkpoint": 200, "episodes": 300} | changes)
        train(config, tmp_path / name, quiet=True)
        return RunFolder(tmp_path / name).read_json(FIRST_EVALUATION)

    parent = load_run(kept, checkpoint=200)
    first = branch("first", seed=5)
    assert first == branch("variant", seed=5, **{"learner.gamma": 0.5}) != branch("other", seed=6)
    assert first == pytest.approx(parent.evaluate(seed=5)) and first != pytest.approx(parent.evaluate())
    run = load_run(tmp_path / "first")  # on two devices, which round differently from training's one
    assert run.metrics()[-1] == pytest.approx(run.metrics()[-1] | run.evaluate())


@pytest.mark.parametrize(
    ("flags", "words"), [("--checkpoint 777", "no checkpoint at 777"), ("--learner ppo", "keeps its parent's")]
)
def test_a_dry_run_refuses_a_branch_that_could_not_start(kept, capsys, flags, words):
    assert main(["train", "--dry-run", "--branch-from", str(kept), *flags.split()]) == 2
    assert words in capsys.readouterr().err


def test_a_branch_from_an_earlier_checkpoint_begins_with_that_evaluation(kept, tmp_path):
    train(branch_config(kept, {"checkpoint": 400}), tmp_path, quiet=True)
    first, line = RunFolder(tmp_path).read_json(FIRST_EVALUATION), load_run(kept).metrics()[3]
    assert first == pytest.approx({name: line[name] for name in first})
    assert branch_config(tmp_path).checkpoint is None


def test_a_run_keeps_episodes_from_across_training_and_logs_its_optimization(kept):
    assert sorted(path.stem[-1] for path in kept.glob("diagnostics/episodes_*")) == list("0124")
    assert RunFolder(kept).read_json(FIRST_EVALUATION)["episodes"] == 0
    page = (kept / "report.html").read_text()
    assert page.count('<details class="episode"') > 5 and "<summary>Before training</summary>" in page
    assert all(
        f"<figcaption>{title}<" in page for title in ("Critic loss", "Entropy", "Gradient norm", "Learning rate")
    )
    assert "known objects" not in page
    first = load_run(kept).metrics()[
        0
    ]  # the replay is empty at first, which must not dilute a loss that starts at log 2
    assert first["trained"] < 0.9 and first["loss/critic"] > 0.5 and first["entropy"] > 0.5


def test_a_profile_has_every_phase(kept):
    found = RunFolder(kept).read_json("profile/shares.json")
    assert found["updates"] == 4 and sum(found["shares"].values()) == pytest.approx(1)
    assert min(found["shares"][phase] for phase in ("collect", "learner", "estimator")) > 0.01
    events = json.loads(gzip.decompress((kept / "profile" / "phases.json.gz").read_bytes()))["traceEvents"]
    assert {event["args"]["name"] for event in events if event["ph"] == "M"} == found["shares"].keys()
    assert list(kept.glob("profile/plugins/profile/*/*.xplane.pb"))


def test_a_run_that_diverges_keeps_its_best_and_a_dry_run_knows_how_far_it_got(tmp_path, capsys):
    with faked():
        with pytest.raises(FloatingPointError):
            train(doors_config(**{"estimator.learning_rate": 1e30, "evaluation.every": 7}), tmp_path, quiet=True)
        assert int(load_run(tmp_path, checkpoint="best").state.episodes) == 14
    assert main(["train", "--dry-run", "--out", str(tmp_path)]) == 0
    assert "# continues from 14 episodes" in capsys.readouterr().out
    assert main(["train", "--dry-run", "--out", str(tmp_path), "--episodes", "10"]) == 2
    assert "already has 14 episodes" in capsys.readouterr().err
