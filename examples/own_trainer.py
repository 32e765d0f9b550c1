"""Choosing prompts for GRPO with `GoalSampler`, in an ordinary Python loop.

    python examples/own_trainer.py

`Student` stands in for your language model and its trainer, so that this runs anywhere.
"""

import argparse
import random
import statistics
import tempfile
from pathlib import Path

from magellax.experiments import GoalSampler

PROMPTS_A_STEP, COMPLETIONS = 8, 8
TEMPLATES = {
    "known": "Repeat the numbers {} and {}.",
    "learnable": "What is the sum of {} and {}?",
    "hopeless": "Prove that {} and {} are lucky.",
}
# As with a real data set, most prompts teach nothing.
SIZES = {"known": 200, "learnable": 50, "hopeless": 250}


class Student:
    """A toy learner that improves on a kind of prompt when a group's rewards differ, as GRPO has a gradient then."""

    def __init__(self, seed: int) -> None:
        self.random = random.Random(seed)
        self.skill = {"known": 1.0, "learnable": 0.1, "hopeless": 0.0}

    def train_on(self, kind: str) -> list[float]:
        rewards = [float(self.random.random() < self.skill[kind]) for _ in range(COMPLETIONS)]
        self.skill[kind] += 0.03 * statistics.pvariance(rewards) * (1 - self.skill[kind])
        return rewards


def train(sampler_name: str, steps: int, seed: int = 0) -> tuple[Student, GoalSampler]:
    # The sampler sees only the prompts. Keep answers and the like in a mapping of your own.
    kinds = {
        TEMPLATES[kind].format(10 + number % 80, 10 + number // 80): kind
        for kind, size in SIZES.items()
        for number in range(size)
    }
    student, sampler = Student(seed), GoalSampler(list(kinds), sampler_name, seed=seed)

    for step in range(1, steps + 1):
        prompts = sampler.sample(PROMPTS_A_STEP, distinct=True)
        rewards = [student.train_on(kinds[prompt]) for prompt in prompts]
        sampler.update(prompts, rewards)

        if step % 50 == 0:
            chances = zip(sampler.goals, sampler.probabilities(), strict=True)
            share = sum(chance for prompt, chance in chances if kinds[prompt] == "learnable")
            print(f"step {step}: skill {student.skill['learnable']:.2f}, {share:.0%} of draws are learnable prompts")
    return student, sampler


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sampler", default="informative", help="try mopps, uniform or magellan")
    parser.add_argument("--steps", type=int, default=200)
    arguments = parser.parse_args()
    student, sampler = train(arguments.sampler, arguments.steps)

    with tempfile.TemporaryDirectory() as folder:  # beside your own checkpoints, in a real run
        sampler.save(Path(folder, "sampler.npz"))
        sampler = GoalSampler.load(Path(folder, "sampler.npz"))

    unseen = {kind: template.format(97, 45) for kind, template in TEMPLATES.items()}
    for (kind, prompt), competence in zip(unseen.items(), sampler.competence(unseen.values()), strict=True):
        print(f"predicted {competence:.2f}, true {student.skill[kind]:.2f}: {prompt}")


if __name__ == "__main__":
    main()
