"""Brings what earlier releases stored up to date, as it is read. No other module knows that there were any.

Every function takes plain data, and leaves current data as it is. None loads JAX.
"""

import json
import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from magellax.experiments.presets import PRESETS
from magellax.experiments.scenarios import FROM_FILE, PROBLEMS, REASONING, is_town

_UNSIZED = {"width": None, "layers": None, "mup": False}
ADDED: dict[str, dict[str, Any]] = {
    "BuiltinSettings": {"dtype": "float32", "match_bias": 4.0, "word_vectors": None, **_UNSIZED},
    "DecoderSettings": {"embedding_gain": 1.0, **_UNSIZED},
    "PretrainedSettings": {"merge_adapter": False, "lora_layers": ("query", "value")},
    "OptimizerSettings": {
        "max_gradient_norm": None,
        "weight_decay": None,
        "schedule": "constant",
        "warmup_updates": 0,
        "decay_updates": 600.0,
    },
    "SuccessReplay": {"schedule": "inverse-sqrt"},
    "Rehearsal": {"imitation": None},
    "RegulationSettings": {"change_evidence": 10.0, "entropy_high": 1.0},
    "MindSettings": {
        "habit": 1,
        "thoughts_apart": False,
        "steering": False,
        "weighing": False,
        "patience": None,
        "informing": 0.0,
        "judged": "life",
        "trigger": "news",
        "random_rate": None,
        "close": 3,
    },
    "GroupSettings": {
        "turns": None,
        "window": None,
        "thinking": 0,
        "constrained": False,
        "list_actions": "always",
        "message_tokens": 128,
        "episode_tokens": 1024,
    },
    "GRPO": {"entropy_weight": None, "step_weight": None, "step_discount": 0.95},
    "SAC": {"critic_trains_adapters": True},
    "Estimator": {"warm_queue": False},
    "TextSettings": {
        "encoding": None,
        "answer_column": None,
        "chat_template": True,
        "template_arguments": (),
        "prompt_template": None,
        "verbatim": False,
    },
    "RunConfig": {
        "env_steps": None,
        "init_from": None,
        "test_goals": None,
        "supervised": None,
        "reward": None,
        "checkpoint": None,
        "quick_compile": False,
        "keep_checkpoints": 2,
        "keep_every": None,
        "keep_best": None,
    },
}
"""For each class, the settings that a stored run may lack, with the values under which it behaves as it did."""

_RENAMED_ARRAYS = {
    2: {
        "tally/": "metrics/",
        "players/": "collector/",
        "curriculum/watch/": "curriculum/monitor/",
        "learner/lead/": "learner/online_offset/",
    },
}
"""For each checkpoint format, the array paths that it renamed: each old prefix, and the prefix that replaced it."""

_ADDED_ARRAYS = ("tokens/", "metrics/sample/", "learner/reference/")  # in format 3. Zeros are their first values

_OF_PLANNERS = re.compile(
    r"curriculum\.(planner|bandit_discount|focus|may_choose|solved_size|(most|max)_(progress|follow_up))"
)
_PLANNERS_ARRAYS = re.compile("curriculum/(bandit/|plan/choice|plan/trust|portfolio/|reached/|recent|scored/)")
"""The settings and arrays that self-regulated had while it mixed its own ways of drawing goals, until format 3."""

_LARGER = ("small", "base", "large", "decoder-small", "decoder-base")  # than the sizes at which muP changes nothing

_RELEASED_MIND = {f"mind.{name}": ADDED["MindSettings"][name] for name in ("judged", "trigger", "close")}
_RELEASED_PRESETS: dict[str, dict[str, Any]] = {  # what a study's arms of 0.1.0 took from these, and no longer would
    "party": _RELEASED_MIND,
    "zombies": _RELEASED_MIND | {"mind.think_every": 2, "mind.patience": 16, "learner.entropy_weight": 0.02},
}

_TOWN_CHARTS = {
    "Success after each self-score": [f"mind/success_after_score/{score}" for score in range(1, 6)],
    "Thoughts in a life": ["mind/insights", "mind/revisions", "mind/changes"],
}


