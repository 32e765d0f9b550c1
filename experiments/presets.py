"""Presets and facts about settings, as plain data. Keys are flag names; an omitted setting keeps its default."""

import math
from typing import Any

# The curriculum reads the estimator's lag as progress, so the estimator is quicker here than by its own defaults.
_DEFAULT: dict[str, Any] = {
    "model": "tiny",
    "episodes": 100_000,
    "rollout.envs": 64,
    "rollout.steps": 4,
    "estimator.learning_rate": 2e-3,
    "estimator.memory": 1500,
    "estimator.warm_queue": True,
}

# Tuned together, on Little-Zoo alone. The learner's own defaults are more cautious.
_BALANCED: dict[str, Any] = {
    "model": "tiny",
    "curriculum": "balanced",
    "learner": "rehearsal",
    "episodes": 100_000,
    "learner.learning_rate": 5e-3,
    "learner.imitation": 2.0,
    "estimator.warm_queue": True,
}

# Uniform draws, so that the estimator and both watchers are compared on episodes that none of them chose.
_SIMULATED: dict[str, Any] = {
    "env": "simulated",
    "learner": "simulated",
    "model": "tiny",
    "episodes": 50_000,
    "rollout.envs": 64,
    "rollout.steps": 1,
    "estimator.batch_size": 64,
    "estimator.memory": 1000,
    "evaluation.every": 1000,
    "evaluation.train": 64,
    "evaluation.held_out": 32,
}
_COMPARED = {**_SIMULATED, "curriculum": "uniform", "watch": ("online-alp", "ek-online-alp"), "text.held_out": 0.1}

_TOWN: dict[str, Any] = {
    "model": "tiny",
    "curriculum": "uniform",
    "learner": "ppo",
    "episodes": 11_520,
    "backbone.lora_rank": None,
    "rollout.envs": 32,
    "learner.batch_size": 128,
    "learner.epochs": 1,
    "learner.gamma": 1.0,  # the rewards that one decision gathers are not discounted, so neither are any others
    "learner.gae_lambda": 0.85,
    "learner.learning_rate": 3e-3,
    "learner.schedule": "inverse-sqrt",
    "learner.decay_updates": 8.0,
    "learner.critic_weight": 5.0,
    "learner.entropy_weight": 0.02,
    "learner.max_gradient_norm": 1.0,
    "evaluation.every": 3_840,
    "evaluation.train": 64,
    "evaluation.held_out": 0,
}

# A pretrained model reads every goal of the pool, so the pool is small.
_PRETRAINED_WRITER: dict[str, Any] = {
    "model": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "learner": "grpo",
    "episodes": 12_800,
    "rollout.envs": 16,
    "rollout.group_size": 8,
    "estimator.batch_size": 16,
    "estimator.memory": 2_000,
    "estimator.refresh_every": 8,
    "estimator.learning_rate": 3e-4,
    "estimator.warm_queue": True,
    "curriculum.pool_size": 256,
    "evaluation.every": 1_280,
    "evaluation.train": 64,
    "evaluation.held_out": 64,
}

# Gaven et al., 2025. Values are written out even where they are the defaults, which are free to change.
_PAPER: dict[str, Any] = {
    "model": "google/flan-t5-base",
    "curriculum": "magellan",
    "learner": "sac",
    "goals": "25k",
    "episodes": 500_000,
    "backbone.lora_rank": 16,
    "backbone.lora_alpha": 32.0,
    "backbone.scoring": "logits",
    "agent.critic": "pair",
    "agent.critic_layers": (1024, 1024),
    "agent.competence_layers": (128,),
    "rollout.envs": 32,
    "rollout.steps": 2,
    "learner.batch_size": 256,
    "learner.replay_size": 500_000,
    "learner.n_step": 3,
    "learner.bootstrap_at_limit": False,
    "learner.actor_start": 12,
    "learner.gamma": 0.99,
    "learner.learning_rate": 1e-4,
    "learner.target_rate": 0.005,
    "learner.initial_alpha": math.exp(-3),
    "learner.alpha_learning_rate": 1e-3,
    "learner.critic_trains_adapters": False,
    "estimator.adapters": "separate",
    "estimator.batch_size": 256,
    "estimator.memory": 5_000,
    "estimator.refresh_every": 32,
    "estimator.queue_length": 4,
    "estimator.learning_rate": 1e-4,
    "curriculum.pool_size": None,
    "curriculum.alp_floor": 0.01,
    "curriculum.epsilon_start": 1.0,
    "curriculum.epsilon_end": 0.2,
    "curriculum.epsilon_decay": 320.0,
    "evaluation.every": 5_000,
    "evaluation.train": 64,
    "evaluation.held_out": 64,
}

