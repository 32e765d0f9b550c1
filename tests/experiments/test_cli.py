import codecs
import dataclasses
import io
import re
import subprocess
import sys
import types

import pytest

from magellax.engine.curricula import CURRICULA
from magellax.envs import LittleZoo
from magellax.experiments import make_config
from magellax.experiments.cli import main
from magellax.experiments.presets import PRESETS
from magellax.experiments.run import training
from magellax.experiments.run.queries import read_goals
from magellax.experiments.storage.folder import RunFolder
from tests.experiments.tiny import TINY, contents, flags, tiny_config

GOALS = ["Grasp door: door, water, cow, carrot", "Grow cow: water, carrot, cow, door"]


@pytest.fixture
def parsed(monkeypatch):
    """The config and the folder that a command line would train."""

    def parse(*arguments):
        calls = []
        monkeypatch.setattr(training, "train", lambda *call, **_: calls.append(call))
        assert main(["train", *arguments]) == 0
        return calls[0]

    return parse


@pytest.mark.parametrize("preset", PRESETS)
def test_a_preset_with_no_flags_is_that_preset(parsed, preset):
    assert parsed(preset)[0] == make_config(preset)


def test_flags_and_overrides_agree(parsed):
    assert parsed(*flags(TINY))[0] == tiny_config()
    changes = {
        "model": "a/b",
        "learner": "sac",
        "backbone.remat": True,
        "agent.critic_layers": (3, 4),
        "learner.gamma": 0.5,
    }
    assert parsed("smoke", *flags(changes))[0] == make_config("smoke", changes)


def test_whole_numbers_may_have_an_exponent(parsed):
    given = parsed("--episodes", "1e6", "--learner.replay-size", "2.5e4", "--agent.critic-layers", "1e1", "1_0")[0]
    wanted = {"episodes": 10**6, "learner.replay_size": 25_000, "agent.critic_layers": (10, 10)}
    assert given == make_config("default", wanted)


@pytest.mark.parametrize(
    "command",
    [
        "train --out URL",
        "train --branch-from URL",
        "train --goals URL",
        "train --model URL",
        "compile --hlo URL",
        "eval URL",
        "eval run --model URL",
        "export run --out URL",
        "play --env zombies --model URL",
        "sweep URL",
        "sweep a.toml --out URL",
        "sweep a.toml --store URL",
        "study curricula --out URL",
        "study curricula --settings URL",
        "study curricula --model URL",
        "status URL",
        "report URL",
    ],
)
def test_a_url_is_refused_wherever_a_path_is_taken(capsys, monkeypatch, tmp_path, command):
    monkeypatch.chdir(tmp_path)
    assert main(command.replace("URL", "gs://bucket/run").split()) == 2
    assert "gs://bucket/run is a URL" in capsys.readouterr().err
    assert not any(tmp_path.iterdir())


def test_a_url_is_not_taken_for_a_goal():
    with pytest.raises(ValueError, match="is a URL"):
        read_goals(["s3://bucket/goals"], None)
    assert read_goals(["s3://bucket must be emptied"], None) == ["s3://bucket must be emptied"]


def test_watch_may_be_repeated(parsed):
    assert list(parsed("--watch", "plr", "--watch", "online-alp")[0].watch) == ["plr", "online-alp"]


def test_the_preset_may_follow_flags_and_is_not_taken_from_one(parsed):
    assert parsed("--seed", "3", "smoke")[0] == make_config("smoke", {"seed": 3})
    config, out = parsed("--out", "smoke")
    assert (config, str(out)) == (make_config(), "smoke")


@pytest.mark.parametrize("curriculum", CURRICULA)
def test_the_curriculum_flags_are_the_curriculums_fields(capsys, curriculum):
    assert main(["train", "--curriculum", curriculum, "--help"]) == 0
    shown = set(re.findall(r"--curriculum\.([a-z0-9-]+)", capsys.readouterr().out))
    assert shown == {field.name.replace("_", "-") for field in dataclasses.fields(CURRICULA[curriculum])}


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("", "name a command"),
        ("trian", "did you mean train"),
        ("train smok", "did you mean smoke"),
        ("train smoke extra", "'extra' is neither"),
        ("train --curriculum", "expected one argument"),
        ("train --curriculum uniform --curriculum.epsilon-end 0.1", "uniform has no setting curriculum.epsilon_end"),
        ("train --episodes ten", "--episodes"),
        ("train --episodes 1.5", "--episodes"),
        ("train --episodes 1e999", "--episodes"),
        ("eval elsewhere --episodes 1e3", "elsewhere is not a run"),
        ("train --learner.batch-size 2e9", "use a lower --learner.batch-size"),
        ("train --estimator.batch-size 2e9", "or --estimator.batch-size"),
        ("train --episodes -5", "episodes must be"),
        ("train --backbone.lora-rank 0", "lora_rank must be"),
        ("train --env zoo", "unknown environment"),
        ("train --goals 1k", "no goal set '1k'"),
        ("train --goals full --curriculum online-alp", "a record for every goal"),
        ("train --devices 999", "JAX has only"),
        ("train --model ./missing", "neither a folder"),
        ("train smoke --branch-from elsewhere", "leave the preset out"),
        ("train --branch-from elsewhere", "elsewhere is not a run"),
        ("eval elsewhere", "elsewhere is not a run"),
        ("report elsewhere", "elsewhere is not a run"),
        ("play elsewhere --env little-zoo", "leave --env out"),
        ("play --goal nonsense", "not a verb"),
    ],
)
def test_a_usage_error_exits_2_and_leaves_no_files(capsys, monkeypatch, tmp_path, command, message):
    monkeypatch.chdir(tmp_path)
    assert main(command.split()) == 2
    assert message in capsys.readouterr().err
    assert not contents(tmp_path)


