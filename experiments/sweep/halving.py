"""Successive halving (Jamieson and Talwalkar, 2016): train every variant a little, and only the best ones further.

Variants compete within their environment. Each round follows from the runs' metrics, so nothing else is stored. A
longer run counts for every earlier round.
"""

import dataclasses
import math
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass

from magellax.experiments.formatting import printable
from magellax.experiments.parsing import whole_number
from magellax.experiments.sweep.folder import Plan, Variant
from magellax.experiments.sweep.status import SweepRun
from magellax.experiments.sweep.variants import by_variant, leaders, rankings, within


@dataclass(frozen=True)
class Halving:
    """The table [halving]."""

    first: int  # episodes or steps in the first round
    factor: int = 3  # each round is this many times as long as the last, for one variant in this many

    def __post_init__(self) -> None:
        if self.first < 1 or self.factor < 2:
            raise ValueError("halving.first must be at least 1, and halving.factor at least 2")

    def rounds(self, plan: Plan) -> list[tuple[int, int]]:
        """The length and the number of variants of each round. A plan that cannot be halved raises ValueError."""
        budget, *others = {variant.budget for variant in plan.variants}
        if others:
            raise ValueError(
                "halving compares variants of one length; set episodes or env_steps in [base], and on no axis"
            )
        if self.first >= budget.length:
            raise ValueError(f"halving.first must be less than {budget.clock} ({budget.length:,}), not {self.first:,}")
        for variant in plan.variants:
            if self.first % (every := variant.value("evaluation.every")):
                raise ValueError(f"halving.first must be a multiple of evaluation.every ({every:,}); change either")
            if any(whole_number(change.partition(":")[0]) >= self.first for change in variant.value("goal_changes")):
                raise ValueError("halving.first must come after the last of goal_changes; raise it")
        sizes, lengths = Counter(variant.environment for variant in plan.variants).values(), [self.first]
        while lengths[-1] < budget.length and self.places(max(sizes), len(lengths) - 1) > 1:
            lengths.append(lengths[-1] * self.factor)
        return [
            (length, sum(self.places(size, number) for size in sizes))
            for number, length in enumerate([*lengths[:-1], budget.length])
        ]

    def places(self, size: int, number: int) -> int:
        """How many of an environment's `size` variants train in the round with this number, barring ties."""
        return math.ceil(size / self.factor**number)


def run_rounds(
    plan: Plan, halving: Halving, train: Callable[[Plan], list[SweepRun]], note: Callable[[str], None]
) -> list[SweepRun]:
    """Call `train` on each round, until one is left unfinished. A run that diverged loses; any other must finish."""
    rounds, going = halving.rounds(plan), {variant.name for variant in plan.variants}
    sizes = Counter(variant.environment for variant in plan.variants)
    runs: list[SweepRun] = []
    words = plan.variants[0].budget.words
    for number, (length, _) in enumerate(rounds):
        if runs:
            if not all(run.is_settled for run in runs):
                break
            candidates, going = by_variant([run for run in runs if run.variant.name in going]), set()
            for environment, order in rankings(candidates, plan.rank_by).items():
                places = halving.places(sizes[order[0].one.variant.environment], number)
                going |= {entry.one.variant.name for entry in leaders(order, places)}
                if (count := len(leaders(order, places))) > places:
                    tie = f"halving: a tie takes {count:,} variants to {words(length)}, in place of {places:,}"
                    note(printable(within(tie, environment)))
        variants = [one.lasting(length) if one.name in going else one._replace(stopped=True) for one in plan.variants]
        plan = dataclasses.replace(plan, variants=variants, rounds_left=len(rounds) - number - 1)
        runs = train(plan)
    return runs


def likely_end(plan: Plan, halving: Halving) -> Plan:
    """For estimates: the last round's plan, if the first variants of each environment were the best."""
    rounds, sizes = halving.rounds(plan), Counter(variant.environment for variant in plan.variants)
    ranks: Counter[str] = Counter()

    def ended(variant: Variant) -> Variant:
        ranks[key := variant.environment] += 1
        reached = (end for number, (end, _) in enumerate(rounds) if ranks[key] <= halving.places(sizes[key], number))
        return variant.lasting(max(reached))

    return dataclasses.replace(plan, variants=list(map(ended, plan.variants)))
