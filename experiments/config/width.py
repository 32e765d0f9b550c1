"""Settings that follow the number of environments, so that `--rollout.envs` alone makes a sound wide run."""

from collections.abc import Collection, Mapping
from typing import Any

from magellax.experiments.presets import WIDTH_EXPONENTS

TUNED_ENVS = 128  # presets and defaults hold their values for this many environments, or fewer


def widened(settings: Mapping[str, Any], given: Collection[str]) -> dict[str, Any]:
    """Scale each setting in `WIDTH_EXPONENTS` that the run has, unless it is off or among those `given`."""
    width, scaled = settings["rollout.envs"] / TUNED_ENVS, dict(settings)
    if width <= 1 or settings["learner"] not in WIDTH_EXPONENTS:
        return scaled
    for name, exponent in WIDTH_EXPONENTS[settings["learner"]].items():
        ends_training = name == "learner.decay_updates" and settings["learner.schedule"] != "inverse-sqrt"
        if name in given or ends_training or (value := settings.get(name)) is None:
            continue
        if isinstance(value, float):
            scaled[name] = float(f"{value * width**exponent:.3g}")
        elif exponent > 0:  # a whole factor keeps sizes round
            scaled[name] = value * round(width**exponent)
        else:
            scaled[name] = max(round(value * width**exponent), 1)
    if "learner.target_rate" not in given:
        scaled["learner.target_rate"] = min(scaled["learner.target_rate"], 1.0)
    return scaled
