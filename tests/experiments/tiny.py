"""The one config that every end-to-end test trains, as each other shape would cost a compile."""

from magellax.experiments import make_config

TINY = {
    "goals": "grasp",
    "goal_changes": ("250:replace:unseen-objects", "450:extend:25k"),
    "episodes": 700,
    "watch": ("online-alp",),
    "watch.online-alp.window": 4,
    "rollout.envs": 16,
    "rollout.steps": 2,
    "learner.batch_size": 16,
    "learner.replay_size": 512,
    "estimator.batch_size": 8,
    "estimator.refresh_every": 8,
    "curriculum.pool_size": 32,
    "evaluation.every": 200,
    "evaluation.train": 16,
    "evaluation.held_out": 4,
}


def tiny_config(**changes):
    return make_config("default", TINY | changes)


def flags(settings):
    words = []
    for name, value in settings.items():
        words += [f"--{name.replace('_', '-')}", *map(str, value if isinstance(value, tuple) else [value])]
    return words


def contents(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def untimed(lines):
    return [{name: value for name, value in line.items() if not name.endswith(("seconds", "bytes"))} for line in lines]