def setting_name(name: str, *, writes: bool = False) -> str:
    """The current name of a setting. `writes` says that the run's learner is GRPO."""
    if writes and name == "rollout.steps":
        return "rollout.group_size"
    name = re.sub(r"^sampler(?=\.|$)", "curriculum", name)
    return re.sub(r"^curriculum\.most_(?=explore|review)", "curriculum.max_", name)


def is_removed(name: str, chosen: Mapping[str, Any]) -> bool:
    """Whether a setting went with the planners of self-regulated, if that is the `chosen` curriculum."""
    curriculum = chosen.get("curriculum") or chosen.get("sampler") or chosen.get("preset")
    return curriculum == "self-regulated" and bool(_OF_PLANNERS.fullmatch(name))


def is_outdated(stored: Mapping[str, Any]) -> bool:
    """Whether these are all of a run's settings, as an earlier release wrote them. A user's file has only some."""
    return "sampler" in stored and "text.longest" in stored


def settings(stored: Mapping[str, Any], full: Mapping[str, Any] | None = None) -> dict[str, Any]:
    """Rename and drop stored settings. If they are only some of a run's, `full` has all of them."""
    full = stored if full is None else full
    writes = "learner.max_tokens" in full or full.get("preset") in (REASONING, PROBLEMS)
    current = {setting_name(name, writes=writes): value for name, value in stored.items() if not is_removed(name, full)}
    if is_town(full.get("env")):
        current.pop("rollout.steps", None)
    if is_outdated(stored):
        reads_file = stored.get("env") in FROM_FILE
        current = {"text.verbatim": reads_file} | current | ({} if reads_file else {"text.longest": 20_000})
    return current


def run_record(record: Mapping[str, Any]) -> dict[str, Any]:
    """Migrate a config.json. Its entry "corrected" then lists what the run takes from this release if it goes on."""
    if record["format"] > 1:
        return dict(record)
    stored = record["settings"]
    parts = ["evaluation", *["reward"] * (stored.get("env") == PROBLEMS and stored.get("reward") is None)]
    corrected: dict[str, Any] = {"parts": parts}
    if dropped := {name: value for name, value in stored.items() if is_removed(name, stored)}:
        corrected = {"parts": [*parts, "planner"], "dropped": dropped}
    kept = {name: value for name, value in record.items() if name != "release"}
    added = [] if "text.verbatim" in stored else ["text.verbatim"]
    return kept | {"settings": settings(stored), "added": added, "corrected": corrected}


def correction_words(corrected: Mapping[str, Any]) -> str:
    """Say what a run takes from this release, given the entry "corrected" of its record."""
    mended = " and ".join(part for part in corrected["parts"] if part != "planner")
    dropped = ", ".join(corrected.get("dropped", ()))
    planner = f" and today's planner, which has no {dropped}" * bool(dropped)
    return f"an earlier release began this run; it takes the corrected {mended}{planner}"


def continued_record(
    record: Mapping[str, Any], names: Iterable[str], episodes: int, warn: Callable[[str], None]
) -> dict[str, Any]:
    """The entries to update in a config.json, when its run goes on from `episodes` with the settings `names`."""
    entries: dict[str, Any] = {}
    if "settings" in record and (added := set(names) - record["settings"].keys()):
        entries["added"] = sorted({*added, *record.get("added", ())})  # so that the run's command still finds it
    if corrected := record.get("corrected"):
        since = min(episodes, corrected.get("episodes", episodes))
        entries["corrected"] = corrected | {"episodes": since}
        warn(f"{correction_words(corrected)}, from {since:,} episodes on")
    return entries


def sweep_file(content: Mapping[str, Any]) -> dict[str, Any]:
    """Migrate a file of a sweep: its sweep.json, a run's failure, or the tasks of a Slurm job."""
    if content["format"] > 1:
        return dict(content)
    if "cause" in content:
        return {**content, "diverged": "stopped being finite" in content["cause"]}
    if "tasks" in content:
        return {**content, "tasks": [[*task[:3], settings(task[3]), *task[4:]] for task in content["tasks"]]}
    return _sweep_manifest(content) if "variants" in content else dict(content)


