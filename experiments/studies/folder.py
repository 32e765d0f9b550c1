"""A study's folder. results.json alone suffices to redraw its report, and to go on with the runs that it lacks."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from magellax.experiments.config.schema import differences
from magellax.experiments.formatting import counted
from magellax.experiments.storage import migration
from magellax.experiments.storage.folder import Folder
from magellax.experiments.studies.findings import Cell, Estimate, Findings, Test
from magellax.experiments.studies.protocol import Arm
from magellax.experiments.studies.records import Record, Results, rounded
from magellax.experiments.sweep.folder import STUDY_RESULTS, STUDY_SWEEP, SweepFolder

FORMAT = 1


@dataclass
class StudyState:
    """What results.json holds, apart from the findings that follow from it."""

    study: str
    arms: list[Arm]
    records: dict[str, dict[int, Record]]
    machines: list[dict[str, Any]]  # each set of versions and devices that trained a run
    quick: bool = False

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
    def missing(self) -> list[tuple[str, int]]:
        return [(one.label, seed) for one in self.arms for seed in one.seeds if not self.has(one.label, seed)]

    @property
    def status(self) -> str:
        """How many runs the findings rest on, in sentences."""
        total, missing = self.total, len(self.missing)
        left_out = sum(map(len, self.records.values())) - (total - missing)
        words = [f"Unfinished: {total - missing} of {total} runs." if missing else f"{counted(total, 'run')}."]
        if left_out:
            words.append(f"Left out, as their seeds were not asked for: {counted(left_out, 'stored run')}.")
        if self.quick:
            words.append("This is the quick form: its numbers mean nothing, and no claim is judged.")
        return " ".join(words)

    def has(self, label: str, seed: int) -> bool:
        return seed in self.records.get(label, {})


class StudyFolder(Folder):
    @property
    def sweep(self) -> SweepFolder:
        return SweepFolder(self.path / STUDY_SWEEP)

    def read(self) -> StudyState:
        content, path = self.read_json(STUDY_RESULTS), self.path / STUDY_RESULTS
        if not isinstance(content, dict) or "study" not in content:
            raise ValueError(f"{self.path} is not a study; give a folder that `magellax study` made")
        if content.get("format") != FORMAT:
            raise ValueError(f"{path} is not in format {FORMAT}; use the version of magellax that wrote it")
        try:
            records: dict[str, dict[int, Record]] = {}
            for run in content["runs"]:
                records.setdefault(run["arm"], {})[int(run["seed"])] = dict(run["record"])
            arms = [Arm(**arm) for arm in migration.study_results(content)["arms"]]
            machines = list(content["machines"])
            return StudyState(str(content["study"]), arms, records, machines, bool(content["quick"]))
        except (KeyError, TypeError, ValueError) as error:
            raise ValueError(f"{path} is damaged ({error!r}); restore it from a copy") from error

    def continued(self, study: str, arms: Sequence[Arm], *, quick: bool) -> StudyState:
        """The stored state with these arms, or a new one. Records made under other settings raise ValueError."""
        arms = [Arm(**arm) for arm in json.loads(json.dumps([arm._asdict() for arm in arms]))]  # as they will be read
        if not self.has(STUDY_RESULTS):
            if self.path.is_file() or not self.is_blank():
                raise ValueError(f"{self.path} is not empty and is not a study; give a new or empty folder as --out")
            return StudyState(study, arms, {}, [], quick)
        stored, advice = self.read(), "Repeat its options to continue it, or give another --out"
        if stored.study != study:
            raise ValueError(f"{self.path} holds the study {stored.study}; give another --out")
        now = {arm.label: arm.settings for arm in arms}
        for old in stored.arms:
            new = now.get(old.label, {})
            if stored.records.get(old.label) and new != old.settings:
                names = dict.fromkeys([*old.settings, *new])
                found = differences(names | dict(old.settings), names | dict(new)).values()
                why = "; ".join(list(found)[:3]) if new else "it is no longer an arm"
                raise ValueError(f"{self.path} has results for {old.label} under other options: {why}. {advice}")
        return StudyState(study, arms, stored.records, stored.machines, quick)

    def write_results(self, stored: StudyState, question: str, findings: Findings) -> None:
        """Write results.json with one line per claim, table, arm and run, so that it is small and diffs well."""
        claims = [
            {
                "claim": claim.text,
                "source": claim.source,
                "verdict": claim.verdict,
                "tests": list(map(_plain_test, claim.tests)),
            }
            for claim in findings.claims
        ]
        tables = [
            table._asdict() | {"rows": [list(map(_plain, row)) for row in table.rows]} for table in findings.tables
        ]
        runs = [
            {"arm": arm.label, "seed": seed, "record": record}
            for arm in stored.arms
            for seed, record in sorted(stored.records.get(arm.label, {}).items())
        ]
        head = {"format": FORMAT, "study": stored.study, "question": question}
        head |= {"quick": stored.quick, "missing_runs": len(stored.missing)}
        lists = {"claims": claims, "tables": tables, "machines": stored.machines}
        lists |= {"arms": [arm._asdict() for arm in stored.arms], "runs": runs}
        entries = [f'"{name}": {json.dumps(value)}' for name, value in head.items()]
        for name, items in lists.items():
            lines = (json.dumps(item, separators=(",", ":"), allow_nan=False) for item in items)
            entries.append(f'"{name}": [\n' + ",\n".join(lines) + "\n]")
        self.write(STUDY_RESULTS, "{\n" + ",\n".join(entries) + "\n}\n")


def _plain_test(test: Test) -> dict[str, Any]:
    bounds = rounded({"above": float(test.above), "below": float(test.below)}, 4)  # None where there is none
    return {"quantity": test.quantity, **bounds, **_plain(test.found), "verdict": test.verdict}


def _plain(cell: Cell) -> Any:
    if not isinstance(cell, Estimate):
        return cell
    return rounded({"mean": cell.mean, "low": cell.low, "high": cell.high, "seeds": cell.seeds}, 4)