def test_stored_runs_are_guarded_before_anything_is_loaded(capsys, tmp_path):
    RunFolder(tmp_path).write_record({"settings": make_config("smoke").settings()})
    record = (tmp_path / "config.json").read_bytes()
    for command, message in [
        (f"train smoke --out {tmp_path} --seed 1 --learner sac", "seed is 0, not 1; learner is sil, not sac"),
        (f"train --branch-from {tmp_path} --out {tmp_path}/child", "never writes in its parent"),
        (f"export {tmp_path} --out {tmp_path}/adapter", "built-in model tiny"),
        (f"predict {tmp_path} goals.txt", "neither a file nor a goal"),
        (f"predict {tmp_path}", "no goals"),
        (f"eval {tmp_path} --episodes 0", "episodes must be"),
    ]:
        assert main(command.split()) == 2
        assert message in capsys.readouterr().err
    assert (tmp_path / "config.json").read_bytes() == record


def test_help_and_early_errors_never_import_jax():
    script = (
        "import sys; from magellax.experiments.cli import main\n"
        "codes = [main(line.split()) for line in ('--help', 'predict --help', 'train smok', 'eval nowhere')]\n"
        "assert codes == [0, 0, 2, 2] and 'jax' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", script], check=True, capture_output=True)


def test_bench_is_given_its_arguments(monkeypatch):
    calls = []
    module = types.SimpleNamespace(run_benchmarks=lambda *call, **_: calls.append(call))
    monkeypatch.setitem(sys.modules, "magellax.experiments.bench.runner", module)
    assert (main(["bench"]), main(["bench", "step.builtin", "--json"])) == (0, 0)
    assert calls == [(None, False), ("step.builtin", True)]


@pytest.mark.parametrize(
    ("typed", "ending"), [("99\ngo to DOOR\nGrasp\n", "Goal reached after 2 steps."), ("q\n", "> "), ("", "> ")]
)
def test_playing_by_hand(capsys, monkeypatch, typed, ending):
    monkeypatch.setattr(sys, "stdin", io.StringIO(typed))
    assert main(["play", "--goal", GOALS[0]]) == 0
    shown = capsys.readouterr().out
    assert "Goal: Grasp door" in shown
    assert shown.rstrip("\n").endswith(ending)
    assert ("Type a number" in shown) == ("99" in typed)


@pytest.mark.parametrize(
    "content",
    [
        "\n".join(GOALS).encode(),
        codecs.BOM_UTF8 + "\r\n".join(["# mine", "", *GOALS, ""]).encode(),
        "\r".join(GOALS).encode("utf-16"),
        "\n".join(["sep=;", *GOALS]).replace(",", ";").encode(),
        "\n".join(GOALS).replace(", ", "\t").encode(),
        "\n".join(f'"{goal}"' for goal in GOALS).replace(",", '","').encode(),
        "".join(f'"{goal}",,\n' for goal in ["Goal", *GOALS]).encode(),
        "\n".join(GOALS).replace(" ", "\xa0").encode("cp1252"),
    ],
)
def test_a_goal_file_is_read_however_it_was_saved(tmp_path, content):
    (tmp_path / "goals.txt").write_bytes(content)
    assert read_goals([GOALS[1], str(tmp_path / "goals.txt")], LittleZoo()) == [GOALS[1], *GOALS]


@pytest.mark.parametrize(
    ("content", "message"),
    [(b"\nGrasp dor: door, water, cow, carrot", "line 2: unknown object"), (b"PK\3\4\0\0\0\x08", "not plain text")],
)
def test_a_bad_goal_file_is_named(tmp_path, content, message):
    (tmp_path / "goals.txt").write_bytes(content)
    with pytest.raises(ValueError, match=message):
        read_goals([str(tmp_path / "goals.txt")], LittleZoo())
