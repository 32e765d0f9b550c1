"""What the studies share: their base run, and their summary of a run's audit log."""

from magellax.experiments.run.audit import read_audit
from magellax.experiments.studies.protocol import QUICK, QUICK_LEARNER, Options
from magellax.experiments.studies.records import Finished, Record

QUICK_REGULATED = QUICK | QUICK_LEARNER | {"estimator.refresh_every": 8}


def base_run(options: Options) -> dict[str, str]:
    """The default run's preset, which the first release's studies did not have."""
    return {} if options.release == 1 else {"preset": "default"}


def alarms(run: Finished) -> Record:
    """How often the agent reflected, and the episodes at which it raised each alarm."""
    last = run.lines[-1]["episodes"]
    entries = [one for one in read_audit(run.folder) if one["kind"] == "reflection" and one["episodes"] <= last]
    raised: dict[str, list[int]] = {}
    for entry in entries:
        for name in entry["alarms"]:
            raised.setdefault(name, []).append(entry["episodes"])
    return {"reflections": len(entries), "alarms": raised}


def alarm_counts(records: list[Record], failure: str) -> str:
    raised = sum(len(record["alarms"].get(failure, ())) for record in records)
    reflections = sum(record["reflections"] for record in records)
    return f"{raised} in {reflections:,} ({raised / max(reflections, 1):.1%})"
