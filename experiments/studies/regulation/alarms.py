"""What the studies of the self-regulated agent share: their quick form, and their summary of an audit log."""

from collections.abc import Iterable

from magellax.experiments.pages.parts import Tally
from magellax.experiments.storage.folder import AUDIT
from magellax.experiments.storage.metrics import read_lines
from magellax.experiments.studies.records import Finished, Record
from magellax.experiments.studies.study import QUICK

QUICK_REGULATED = QUICK | {"estimator.refresh_every": 8}


def alarms(run: Finished) -> Record:
    """How often the agent reflected, and the episodes at which it raised each alarm."""
    last = run.lines[-1]["episodes"]
    entries = [one for one in read_lines(run.folder, AUDIT) if one["kind"] == "reflection" and one["episodes"] <= last]
    raised: dict[str, list[int]] = {}
    for entry in entries:
        for name in entry["alarms"]:
            raised.setdefault(name, []).append(entry["episodes"])
    return {"reflections": len(entries), "alarms": raised}


def alarm_count(records: Iterable[Record], failure: str) -> Tally:
    """The reflections that raised an alarm, of all."""
    counts = [(len(record["alarms"].get(failure, ())), record["reflections"]) for record in records]
    return Tally(sum(raised for raised, _ in counts), sum(total for _, total in counts))
