"""Puts a `GoalSampler` into TRL's `GRPOTrainer`.

trainer = GRPOTrainer(...)
use_sampler(trainer)
trainer.train()
"""

import re
from collections.abc import Callable, Hashable, Sequence
from functools import partial
from importlib import metadata
from pathlib import Path
from typing import Any

import numpy as np

from magellax.experiments.formatting import quoted
from magellax.experiments.goal_sampler import GoalSampler
from magellax.experiments.goal_sampler.prompts import key_of, text_of

__all__ = ["use_sampler"]

VERSIONS = ("1.20",)
"""The releases of TRL whose private methods this has been tested against."""

SAVED = "goal_sampler.npz"  # in each of the trainer's checkpoints


def use_sampler(trainer: Any, sampler: GoalSampler | None = None, *, reward: str | None = None) -> GoalSampler:
    """Make `trainer` take its prompts from `sampler`, teach it their rewards, and save, resume and log it.

    Args:
        trainer: A `GRPOTrainer` that has not begun. Every process calls this alike.
        sampler: One over the prompts of its training set, or some of them. None is the default sampler over all.
        reward: The name of the reward function that means success. With several, only a `sampler` of your own may do
            without it, and learns from their weighted sum.
    """
    found = metadata.version("trl")
    if ".".join(re.findall(r"\d+", found)[:2]) not in VERSIONS:
        raise ValueError(
            f"this needs TRL {' or '.join(VERSIONS)}, as it wraps private methods, and {found} is installed; "
            "pip install 'magellax[trl]', or call the sampler from a trainer of your own"
        )
    if not hasattr(trainer, "_generate_and_score_completions") or not hasattr(trainer.train_dataset, "__len__"):
        raise ValueError("give a GRPOTrainer whose train_dataset is a Dataset; a stream has no prompts to choose among")
    if "_calculate_rewards" in vars(trainer):
        raise ValueError("this trainer has a sampler already")
    link = _Link(trainer, sampler, reward)
    wrappers: dict[str, Callable[..., Any]] = {
        "_generate_and_score_completions": link.generate,
        "_calculate_rewards": link.score,
        "_save_checkpoint": link.save,
        "_load_optimizer_and_scheduler": link.resume,
    }
    for name, wrapper in wrappers.items():
        setattr(trainer, name, partial(wrapper, getattr(trainer, name)))
    return link.sampler


class _Link:
    """Rows are swapped as generation starts, so a data loader's workers, prefetching and skipping never matter."""

    def __init__(self, trainer: Any, sampler: GoalSampler | None, reward: str | None) -> None:
        if reward is not None and reward not in trainer.reward_func_names:
            raise ValueError(f"the trainer has no reward {reward!r}; it has {', '.join(trainer.reward_func_names)}")
        if reward is None and sampler is None and len(trainer.reward_func_names) > 1:
            raise ValueError(
                f"name the reward that means success as reward=, among {', '.join(trainer.reward_func_names)}"
            )
        if "prompt" not in trainer.train_dataset[0]:
            raise ValueError("the training set has no column prompt, and so nothing for a sampler to read")
        prompts = list(trainer.train_dataset["prompt"])
        self.trainer, self.reward, self.rewards = trainer, reward, np.zeros(0)
        self.rows: dict[Hashable, list[int]] = {}  # rows may share a prompt, and differ in an image
        for row, prompt in enumerate(prompts):
            self.rows.setdefault(key_of(prompt), []).append(row)
        self.sampler = sampler or GoalSampler([prompts[rows[0]] for rows in self.rows.values()], seed=trainer.args.seed)
        self._check_goals()

    def generate(self, original: Callable[..., Any], inputs: Sequence[Any]) -> Any:
        from accelerate.utils import broadcast_object_list

        trainer, accelerator, group = self.trainer, self.trainer.accelerator, self.trainer.num_generations
        if not trainer.model.training:
            return original(inputs)
        count = len(inputs) * accelerator.num_processes // group
        drawn = self.sampler.sample(count, distinct=count <= len(self.rows))
        # Each process has drawn alike, unless its processor rounds differently. The first decides.
        (drawn,) = broadcast_object_list([drawn])
        generator = np.random.default_rng([trainer.args.seed, trainer.state.global_step])
        own = np.repeat([generator.choice(self.rows[key_of(one)]) for one in drawn], group).reshape(-1, len(inputs))
        output = original([trainer.train_dataset[row] for row in own[accelerator.process_index].tolist()])
        self.sampler.update(drawn, self.rewards.reshape(count, group))
        for name, value in self.sampler.diagnostics().items():
            trainer._metrics["train"][f"sampler/{name}"].append(value)
        return output

    def score(self, original: Callable[..., Any], *arguments: Any, **named: Any) -> Any:
        scores = original(*arguments, **named)  # [completions of all the processes, reward functions]
        each = np.array(scores.tolist())
        if self.reward is None:
            total = np.nansum(each * self.trainer.reward_weights.tolist(), axis=1)
            self.rewards = np.where(np.isnan(each).all(axis=1), np.nan, total)
        else:
            self.rewards = each[:, self.trainer.reward_func_names.index(self.reward)]
        return scores

    def save(self, original: Callable[..., Any], model: Any, trial: Any) -> Any:
        """Before the trainer's own files, so that no checkpoint that it could resume from lacks the sampler."""
        if self.trainer.args.should_save:
            folder = Path(self.trainer._get_output_dir(trial=trial), f"checkpoint-{self.trainer.state.global_step}")
            self.sampler.save(folder / SAVED)
        return original(model, trial)

    def resume(self, original: Callable[..., Any], checkpoint: str | None) -> Any:
        if checkpoint is not None:
            path = Path(checkpoint, SAVED)
            if not path.is_file():
                raise ValueError(f"{checkpoint} has no {SAVED}; to start a new sampler from it, save one there first")
            self.sampler.load_state_dict({"archive": path.read_bytes()})
            self._check_goals()
        return original(checkpoint)

    def _check_goals(self) -> None:
        for goal in self.sampler.goals:
            if key_of(goal) not in self.rows:
                raise ValueError(f"the sampler's goal {quoted(text_of(goal))} is no prompt of the training set")
