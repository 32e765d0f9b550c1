"""Store small runs, a sweep, a study and a sampler as the installed version writes them, with what each answers.

Run it once for each release, with that release installed: `python tests/compat/make_fixtures.py WORKSPACE COMMIT`. It
works in that folder, skips what is there already, and writes stored.tar.xz and answers.json to tests/compat/COMMIT/.
"""

import contextlib
import hashlib
import io
import json
import os
import re
import shlex
import shutil
import signal
import sys
import tarfile
from pathlib import Path
from unittest import mock

import jax
import numpy as np
from safetensors.numpy import save_file

from magellax.experiments import GoalSampler, Interrupted, RunConfig, load_run, sweep_runs, train
from magellax.experiments.cli import main

HERE = Path(__file__).resolve().parent
PLACEHOLDER, WITH_PATHS = "@WORKSPACE@", (".json", ".txt", ".toml", ".csv")

_HEADS = "--backbone.lora-rank 2 --agent.critic-layers 8 --agent.competence-layers 8"
_SMALL = f"""--devices 1 {_HEADS} --estimator.batch-size 4 --estimator.memory 64 --estimator.refresh-every 8
    --estimator.learning-rate 0.01 --evaluation.train 4 --evaluation.held-out 0 --rollout.envs 8"""
_ZOO = f"{_SMALL} --episodes 60 --evaluation.every 40 --learner.batch-size 8 --learner.replay-size 256"
_ZOO += " --learner.learning-rate 0.02"
_REHEARSAL = f"{_ZOO} --learner.recent-size 64 --learner.rehearsal-size 16"
_POOL = "--curriculum.pool-size 16"
_SIMULATED = f"{_SMALL} --episodes 120 --evaluation.every 80 --learner.speed 10"
_WRITING = """--devices 1 --agent.competence-layers 8 --estimator.batch-size 4 --estimator.memory 64 --rollout.envs 4
    --rollout.group-size 4 --learner.max-tokens 6 --learner.learning-rate 0.01 --evaluation.train 4
    --evaluation.held-out 2 --evaluation.every 32 --episodes 64"""
_ZOO_GOALS = ["Grasp door: door, water, cow, carrot", "Grow cow: water, carrot, cow, door"]
_TOWN = "zombies,map=hamlet,people=3,zombies=1,steps=8,recalled=2"

# Each run's command, and the goals that it is asked about. Only those with a path among their settings need --out.
RUNS = {
    "default": (f"{_REHEARSAL} {_POOL} --curriculum.kept-size 8 --goals 500", _ZOO_GOALS),
    "sac": (
        f"smoke {_ZOO} --learner sac --learner.actor-start 2 --agent.critic pair --curriculum magellan "
        "--curriculum.pool-size 16 --watch online-alp --goals 500",
        _ZOO_GOALS,
    ),
    "ppo": (
        f"babyai {_SMALL} --goals goto,levels=50 --rollout.steps 32 --learner.batch-size 64 --episodes 16 "
        "--evaluation.every 8",
        [],
    ),
    "self-regulated": (
        f"self-regulated --model tiny {_REHEARSAL} {_POOL} --curriculum.variations 4 --curriculum.skills 2 "
        "--curriculum.solved-size 8 --curriculum.proposal-room 16",
        _ZOO_GOALS,
    ),
    "file": (
        f"simulated --goals goals.csv {_SIMULATED} --curriculum magellan --out file",
        ["add 3 and 1", "prove lemma 99"],
    ),
    "town": (
        f"--env {_TOWN} {_SMALL} --rollout.envs 2 --learner.batch-size 16 --episodes 24 --evaluation.every 12 "
        "--quick-compile True",
        [],
    ),
    "pretrained": (f"--model t5 {_REHEARSAL} --curriculum uniform --goals 500 --out pretrained", _ZOO_GOALS),
    "reasoning": (
        f"reasoning {_WRITING} {_POOL} --learner.supervised-steps 40 --learner.supervised-batch-size 16",
        ["Sort 3 1 4"],
    ),
    # Its model starts from an adapter, in the type that an accelerator would choose.
    "problems": (
        f"problems {_WRITING} {_POOL} --model tuned --backbone.dtype bfloat16 --backbone.lora-rank 2 "
        "--goals problems.jsonl --reward tests.compat.rewards:is_odd --text.chat-template False --out problems "
        "--quick-compile True",
        ["add 3 and 1"],
    ),
}
SWEEP, STUDY = "sweep rates.toml --workers 1", "study curricula --quick --seeds 1 --settings small.toml --workers 1"

