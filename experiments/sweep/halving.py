"""Successive halving (Jamieson and Talwalkar, 2016): train every variant a little, and only the best ones further.

Each round follows from the runs' metrics, so nothing else is stored. A longer run counts for every earlier round.
"""

import dataclasses
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from magellax.experiments.parsing import whole_number
from magellax.experiments.sweep.folder import Plan, Variant
from magellax.experiments.sweep.status import SweepRun
from magellax.experiments.sweep.variants import by_variant, ranked


@dataclass(frozen=True)
class Halving:
    """The table [halving]."""

    first: int  # episodes in the first round
    factor: int = 3  # each round is this many times as long as the last, for one variant in this many

    def __post_init__(self) -> None:
        if self.first < 1 or self.factor < 2:
            raise ValueError("halving.first must be at least 1, and halving.factor at least 2")

    def rounds(self, plan: Plan) -> list[tuple[int, int]]:
        """The episodes and the number of variants of each round. A plan that cannot be halved raises ValueError."""
        episodes, *others = {variant.value("episodes") for variant in plan.variants}
        if others:
            raise ValueError("halving compares variants of one length; set episodes in [base], and on no axis")
        if self.first >= episodes:
            raise ValueError(f"halving.first must be less than episodes ({episodes:,}), but got {self.first:,}")
        for variant in plan.variants:
            if self.first % (every := variant.value("evaluation.every")):
                raise ValueError(f"halving.first must be a multiple of evaluation.every ({every:,}); change either")
            if any(whole_number(change.partition(":")[0]) >= self.first for change in variant.value("goal_changes")):
                raise ValueError("halving.first must come after the last of goal_changes; raise it")
        rounds, length, count = [], self.first, len(plan.variants)
        while length < episodes and count > 1:
            rounds.append((length, count))
            length, count = length * self.factor, math.ceil(count / self.factor)
        return [*rounds, (episodes, count)]


def run_rounds(plan: Plan, halving: Halving, train: Callable[[Plan], list[SweepRun]]) -> list[SweepRun]:
    """Call `train` on each round, until one is left unfinished. A run that diverged loses; any other must finish."""
    rounds, going = halving.rounds(plan), {variant.name for variant in plan.variants}
    runs: list[SweepRun] = []
    for number, (episodes, count) in enumerate(rounds):
        if runs:
            if not all(run.is_settled for run in runs):
                break
            order = ranked(by_variant([run for run in runs if run.variant.name in going]), plan.rank_by)
            going = {entry.one.variant.name for entry in order[:count]}
        variants = [
            _lasting(one, episodes) if one.name in going else one._replace(stopped=True) for one in plan.variants
        ]
        plan = dataclasses.replace(plan, variants=variants, rounds_left=len(rounds) - number - 1)
        runs = train(plan)
    return runs


def likely_end(plan: Plan, rounds: Sequence[tuple[int, int]]) -> Plan:
    """For estimates: the last round's plan, if the first variants were the best."""
    lengths = (max(length for length, count in rounds if rank < count) for rank in range(len(plan.variants)))
    return dataclasses.replace(plan, variants=list(map(_lasting, plan.variants, lengths)))


def _lasting(variant: Variant, episodes: int) -> Variant:
    return variant._replace(changes={**variant.changes, "episodes": episodes})