def _sweep_manifest(manifest: Mapping[str, Any]) -> dict[str, Any]:
    """Format 1 did not say which settings of a base the file chose. Each base gets a guess and its labels."""
    writes = any("learner.max_tokens" in base for base in manifest["bases"])
    axes = [setting_name(name, writes=writes) for name in manifest["axes"]]
    numbers: dict[tuple[int, int | None], int] = {}
    bases: list[dict[str, Any]] = []
    variants = []
    for entry in manifest["variants"]:
        stored = manifest["bases"][entry["base"]]
        changes = settings(entry["changes"], stored)
        envs = changes.pop("rollout.envs", None)  # it belongs to the base, as other defaults now follow it
        if (number := numbers.setdefault((entry["base"], envs), len(bases))) == len(bases):
            base = settings(stored) | ({} if envs is None else {"rollout.envs": envs})
            chosen = list(base) if entry["seeds"] else axes  # a study's arms may have chosen anything
            bases.append({"preset": entry["preset"], "settings": base, "chosen": chosen, "labels": []})
        label = re.sub(r"[\w.]+(?==)", lambda name: setting_name(name[0], writes=writes), entry["label"])
        bases[number]["labels"].append(label)
        variants.append({**entry, "label": label, "base": number, "changes": changes})
    return {"rank_by": "mean", "rounds_left": 0, **manifest, "axes": axes, "bases": bases, "variants": variants}


def first_name(name: str) -> str:
    """The name that a setting had first. It seeds a search's draws, so that a stored search draws the same points."""
    name = {"curriculum": "sampler", "rollout.group_size": "rollout.steps"}.get(name, name)
    return re.sub(r"^curriculum\.max_(?=explore|review)", "curriculum.most_", name)


def study_results(stored: Mapping[str, Any], *, has_sweep: bool) -> dict[str, Any]:
    """Migrate a study's results.json. "given" is None where the user's options were not stored.

    A study's sweep remembers the defaults that it began with. Without one, the arms must name them.
    """

    unnamed = "default" if stored["study"] in ("environments", "suite") else None  # the preset of an arm with none

    def arm_settings(own: Mapping[str, Any]) -> dict[str, Any]:
        if stored["format"] == 1 and not has_sweep:
            own = {"curriculum": "spread", **own} if own.get("preset") in (REASONING, PROBLEMS) else own
            own = {**own, "preset": "balanced"} if own.get("preset", unnamed) == "default" else own
            own = {"backbone.mup": False, **own} if own.get("model") in _LARGER else own
            if own.get("preset") in (REASONING, PROBLEMS) and "/" in own.get("model", ""):
                own = {"backbone.lora_layers": ["query", "value"], **own}
            own = _RELEASED_PRESETS.get(own.get("preset", ""), {}) | dict(own)
        factor = round((own.get("rollout.envs", 0) / 128) ** 0.6)
        if stored.get("release") == 2 and stored["study"] == "scaling" and factor > 1:  # its budgets followed the width
            own = {"episodes": 100_000 * factor, "evaluation.every": 5_000 * factor, **own}
        return settings(own)

    arms = [{**arm, "settings": arm_settings(arm["settings"])} for arm in stored["arms"]]
    envs = {arm["label"]: (PRESETS.get(arm["settings"].get("preset"), {}) | arm["settings"]).get("env") for arm in arms}
    runs = [{**run, "record": results(run["record"], envs.get(run["arm"]))} for run in stored["runs"]]
    study = "suite" if stored["study"] == "environments" else stored["study"]  # its successor, which reads its records
    return {"given": None, **stored, "study": study, "arms": arms, "runs": runs}


def results(content: Any, env: object) -> Any:
    """Migrate a metrics line, a summary or diagnostics of a run in `env`. No value changes."""
    if isinstance(content, dict) and "world" in content and not content.get("charts"):  # a town named none
        return content | {"charts": _TOWN_CHARTS}
    if not (isinstance(content, dict) and env in (*FROM_FILE, REASONING)):
        return content
    return {re.sub(r"(^|/)unseen_scenes(?=/|$)", r"\1test", key): results(value, env) for key, value in content.items()}


