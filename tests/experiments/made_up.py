"""A stand-in for training: it writes the files of a finished run, with curves that are known."""

import json

from magellax.envs.little_zoo.rules import CATEGORIES
from magellax.envs.little_zoo.tasks import TASKS
from magellax.experiments.storage.folder import AUDIT, FIRST_EMBEDDINGS, LAST_EVALUATION, METRICS, SUMMARY, RunFolder
from magellax.experiments.sweep.launch import store_of
from magellax.experiments.sweep.status import read_states

MASTERS_AT = {"magellan": 100_000, "balanced": 60_000, "ek-online-alp": 50_000}
"""Episodes for the animals, less 5,000 for each seed after the first. Other curricula never get there."""
ERRORS = {"uniform": 0.06, "online-alp": 0.4, "ek-online-alp": 0.04}


class Trainer:
    """In place of `run_plan`. Runs whose label is in `failing` write nothing."""

    def __init__(self):
        self.trained, self.failing, self.launches = [], (), []

    def __call__(self, plan, folder, store, launch):
        self.launches.append(launch)
        runs_at = store_of(folder, store)
        folder.path.mkdir(exist_ok=True)
        folder.write_plan(plan, str(runs_at.resolve()))
        for run in read_states(folder, plan, runs_at):
            if run.state != "done" and run.label not in self.failing:
                self.trained.append((run.label, run.seed, run.settings["episodes"]))
                write_run(run.folder, run.settings)
        return read_states(folder, plan, runs_at)


def write_run(path, settings):
    path.mkdir(parents=True, exist_ok=True)
    folder, record = RunFolder(path), {"settings": settings, "versions": {"jax": "0"}, "devices": ["made up:0"]}
    start, every = 0, settings["evaluation.every"]
    if settings["branch_from"]:
        start = json.loads((path.parent / settings["branch_from"] / SUMMARY).read_text())["episodes"]
        record["parent"] = {"episodes": start}
    end = settings["episodes"] or settings["env_steps"]
    lines = [line(settings, at) for at in range((start // every + 1) * every, end + 1, every)]
    size = (settings.get("backbone.width") or 0) ** 2
    folder.write_record(record)
    folder.write(METRICS, "".join(json.dumps(one) + "\n" for one in lines))
    folder.write_json(SUMMARY, lines[-1] | {"step_bytes": 10**6 * settings["rollout.envs"], "trained_parameters": size})
    mixed, apart = (
        {"a": [[0, 0], [1, 1]], "b": [[0, 0.1], [1, 0.9]]},
        {"a": [[0, 0], [0, 0.1]], "b": [[1, 1], [1, 0.9]]},
    )
    folder.write_json(FIRST_EMBEDDINGS, {"points": mixed})
    folder.write_json(LAST_EVALUATION, {"episodes": lines[-1]["episodes"], "embeddings": {"points": apart}})
    alarm = ["proxy"] * ("farmable" in str(settings["goal_changes"]))
    entry = {"kind": "reflection", "episodes": lines[-1]["episodes"], "alarms": alarm}
    folder.write(AUDIT, json.dumps(entry) + "\n")


def line(settings, episodes):
    curriculum, offset = settings["curriculum"], settings["seed"] - 201
    found = {"episodes": episodes + 3, "env_steps": 6 * episodes, "evaluation_episodes": 8 * episodes}
    found["updates"] = 4 * episodes // settings["rollout.envs"]
    found["seconds"] = episodes / settings["rollout.envs"] ** 0.5
    if width := settings.get("backbone.width"):  # success is in proportion to FLOPs over the width
        found["env_steps"] = episodes if settings["env_steps"] else found["env_steps"]
        return found | {
            "flops": episodes * width**2,
            "success/train/all": episodes * width / 3e7,
        }
    if "mind.memory" in settings:
        return found | town_line(settings, offset)
    mastered = episodes >= MASTERS_AT.get(curriculum, 10**9) - 5000 * offset
    splits = ["train", *["unseen_scenes", "unseen_objects"] * (settings["evaluation.held_out"] > 0)]
    for category in TASKS if settings["env"] == "task-zoo" else CATEGORIES:
        success = 0 if category == "impossible" else 1 if mastered or "vore" not in category else 0.2
        found |= {f"share/{category}": 0.2, f"practice_success/{category}": success}
        for group in (f"{split}/{category}" for split in splits if split == "unseen_scenes" or category in CATEGORIES):
            believed = success - ERRORS.get(curriculum, 0.06)
            found |= {f"success/{group}": success, f"competence/{group}": believed, f"uncertainty/{group}": 0.1}
            found[f"true_competence/{group}"] = success
            found |= {f"watch/{name}/competence/{group}": believed - ERRORS[name] for name in settings["watch"]}
    return found


def town_line(settings, offset):
    """Introspection adds 0.1 to survival alone, and memory 0.2; the three controls cost 0.3, 0.15 and 0.05."""
    lift = 0.1 * (settings["mind.introspection"] and settings["env"] == "zombies") + 0.2 * settings["mind.memory"]
    line = {"success/train/goal": 0.4 + 0.05 * offset + lift - 0.3 * (settings["mind.thoughts"] == "random")}
    line["success/train/goal"] -= {"random": 0.15, "coin": 0.05}.get(settings["mind.trigger"], 0)
    scores = {"mind/score_auc": 0.7, "mind/success_after_score/2": 0.4, "mind/success_after_score/5": 0.9}
    return line | {"mind/calls": 100} | (scores if settings["mind.introspection"] else {})
