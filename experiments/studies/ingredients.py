"""What each ingredient of the preset balanced buys, by leaving out one at a time."""

from magellax.experiments.studies import learning
from magellax.experiments.studies.study import BALANCED_RUN, MASTERY, Arm, Study

WHOLE = "the default"

STUDY = Study(
    "What does each ingredient of the preset balanced buy?",
    BALANCED_RUN | MASTERY,
    [
        Arm(WHOLE, {}, range(5)),
        Arm("no balance", {"curriculum.balance": 0.0}, range(5)),
        Arm("no promise", {"curriculum.promise": 0.0}, range(5)),
        Arm("no critic", {"curriculum.use_critic": False}, range(5)),
        Arm("no resemblance", {"curriculum.resemblance": 0.0}, range(5)),
        Arm("no kept goals", {"curriculum.kept_size": 0}, range(5)),
        Arm("no imitation", {"learner.imitation": None}, range(5)),
        Arm("learning rate 0.002", {"learner.learning_rate": 2e-3}, range(5)),
        Arm("no match bias", {"backbone.match_bias": None}, range(5)),
    ],
    learning.record,
    lambda results: [learning.success_section(results, WHOLE), learning.mastery_section(results)],
    needs=MASTERY,
    no_curriculum="its arms leave out parts of balanced",
)