def goal_copy(copy: Any) -> Any:
    """Migrate a goals.json. One with no groups may come from a release that did not read them from data_source."""
    if not (isinstance(copy, dict) and copy.get("format") == 1 and isinstance(copy.get("groups"), dict)):
        return copy
    return copy | {"format": 2, "ungrouped": list(copy["groups"]) == ["all"]}


def audit_entry(entry: Mapping[str, Any]) -> dict[str, Any]:
    if "strategy" in entry and "barred" not in entry:  # a response was adopted unless barred, and review came first
        barred = {"review": [], "explore": ["review"]}.get(entry["strategy"], ["explore", "review"])
        return {**entry, "barred": barred}
    if "bounds" not in entry:
        return dict(entry)
    return {**entry, "bounds": {re.sub("^most_", "max_", name): value for name, value in entry["bounds"].items()}}


def notes(stored: Mapping[str, Any], score_at: Callable[[int], float | None]) -> dict[str, Any]:
    """Migrate a checkpoint's notes. `score_at` gives the objective of the evaluation at a count of episodes."""
    current = {"hooks": {name: stored[name] for name in stored.keys() & {"decisions", "bounds", "failing"}}, **stored}
    if (bounds := current["hooks"].get("bounds")) and '"most_' in str(bounds):
        bounds = ADDED["RegulationSettings"] | json.loads(bounds.replace('"most_', '"max_'))
        current["hooks"] = current["hooks"] | {"bounds": json.dumps(bounds)}
    if current.pop("best_success", -1) >= 0:  # it was -1 after a goal change
        current["best_score"] = score_at(stored["best_at"])
    return current


def arrays(stored: Mapping[str, Any], version: int, wanted: Mapping[str, Any]) -> dict[str, Any]:
    """Migrate the arrays of a checkpoint in format `version`. A user's class that has an old name keeps it."""
    current = dict(stored)
    for renamed in (renamed for later, renamed in _RENAMED_ARRAYS.items() if later > version):
        for old, new in renamed.items():
            for path in [path for path in current if path.startswith(old) and path not in wanted]:
                current[new + path.removeprefix(old)] = current.pop(path)
    if version < 3 and "curriculum/plan/explore" in wanted:
        kept = {path: array for path, array in current.items() if not _PLANNERS_ARRAYS.match(path)}
        current = _zeros(wanted, ("curriculum/",)) | kept
    if version < 3:
        current = _zeros(wanted, _ADDED_ARRAYS) | current
    return _with_logged_scalars(current, wanted)


def _zeros(wanted: Mapping[str, Any], prefixes: tuple[str, ...]) -> dict[str, Any]:
    import numpy as np  # `magellax status` reads no arrays, and need not wait for it

    return {path: np.zeros(x.shape, x.dtype) for path, x in wanted.items() if path.startswith(prefixes) and x.size}


def _with_logged_scalars(stored: dict[str, Any], wanted: Mapping[str, Any]) -> dict[str, Any]:
    """Fit the sums of logged scalars to those `wanted`, as a learner may now log more or fewer."""
    import numpy as np

    prefix = "metrics/scalars/"
    unknown = np.float32(np.nan if stored.get("metrics/updates") else 0)  # until the metrics are next cleared
    kept = {path: array for path, array in stored.items() if path in wanted or not path.startswith(prefix)}
    return {path: unknown for path in wanted if path.startswith(prefix)} | kept


def sampler_record(record: Mapping[str, Any]) -> dict[str, Any]:
    """Migrate a saved `GoalSampler`'s record. Its entry "added" then has the prefixes of arrays that start afresh."""
    added = ("dispersion.", "signal.", "partial_credit") if record["format"] < 3 else ()  # for graded rewards
    current = {"reward_range": (0, 1), "openings": [], "monitor": {}, **record, "added": added}
    return current | {"settings": settings(record["settings"])} if "model" in record else current