_TEXTS = [
    (text, topic) for n in range(10) for text, topic in ((f"add {n} and 1", "sums"), (f"prove lemma {n}", "proofs"))
]
_BASE = """[base]
"backbone.lora_rank" = 2
"agent.critic_layers" = [8]
"agent.competence_layers" = [8]
"estimator.memory" = 64
"""
_INPUTS = {
    "goals.csv": "prompt,topic\n" + "".join(f"{text},{topic}\n" for text, topic in _TEXTS),
    "problems.jsonl": "".join(json.dumps({"prompt": text, "topic": topic}) + "\n" for text, topic in _TEXTS),
    "small.toml": _BASE + 'goals = "500"\n"learner.recent_size" = 64\n"learner.rehearsal_size" = 16\n',
    "rates.toml": f"""preset = "simulated"
{_BASE}curriculum = "uniform"
goals = "babyai"
episodes = 120
"rollout.envs" = 8
"estimator.batch_size" = 4
"learner.speed" = [10.0]
"evaluation.every" = 40
"evaluation.train" = 4
"evaluation.held_out" = 0
[grid]
"estimator.learning_rate" = [0.001, 0.01, 0.03]
""",
}


def printed(*arguments, status=0):
    """What a command prints."""
    with contextlib.redirect_stdout(io.StringIO()) as shown:
        found = main([str(argument) for argument in arguments])
    assert found == status, shown.getvalue()
    return shown.getvalue()


def array_digests(state):
    """A digest of each array, with no name, so that a later version may arrange the state differently."""
    arrays = [np.asarray(leaf) for leaf in jax.tree.leaves(state) if leaf.size]
    return sorted({hashlib.sha256(array.tobytes()).hexdigest()[:10] for array in arrays})


def report_cells(folder):
    """The numbers in the tables of a folder's report, which is written again."""
    printed("report", folder)
    cells = re.findall(r"<td[^>]*>([^<]*)</td>", Path(folder, "report.html").read_text())
    return sorted({cell for cell in cells if re.fullmatch(r"[-\d.,%\[\] ]+", cell)})


def run_answers(folder, goals, *, play):
    run = load_run(folder)
    answers = {"eval": run.evaluate(), "predict": [one._asdict() for one in run.predict(goals)] if goals else []}
    return answers | {"play": run.play(goals) if play else [], "arrays": array_digests(run.state)}


def states(folder):
    return json.loads(printed("status", folder, "--json"))


def sampler_answers(sampler):
    """What a sampler says, and then its estimates after more outcomes."""
    asked = ["add 3 and 1", "prove lemma 99"]
    answers = {"goals": sampler.goals, "competence": sampler.competence(asked), "chances": sampler.probabilities()}
    answers["draws"] = sampler.sample(8)
    _practise(sampler, sampler.goals[:12])  # with the pending outcomes, enough for one update
    return answers | {"later": sampler.competence(asked)}


def _practise(sampler, goals):
    sampler.update(goals, [float(goal.startswith("add")) for goal in goals])


@contextlib.contextmanager
def _stopping_early():
    """Training saves and stops after its first evaluation, as it would at a SIGTERM."""
    from magellax.experiments.run import training

    drive = training.drive

    def stopping(runs, slots, stop_signal):
        return drive(runs, slots, lambda: signal.SIGTERM if runs[0].progress.lines else None)

    with mock.patch.object(training, "drive", stopping):
        yield


def _interrupt(run):
    """Put a sweep's run back to its first evaluation."""
    shutil.rmtree(run.folder)
    with _stopping_early(), contextlib.suppress(Interrupted):
        train(RunConfig.from_settings(run.settings | {"devices": 1}), run.folder, quiet=True)


def _make_run(name):
    command, goals = ["train", *shlex.split(RUNS[name][0])], RUNS[name][1]
    with _stopping_early():
        folder = printed(*command, status=128 + signal.SIGTERM).partition(":")[0]
    run, play = load_run(folder), name in ("default", "pretrained")
    made = {"command": command, "folder": folder, "goals": goals, "metrics": run.metrics(), "audit": run.audit()}
    return made | run_answers(folder, goals, play=play) | {"report": report_cells(folder)}