PRESETS: dict[str, dict[str, Any]] = {
    "default": _DEFAULT,
    "semantic": {**_DEFAULT, "backbone.word_vectors": "sentence-transformers/all-MiniLM-L6-v2"},
    "balanced": _BALANCED,
    "smoke": {
        "model": "tiny",
        "episodes": 10_000,
        "quick_compile": True,
        "devices": 1,  # in so short a run, a second CPU device adds more compile time than it saves
        "curriculum.pool_size": 512,
        "evaluation.every": 2_500,
        "evaluation.train": 64,
        "evaluation.held_out": 32,
    },
    # `WIDTH_EXPONENTS` does the rest. At this width, this pair holds its mastery better than the default does.
    "wide": {**_BALANCED, "episodes": 800_000, "rollout.envs": 4096, "evaluation.every": 40_000},
    "mastery": {
        "model": "small",
        "backbone.mup": False,  # its rates were tuned at this size
        "curriculum": "balanced",
        "learner": "rehearsal",
        "episodes": 300_000,
    },
    "self-regulated": {**_DEFAULT, "curriculum": "self-regulated", "goals": "500"},
    "paper": _PAPER,
    "paper-small": {
        **{name: value for name, value in _PAPER.items() if not name.startswith("backbone.")},
        "model": "tiny",
        "agent.critic": "candidate",
        "agent.critic_layers": (64,),
        "learner.critic_trains_adapters": True,  # a random model's features do not show what an action is worth
        "rollout.envs": 64,
        "learner.replay_size": 30_000,
        "learner.n_step": 15,  # a whole episode: a critic that starts from nothing is a poor thing to bootstrap on
        "learner.gamma": 0.95,
        "learner.learning_rate": 4e-4,
        "learner.target_rate": 0.05,
        "learner.initial_alpha": 0.01,
        "learner.alpha_learning_rate": 2e-5,
        "estimator.batch_size": 64,
        "estimator.memory": 1_000,
        "estimator.refresh_every": 64,
        "estimator.learning_rate": 2e-3,
        "evaluation.every": 20_000,
        "evaluation.train": 256,
    },
    "t5-grasp": {
        "model": "google/flan-t5-small",
        "curriculum": "uniform",
        "learner": "rehearsal",
        "goals": "grasp",
        "episodes": 1_000,
        "rollout.envs": 24,
        "rollout.steps": 1,
        "learner.batch_size": 32,
        "learner.horizon": 0,
        "learner.learning_rate": 1.5e-3,
        "learner.target_rate": 0.5,
        "learner.rehearsal_share": 0.4,
        "estimator.batch_size": 2,
        "evaluation.every": 250,
        "evaluation.train": 64,
        "evaluation.held_out": 0,
    },
    # Prompts are long and episodes end seldom, so the model is shallow, and the estimator slow.
    "babyai": {
        **_DEFAULT,
        "env": "babyai-text,history=1",
        "goals": "goto,pickup",
        "episodes": 48_000,
        "backbone.layers": 1,
        "backbone.mup": False,  # its rates were tuned at this size
        "learner.batch_size": 64,
        "learner.gamma": 0.9,
        "estimator.batch_size": 16,
        "estimator.learning_rate": 5e-4,
        "curriculum.pool_size": 1024,
        "evaluation.every": 6_000,
    },
    # A step's delay can be fatal, and so can one careless answer.
    "zombies": {**_TOWN, "env": "zombies", "mind.think_every": 1, "mind.patience": 8, "learner.entropy_weight": 0.004},
    "party": {**_TOWN, "env": "party", "learner.gae_lambda": 0.97},
    "reasoning": {
        "env": "reasoning",
        "model": "decoder-tiny",
        "learner": "grpo",
        "episodes": 256_000,
        "rollout.envs": 32,
        "rollout.group_size": 8,
        "learner.learning_rate": 2e-4,
        "learner.max_tokens": 16,
        "learner.supervised_steps": 600,
        "estimator.batch_size": 32,
        "estimator.warm_queue": True,
        "evaluation.every": 25_600,
        "evaluation.train": 64,
        "evaluation.held_out": 64,
    },
    "problems": {"env": "problems", **_PRETRAINED_WRITER, "text.held_out": 0.1},
    "multi-turn": {
        "env": "guess-number+random-lake",
        "model": "decoder-tiny",
        "learner": "grpo",
        "episodes": 832_000,
        "backbone.embedding_gain": 30.0,
        "rollout.envs": 16,
        "rollout.group_size": 16,
        "rollout.constrained": True,
        "rollout.list_actions": "never",
        "learner.learning_rate": 2e-3,
        "learner.schedule": "linear",
        "learner.decay_updates": 3380.0,
        "learner.entropy_weight": 0.1,
        "learner.step_weight": 1.0,
        "estimator.batch_size": 32,
        "estimator.warm_queue": True,
        "curriculum.pool_size": 512,
        "evaluation.every": 83_200,
        "evaluation.held_out": 256,
    },
    "games": {"env": "random-lake", **_PRETRAINED_WRITER, "rollout.constrained": True},
    "gym": {"env": "gym:", **_PRETRAINED_WRITER, "learner.max_tokens": 64},
    "simulated": _SIMULATED,
    "simulated-babyai": {**_COMPARED, "goals": "babyai"},
    "simulated-maths": {
        **_COMPARED,
        "goals": "reasoning-gym",
        "episodes": 30_000,
        "text.groups": ("Algebra", "Geometry", "Number Theory"),
        "text.longest": 300,
        "text.overlong": "cut",
    },
}

