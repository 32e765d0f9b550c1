"""What each ingredient of the default run buys, by leaving out one at a time."""

from typing import Any

from magellax.experiments.studies import curves, mastery
from magellax.experiments.studies.findings import Cell, Findings, Table, rate
from magellax.experiments.studies.protocol import Arm, Options, Study
from magellax.experiments.studies.records import Results

WHOLE = "the default"
ARMS: dict[str, dict[str, Any]] = {
    WHOLE: {},
    "no balance": {"curriculum.balance": 0.0},
    "no promise": {"curriculum.promise": 0.0},
    "no critic": {"curriculum.use_critic": False},
    "no resemblance": {"curriculum.resemblance": 0.0},
    "no kept goals": {"curriculum.kept_size": 0},
    "no imitation": {"learner.imitation": None},
    "learning rate 0.002": {"learner.learning_rate": 2e-3},
    "no match bias": {"backbone.match_bias": None},
}


def arms(options: Options) -> list[Arm]:
    options.require_mastery()
    return options.arms(options.with_default_run(), dict(list(ARMS.items())[:2]) if options.quick else ARMS, 5)


def analyse(results: Results) -> Findings:
    def row(label: str) -> list[Cell]:
        mastered = curves.mastery_words(list(results.each(label, curves.all_mastered).values()))
        change = "" if label == WHOLE else curves.area_gap(results, label, WHOLE)
        return [label, mastered, rate(curves.area(results, label)), change, mastery.lapse_words(results, label)]

    about = "Mastery is of every category. A lapse is an evaluation at which a mastered category is at 0.9 or under."
    header = ["arm", "episodes to mastery", "success over training", "minus the default", "lapses"]
    table = Table("Ingredients", about, header, list(map(row, results.labels)))
    return Findings([], [table], [curves.success_figure(results, results.labels, "success", "Success over training")])


STUDY = Study("What does each ingredient of the default run buy?", arms, mastery.record, analyse)
