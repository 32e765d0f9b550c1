"""The audit log of a self-regulated run: one line for each reflection, and one for each setting of its bounds.

The device keeps only its latest reflection, so the host's chunks end at each one.
"""

import json
from collections.abc import Callable, Iterator
from functools import partial
from itertools import compress
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from magellax.engine import Engine, TrainState
from magellax.engine.curricula import SelfRegulated
from magellax.engine.curricula.descriptions import count_matches
from magellax.engine.curricula.regulated import knowledge, practice, strategies
from magellax.engine.curricula.regulated.settings import BOUNDS, FAILURES
from magellax.engine.curricula.regulated.state import RegulatedState
from magellax.engine.goal_change import apply_bounds
from magellax.envs import GoalList, GoalSpace
from magellax.experiments.pages.timeline import alarm_words, idle_descriptions
from magellax.experiments.run.hooks import RunHook
from magellax.experiments.run.writer import Writer
from magellax.experiments.storage.folder import AUDIT, RunFolder
from magellax.experiments.storage.metrics import LineLog, read_lines

Entry = dict[str, Any]


def read_audit(folder: RunFolder) -> Iterator[Entry]:
    return read_lines(folder, AUDIT)


class Audit(RunHook):
    """Its notes are the entries logged (`decisions`), the `bounds` in force as JSON, and the alarms still `failing`."""

    def __init__(
        self, engine: Engine, folder: RunFolder | None, notes: dict[str, Any], writer: Writer | None = None
    ) -> None:
        super().__init__(engine, folder, notes, writer)
        assert isinstance(engine.curriculum, SelfRegulated)
        self.settings, self.review_every = engine.curriculum, engine.estimator.refresh_every
        # Entries from after the checkpoint are dropped, as the run will make them again.
        kept = notes.setdefault("decisions", 0)
        self.log = None if folder is None else LineLog(folder, AUDIT, kept)
        self._warn: Callable[[str], None] = lambda _: None  # until the run begins

    def begin(self, state: TrainState, warn: Callable[[str], None]) -> TrainState:
        """Log the bounds if they are new, and apply them to the state."""
        matches, self._warn = self.matches(state.goals), warn
        for sentence in idle_descriptions(matches):
            warn(sentence)
        bounds = json.dumps({name: getattr(self.settings, name) for name in BOUNDS})
        new, old = json.loads(bounds), json.loads(self.notes.get("bounds") or "{}")
        if not (changed := {name: new[name] for name in new if new[name] != old.get(name)}):
            return state
        can_vary = getattr(self.engine.env, "mutate", None) is not None and isinstance(state.goals, GoalList)
        entry = {"kind": "bounds", "bounds": changed, "matches": matches}
        self._add(state, entry | {"first": not old, "can_propose": can_vary and self.settings.proposal_room > 0})
        self.notes["bounds"] = bounds
        return apply_bounds(self.engine, state) if old else state

    def matches(self, goals: GoalSpace) -> dict[str, dict[str, int]]:
        """How many of the goals each description forbids, and how many each stage of the syllabus may draw."""
        env, forbid = self.engine.env, self.settings.forbid
        return {
            "forbid": {one: int(count_matches(env, goals, (one,))) for one in forbid},
            "syllabus": {one: int(count_matches(env, goals, (one,), forbid)) for _, one in self.settings.stages},
        }

    def review(self, state: TrainState) -> str | None:
        """Log a reflection that has just been made, and return the name of an alarm that stops the run, if any."""
        entry = self._reflection(state)
        entry["alarms"] = [name for name in entry["failing"] if name not in self.notes.get("failing", ())]
        entry["stopped"] = next((name for name in entry["alarms"] if name in self.settings.stop_on), None)
        self.notes["failing"] = entry["failing"]
        self._add(state, entry)
        for name in entry["alarms"]:
            self._warn(f"at {int(state.episodes):,} episodes: {alarm_words(name, entry)}")
        return entry["stopped"]

    def _add(self, state: TrainState, entry: Entry) -> None:
        if self.log is not None:
            counts = {"episodes": int(state.episodes), "updates": int(state.updates)}
            self.writer.submit(partial(self.log.add, counts | entry, sync=True))
        self.notes["decisions"] += 1

    def _reflection(self, state: TrainState) -> Entry:
        memory: RegulatedState
        decided = _decided(self.settings, self.engine.learner, state.curriculum, state.goals)
        memory, decided = jax.device_get((state.curriculum, decided))
        inventory, format_goal = memory.inventory, self.engine.env.format_goal
        skills = [
            {
                "skill": skill,
                "goals": int(inventory.goals[skill]),
                **_rounded({name: getattr(inventory, name)[skill] for name in ("competence", "trend")}),
                **_rounded({"uncertainty": decided["uncertainty"][skill]}),
                "examples": list(map(format_goal, decided["examples"][skill][inventory.examples[skill] >= 0])),
            }
            for skill in np.flatnonzero(inventory.goals).tolist()
        ]
        measured = memory.measured._asdict() | {"change_evidence": memory.change.last_evidence}
        measured |= {"familiar_words": memory.change.familiar}
        measured |= dict(zip(("return_rise", "success_rise", "probe_rise"), memory.monitor.rise, strict=True))
        shares, settings = _rounded(decided["shares"]), self.settings
        return {
            "kind": "reflection",
            "measured": _rounded(measured) | {"stalled": int(memory.monitor.stalled)},
            "failing": list(compress(FAILURES, decided["failing"])),
            "strategy": max(shares, key=shares.__getitem__),
            "barred": [
                one for one in ("explore", "review") if not settings.autonomy_cap * getattr(settings, f"max_{one}")
            ],
            "shares": shares,
            "factors": _rounded(decided["factors"]),
            **_rounded({"autonomy": decided["autonomy"]}),
            "ignores_reward": bool(memory.plan.ignores_reward),
            "proposed": list(map(format_goal, memory.proposals.rows[memory.proposals.place >= 0])),
            "goals": int(state.goals.size),
            "skills": skills,
        }


@jax.jit
def _decided(settings: SelfRegulated, learner: Any, memory: RegulatedState, goals: Any) -> dict[str, Any]:
    """Compute the logged quantities from a state, with the functions that the training step uses."""
    inventory = memory.inventory
    earlier, skills = inventory.competence - inventory.trend, jnp.arange(settings.skills)
    return {
        "autonomy": practice.autonomy(settings, memory),
        "shares": strategies.weights(settings, memory.plan),
        "factors": strategies.factors(settings, memory.plan, learner),
        "failing": memory.failing,
        "uncertainty": knowledge.uncertainty(inventory.competence, earlier, skills, memory.evidence.skills),
        "examples": goals.at(inventory.examples.clip(0)),
    }


def _rounded(numbers: dict[str, Any]) -> dict[str, float]:
    return {name: round(float(number), 4) for name, number in numbers.items()}