PLACEMENT = ("platform", "devices", "frozen_shards", "deterministic")
SAVING = ("checkpoint_seconds", "keep_checkpoints", "keep_every", "keep_best")
EXECUTION = ("wandb", "agent.micro_batch", "quick_compile", *SAVING, *PLACEMENT)
"""The settings that say how a run is carried out, and not what it is."""

_WITH_WIDTH = {
    "learner.batch_size": 0.6,
    "learner.recent_size": 0.4,
    "learner.rehearsal_size": 0.4,
    "learner.learning_rate": 0.1,
    "learner.target_rate": 0.2,
    "estimator.batch_size": 0.6,
    "estimator.memory": 0.4,
    "estimator.learning_rate": 0.2,
    "estimator.refresh_every": -0.4,
    "curriculum.pool_size": 0.2,
    "curriculum.epsilon_decay": -0.3,
    "curriculum.half_life": -0.4,
}
WIDTH_EXPONENTS: dict[str, dict[str, float]] = {
    "rehearsal": _WITH_WIDTH,
    "sil": {
        **_WITH_WIDTH,
        "rollout.steps": -0.4,  # a whole rollout gives one gradient step
        "learner.batch_size": 0.8,  # this and the next keep a rare success from drowning in the rollout
        "learner.rehearsal_size": -0.2,
        "learner.learning_rate": 0.0,
        "learner.decay_updates": -0.45,
        "estimator.learning_rate": -0.2,  # it starts quick, and if quicker gives unlike goals one value
    },
}
"""Under these learners, a setting that the user leaves alone grows as `rollout.envs` to this power.

The budget and the evaluations' schedule are not among them, so that runs of any width can be compared.
"""

PRETRAINED_LIMITS: dict[str, float] = {
    "learner.learning_rate": 3e-4,
    "estimator.learning_rate": 3e-4,
}
"""Upper limits, for a pretrained model, on defaults that were tuned for a built-in one."""
