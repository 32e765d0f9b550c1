"""Runs whose files are made up, for tests of reports and searches."""

import json

from magellax.experiments.storage.folder import FIRST_EVALUATION, METRICS, REPORT, SUMMARY, RunFolder
from magellax.experiments.sweep.status import read_states


def invent_run(path, settings, success):
    """A finished run. `success` gives that of its two categories at a count of episodes."""
    folder, every = RunFolder(path), settings["evaluation.every"]
    path.mkdir(parents=True, exist_ok=True)
    folder.write_record({"settings": settings, "versions": {}, "devices": ["cpu:0"]})

    def evaluation(episodes):
        if settings["env"] == "problems":  # `success` is a graded reward, which never counts as a success
            return {"episodes": episodes, "success/train/a": 0.0, "reward/train": success(episodes)}
        named = (f"{metric}/train/{name}" for metric in ("success", "competence", "alp") for name in "ab")
        return {"episodes": episodes, "calibration_error/train": 0.125} | dict.fromkeys(named, success(episodes))

    def work(episodes):
        return {"tokens": 30 * episodes, "flops": parameters * episodes} if parameters else {}

    parameters = (settings.get("backbone.width") or 0) ** 2
    logged = {"share/a": 0.25, "share/b": 0.75, "loss/actor": -1.5, "entropy": 0.5, "learning_rate": 2.5e-4}
    lines = [
        evaluation(episodes) | {"env_steps": 4 * episodes, "seconds": episodes / 50} | work(episodes) | logged
        for episodes in range(every, settings["episodes"] + 1, every)
    ]
    folder.write_json(FIRST_EVALUATION, evaluation(0))
    folder.write(METRICS, [json.dumps(line) + "\n" for line in lines])
    folder.write_json(SUMMARY, lines[-1] | {"trained_parameters": parameters})
    folder.write(REPORT, "")


def inventing(success, trained):
    """Stands in for `run_plan`. `success` takes a run and episodes, and may raise. `trained` collects what it did."""

    def run_plan(plan, folder, store, launch, leave=()):
        store = store or folder.path / "runs"
        folder.path.mkdir(parents=True, exist_ok=True)
        folder.write_plan(plan, str(store))
        for run in read_states(folder, plan, store):
            if run.state != "done" and run.name not in leave:
                trained.append((run.label, run.seed, run.settings["episodes"]))
                try:
                    success(run, run.settings["episodes"])
                except (FloatingPointError, OSError) as error:
                    folder.record_failure(run.name, str(error), diverged=isinstance(error, FloatingPointError))
                else:
                    invent_run(run.folder, run.settings, lambda episodes, run=run: success(run, episodes))
        return read_states(folder, plan, store)

    return run_plan