def _make_sweep():
    """One run is done, one was interrupted and one has not begun."""
    printed(*SWEEP.split())
    _, second, third = sweep_runs(folder := "runs/rates")
    shutil.rmtree(third.folder)
    _interrupt(second)
    return {"command": SWEEP.split(), "folder": folder, "status": states(folder), "report": report_cells(folder)}


def _make_study():
    """One run is recorded, and the other was interrupted."""
    printed(*STUDY.split())
    last = sweep_runs(folder := "runs/studies/curricula-quick")[-1]
    _interrupt(last)
    results = json.loads(Path(folder, "results.json").read_bytes())
    results["runs"] = [run for run in results["runs"] if run["arm"] != last.label]
    Path(folder, "results.json").write_text(json.dumps(results))
    return {"command": STUDY.split(), "folder": folder, "status": states(folder), "report": report_cells(folder)}


def _make_sampler():
    sampler = GoalSampler([text for text, _ in _TEXTS], sampler="informative")
    for _ in range(5):
        _practise(sampler, sampler.sample(20))
    sampler.add(["add 100 and 1"])
    sampler.save("sampler.npz")
    return sampler_answers(sampler)


def _write_adapter(folder):
    """A small LoRA on two kinds of layer, beside its base."""
    config, draw, tensors = json.loads((folder / "config.json").read_bytes()), np.random.RandomState(0), {}
    width, inner = config["hidden_size"], config["intermediate_size"]
    for layer in range(config["num_hidden_layers"]):
        for module, inputs in (("self_attn.q_proj", width), ("mlp.down_proj", inner)):
            for half, shape in (("A", (2, inputs)), ("B", (width, 2))):
                name = f"base_model.model.model.layers.{layer}.{module}.lora_{half}.weight"
                tensors[name] = 0.02 * draw.standard_normal(shape).astype(np.float32)
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": 1}))
    save_file(tensors, folder / "adapter_model.safetensors")
    (folder / "adapter_config.json").write_text(json.dumps({"peft_type": "LORA", "r": 2, "lora_alpha": 2}))


def _pack(workspace, archive):
    """Leave out what is written again, and what names this machine."""
    with tarfile.open(archive, "w:xz") as tar:
        for path in sorted(path for path in workspace.rglob("*") if path.is_file()):
            name = path.relative_to(workspace)
            if name.parts[0] == "answers" or "logs" in name.parts or path.suffix in (".html", ".svg"):
                continue
            if "checkpoints" in name.parts:
                checkpoints = workspace.joinpath(*name.parts[: name.parts.index("checkpoints") + 1])
                if not path.is_relative_to(max(checkpoints.iterdir())):
                    continue
            content = path.read_bytes()
            if path.suffix in WITH_PATHS:
                content = content.replace(bytes(workspace), PLACEHOLDER.encode())
            assert bytes(workspace) not in content, name
            entry = tarfile.TarInfo(name.as_posix())
            entry.size = len(content)
            tar.addfile(entry, io.BytesIO(content))


def make_fixtures(workspace, release):
    (workspace / "answers").mkdir(parents=True, exist_ok=True)
    os.chdir(workspace)
    for model, copy in (("t5", "t5"), ("llama", "tuned")):
        shutil.copytree(HERE.parent / "models" / "pretrained" / "tiny" / model, copy, dirs_exist_ok=True)
    _write_adapter(Path("tuned"))
    for name, text in _INPUTS.items():
        Path(name).write_text(text)
    others, answers = {"sweep": _make_sweep, "study": _make_study, "sampler": _make_sampler}, {}
    for name in (*RUNS, *others):
        if not (kept := Path("answers", name)).exists():
            print(f"making {name}", flush=True)
            kept.write_text(json.dumps(_make_run(name) if name in RUNS else others[name]()))
        answers[name] = kept.read_text().replace(str(workspace), PLACEHOLDER)

    home = HERE / release
    home.mkdir(exist_ok=True)
    _pack(workspace, home / "draft")
    (home / "draft").replace(home / "stored.tar.xz")
    (home / "draft").write_text("{\n" + ",\n".join(f'"{name}": {text}' for name, text in answers.items()) + "\n}\n")
    (home / "draft").replace(home / "answers.json")


if __name__ == "__main__":
    sys.path.append(str(HERE.parents[1]))  # for the reward function
    make_fixtures(Path(sys.argv[1]).resolve(), sys.argv[2])
