"""A data set for verl that draws its prompts from a `GoalSampler`. Add these to verl's command:

data.custom_cls.path=examples/verl_dataset.py data.custom_cls.name=SampledDataset data.dataloader_num_workers=0
"""

from collections import defaultdict

from verl.utils.dataset.rl_dataset import RLHFDataset

from magellax.experiments import GoalSampler

REWARDS = (0.0, 1.0)  # the lowest and the highest. DAPO's are -1 and 1


class SampledDataset(RLHFDataset):
    """verl builds its validation set with this class too. Only the training set hears of batches, and then draws."""

    def __init__(self, *arguments, **named):
        super().__init__(*arguments, **named)
        if self.config.dataloader_num_workers:
            raise ValueError("a worker would never see the sampler's draws; set data.dataloader_num_workers=0")
        self.prompts = list(self.dataframe[self.prompt_key])
        self.rows = {id(prompt): row for row, prompt in enumerate(self.prompts)}  # a goal comes back as it was given
        self.sampler, self.drawn = GoalSampler(self.prompts, reward_range=REWARDS), []

    def __getitem__(self, item):
        row = self.rows[id(self.drawn.pop())] if self.drawn else item
        return super().__getitem__(row) | {"sampler_row": row}

    def on_batch_end(self, batch):
        rewards, groups = batch.batch["token_level_scores"].sum(-1).tolist(), defaultdict(list)
        for row, reward in zip(batch.non_tensor_batch["sampler_row"], rewards, strict=True):
            groups[int(row)].append(reward)
        self.sampler.update([self.prompts[row] for row in groups], list(groups.values()))
        self.drawn = self.sampler.sample(self.config.train_batch_size, distinct=True)
