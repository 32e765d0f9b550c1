"""What the studies share: their base run, and their summary of a run's audit log."""

from statistics import fmean

from magellax.engine.curricula.regulated.settings import STRATEGIES
from magellax.experiments.run.audit import Entry, read_audit
from magellax.experiments.studies.protocol import QUICK, QUICK_LEARNER
from magellax.experiments.studies.records import Finished, Record

QUICK_REGULATED = QUICK | QUICK_LEARNER | {"estimator.refresh_every": 8}


def _reflections(run: Finished) -> list[Entry]:
    last = run.lines[-1]["episodes"]
    return [one for one in read_audit(run.folder) if one["kind"] == "reflection" and one["episodes"] <= last]


def strategy_shares(run: Finished) -> dict[str, float]:
    """Each strategy's mean share of practice, as drawn. A curriculum that does not reflect has none."""
    shares = [entry["shares"] for entry in _reflections(run)]
    return {name: fmean(one[name] for one in shares) for name in STRATEGIES} if shares else {}


def alarms(run: Finished) -> Record:
    """How often the agent reflected, and the episodes at which it raised each alarm."""
    entries = _reflections(run)
    raised: dict[str, list[int]] = {}
    for entry in entries:
        for name in entry["alarms"]:
            raised.setdefault(name, []).append(entry["episodes"])
    return {"reflections": len(entries), "alarms": raised}


def alarm_counts(records: list[Record], failure: str) -> str:
    raised = sum(len(record["alarms"].get(failure, ())) for record in records)
    reflections = sum(record["reflections"] for record in records)
    return f"{raised} in {reflections:,} ({raised / max(reflections, 1):.1%})"
