"""How soon and how lastingly the preset balanced masters Little-Zoo, on all its goals and on unseen objects."""

from collections.abc import Iterator

from magellax.experiments.pages.parts import Cell, Section, Tally, section
from magellax.experiments.presets import PRESETS
from magellax.experiments.statistics import gap
from magellax.experiments.storage.metrics import MASTERY_SUCCESS
from magellax.experiments.studies import learning
from magellax.experiments.studies.findings import Claim, Results, Test
from magellax.experiments.studies.records import Record, entry, episodes_of, mean
from magellax.experiments.studies.study import BALANCED_RUN, HELD_OUT, MASTERY, Arm, Settings, Study
from magellax.models.builtin import SIZES

OURS, SEMANTIC, FULL = "balanced", "semantic", "all goals"


def arms(base: Settings) -> Iterator[Arm]:
    for name in (OURS, "magellan"):
        yield Arm(name, {"curriculum": name}, range(10))
    if base.get("model") in SIZES:  # no other model takes word vectors
        yield Arm(SEMANTIC, {"backbone.word_vectors": PRESETS[SEMANTIC]["backbone.word_vectors"]}, range(10))
    yield Arm(FULL, {"goals": "full", "episodes": base.get("episodes", 150_000)}, range(5), stretch=25_000)


def analyse(results: Results) -> Iterator[Claim | Section]:
    def episodes(record: Record) -> int:
        """A run that does not master every category counts with its whole budget, which flatters it."""
        return learning.all_mastered(record) or int(episodes_of(record)[-1])

    def row(label: str) -> dict[str, Cell]:
        ends = results.each(label, lambda record: min(own[-1] for own in record["success"].values()) > MASTERY_SUCCESS)
        return {
            "arm": label,
            "end with all over 0.9": Tally(sum(ends.values()), len(ends)),
            "share impossible": results.rate(label, mean("impossible"), ".2f"),
            "unseen objects: success": results.rate(label, entry("unseen", "unseen_objects"), ".2f"),
            "error": results.rate(label, mean("unseen_error"), ".2f"),
        }

    sooner = gap(results.each("magellan", episodes), results.each(OURS, episodes), "+,.0f")
    tests = [
        Test(f"episodes to mastery, magellan minus {OURS}", sooner, above=0),
        results.ahead(OURS, "magellan", learning.area, "success over training"),
    ]
    yield Claim(f"{OURS} learns faster than magellan", "our target", tests)
    whole = Results({label: own for label, own in results.settings.items() if label != FULL}, results.records)
    yield learning.success_section(whole, "magellan", [label for label in whole.labels if label != SEMANTIC])
    yield learning.mastery_section(results)
    about = "The error is the gap between predicted and observed success, averaged over categories and training."
    yield section("Reliability", about, map(row, results.labels))


STUDY = Study(
    "How soon and how lastingly does a run master Little-Zoo?",
    BALANCED_RUN | MASTERY,
    arms,
    learning.record,
    analyse,
    fixed=["env"],
    needs=MASTERY | HELD_OUT,
    rival="magellan",
)
