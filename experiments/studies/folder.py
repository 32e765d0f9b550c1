"""A study's folder. results.json alone suffices to redraw its report, and to go on with the runs that it lacks."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from magellax.experiments.formatting import counted
from magellax.experiments.pages.parts import Cell, Section, Table, cell_numbers
from magellax.experiments.presets import EXECUTION
from magellax.experiments.storage import migration
from magellax.experiments.storage.folder import Folder, warn
from magellax.experiments.studies.catalogue import find_study
from magellax.experiments.studies.findings import Claim, Results, Test
from magellax.experiments.studies.records import Record, rounded
from magellax.experiments.studies.study import FIRST_SEED, Arm, Options, Settings, curriculum_settings
from magellax.experiments.sweep.folder import MANIFEST, STUDY_RESULTS, STUDY_SWEEP, SweepFolder

FORMAT = 2


@dataclass
class StudyState:
    """What results.json holds, apart from the findings that follow from it."""

    study: str
    arms: list[Arm]
    records: dict[str, dict[int, Record]]
    machines: list[dict[str, Any]]  # each set of versions and devices that trained a run
    quick: bool
    given: Settings | None  # by the user, if that is known

    @property
    def results(self) -> Results:
        """The records to analyse. Seeds that the arms do not list stay stored, and are left out."""
        wanted = {
            arm.label: {seed: record for seed, record in self.records.get(arm.label, {}).items() if seed in arm.seeds}
            for arm in self.arms
        }
        return Results({arm.label: arm.settings for arm in self.arms}, wanted)

    @property
    def total(self) -> int:
        """The number of runs that the arms ask for."""
        return sum(len(arm.seeds) for arm in self.arms)

    @property
    def missing(self) -> set[tuple[str, int]]:
        """The label and the seed of each run that has no record."""
        return {
            (arm.label, seed) for arm in self.arms for seed in arm.seeds if seed not in self.records.get(arm.label, ())
        }

    def take_baselines(self, path: Path, *, retrain: bool = False) -> None:
        """Take missing records from another results.json, for arms of the same settings. `retrain` gives them back."""

        def deciding(settings: Settings) -> Settings:
            return {name: value for name, value in settings.items() if name not in EXECUTION}

        other = StudyFolder(path.parent).read(path.name)
        theirs = {arm.label: deciding(arm.settings) for arm in other.arms}
        for arm in (arm for arm in self.arms if deciding(arm.settings) == theirs.get(arm.label)):
            own, stored = self.records.pop(arm.label, {}), other.records.get(arm.label, {})
            if retrain:
                own = {seed: record for seed, record in own.items() if record != stored.get(seed)}
            elif taken := {seed: stored[seed] for seed in arm.seeds if seed in stored}:
                own = taken | own
                self.machines += [machine for machine in other.machines if machine not in self.machines]
            self.records |= {arm.label: own} if own else {}

    @property
    def status(self) -> str:
        """How many runs the findings rest on, in sentences."""
        total, missing = self.total, len(self.missing)
        words = [f"Unfinished: {total - missing} of {total} runs." if missing else f"{counted(total, 'run')}."]
        if left_out := sum(map(len, self.records.values())) - (total - missing):
            words.append(f"Left out, as their seeds were not asked for: {counted(left_out, 'stored run')}.")
        if self.quick:
            words.append("This is the quick form: its numbers mean nothing, and no claim is judged.")
        return " ".join(words)


class StudyFolder(Folder):
    @property
    def sweep(self) -> SweepFolder:
        return SweepFolder(self.path / STUDY_SWEEP)

    def read(self, name: str = STUDY_RESULTS) -> StudyState:
        content, path = self.read_json(name), self.path / name
        if not isinstance(content, dict) or "study" not in content:
            raise ValueError(f"{self.path} is not a study; give a folder that `magellax study` made")
        if content.get("format") not in range(1, FORMAT + 1):
            raise ValueError(f"{path} is not in format 1 to {FORMAT}; use the version of magellax that wrote it")
        try:
            content = migration.study_results(content, has_sweep=self.sweep.has(MANIFEST))
            records: dict[str, dict[int, Record]] = {}
            for run in content["runs"]:
                records.setdefault(run["arm"], {})[int(run["seed"])] = dict(run["record"])
            arms, machines = [Arm(**arm) for arm in content["arms"]], list(content["machines"])
            return StudyState(str(content["study"]), arms, records, machines, bool(content["quick"]), content["given"])
        except (KeyError, TypeError, ValueError, AttributeError) as error:
            raise ValueError(f"{path} is damaged ({error!r}); restore it from a copy") from error

    def continued(self, study: str, options: Options) -> StudyState:
        """A new state, or the stored one with the seeds that `options` ask for. Other options raise ValueError.

        Stored arms stay as they are. Those that the catalogue adds join them, unless it has changed a stored one.
        """
        arms, given = json.loads(json.dumps([find_study(study).arms_under(options), options.settings]))  # as stored
        new = StudyState(study, [Arm(*arm) for arm in arms], {}, [], options.quick, given)
        if not self.has(STUDY_RESULTS):
            return new
        stored, wanted = self.read(), {arm.label: arm for arm in new.arms}
        if stored.study != study:
            raise ValueError(f"{self.path} holds the study {stored.study}; give another --out")

        kept = stored.arms
        if stored.given != given and (last := (stored.given or {}).get("curriculum")):
            # A user's curriculum that gave no result gives way, so that a mistake does not stay in the folder.
            kept = [arm for arm in kept if arm.label in stored.records or arm.settings.get("curriculum") != last]
        if options.seeds or options.first_seed != FIRST_SEED:
            kept = [arm._replace(seeds=options.seeds_of(wanted.get(arm.label, arm))) for arm in kept]
        agree = [arm.settings == wanted[arm.label].settings for arm in kept if arm.label in wanted]
        if agree and all(agree):
            arms = [*new.arms, *(arm for arm in kept if arm.label not in wanted)]
            return replace(stored, arms=arms, given=given)
        if conflicts := _conflicts(stored, new):
            if not stored.records:
                return new
            raise ValueError(
                f"{self.path} has results under other options: {'; '.join(conflicts[:3])}. "
                "Repeat its options to continue it, or give another --out"
            )
        warn(f"{self.path} continues with its stored arms, which differ from a new study's")
        return replace(stored, arms=kept)

    def write_results(self, stored: StudyState, claims: Sequence[Claim], sections: Sequence[Section]) -> None:
        """Write results.json with one line per claim, table, arm and run, so that it is small and diffs well."""
        before = self.read_json(STUDY_RESULTS)
        if before and before["study"] != stored.study:  # the migration gave it a successor, which makes other claims
            self.write(f"results.{before['study']}.json", (self.path / STUDY_RESULTS).read_bytes())
        head = {"format": FORMAT, "study": stored.study, "question": find_study(stored.study).question}
        head |= {"quick": stored.quick, "given": stored.given, "missing_runs": len(stored.missing)}
        lists: dict[str, list[Any]] = {
            "claims": [
                {"claim": one.text, "source": one.source, "verdict": one.verdict, "tests": [*map(_test, one.tests)]}
                for one in claims
            ],
            "tables": [
                {
                    "title": title,
                    "about": about,
                    "header": part.header,
                    "rows": [[*map(_cell, row)] for row in part.rows],
                }
                for title, about, parts in sections
                for part in parts
                if isinstance(part, Table)
            ],
            "machines": stored.machines,
            "arms": [arm._asdict() for arm in stored.arms],
            "runs": [
                {"arm": label, "seed": seed, "record": record}
                for label, records in stored.records.items()
                for seed, record in sorted(records.items())
            ],
        }
        entries = [f'"{name}": {json.dumps(value)}' for name, value in head.items()]
        for name, items in lists.items():
            lines = (json.dumps(item, separators=(",", ":"), allow_nan=False) for item in items)
            entries.append(f'"{name}": [\n' + ",\n".join(lines) + "\n]")
        self.write(STUDY_RESULTS, "{\n" + ",\n".join(entries) + "\n}\n")


def _conflicts(stored: StudyState, new: StudyState) -> list[str]:
    """Describe each option that differs from the stored study's. If those are unknown, its arms must bear them out."""
    given, before = new.given or {}, stored.given
    wanted = {arm.label: curriculum_settings(arm.settings) for arm in new.arms}
    for arm in stored.arms:  # `before` is of the last command, which may have added another curriculum's arms
        own = curriculum_settings(arm.settings)
        if given != before and "curriculum" in given and wanted.get(arm.label, own) != own:
            return [f"the arm {arm.label} has {own}, not {wanted[arm.label]}"]
    if before is None:
        before = {name: x for name, x in given.items() if any(arm.settings.get(name) == x for arm in stored.arms)}
    old = {**stored.arms[0].settings, **before, "quick": stored.quick}
    now = {**new.arms[0].settings, **given, "quick": new.quick}
    names = [name for name in {**before, **given} if before.get(name, ...) != given.get(name, ...)]
    names += ["quick"] * (stored.quick != new.quick)
    return [f"{name} is {old.get(name, 'unset')}, not {now.get(name, 'unset')}" for name in names]


def _test(test: Test) -> dict[str, Any]:
    bounds = rounded({"above": float(test.above), "below": float(test.below)}, 4)  # None where there is none
    return {"quantity": test.quantity, **bounds, **_cell(test.found), "verdict": test.verdict}


def _cell(cell: Cell) -> Any:
    return rounded(cell_numbers(cell), 4) if isinstance(cell, tuple) else cell
