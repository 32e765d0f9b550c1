"""What an environment's name tells without building it. `magellax status` needs this, and must not load JAX."""

import re

SIMULATED = "simulated"  # the name of the environment, and of its learner
PROBLEMS, REASONING = "problems", "reasoning"  # each names an environment and its preset
FROM_FILE = (SIMULATED, PROBLEMS)  # the environments whose goals are a user's texts
MAX_PEOPLE = 64  # in a town


def is_town(env: object) -> bool:
    return isinstance(env, str) and scenario_of(env) in ("zombies", "party")


def is_game(env: object) -> bool:
    """Whether it names a Python game, or several."""
    return isinstance(env, str) and env.lstrip().startswith("gym:")


def scenario_of(env: str) -> str:
    """An environment's name without its settings."""
    return env.partition(",")[0].strip()


def parts_of(env: str) -> list[str]:
    """The environments of a mixture `A+B`. A plus in a number, or in the path of a town's map, joins none."""
    return [env] if is_town(env) else re.split(r"\s*\+\s*(?=[^\W\d])", env)
