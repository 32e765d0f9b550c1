"""Write what MAGELLAN's own code computes on the tiny T5, which tests/engine/test_authors.py expects of ours.

It imports that code and Lamorel from two checkouts, and runs them in one process:

git clone https://github.com/LorisGaven/MAGELLAN && git -C MAGELLAN checkout 20f2729
git clone https://github.com/flowersteam/lamorel && git -C lamorel checkout d708749
python peers/record_magellan.py MAGELLAN lamorel
"""

import importlib
import json
import sys
from pathlib import Path
from types import SimpleNamespace
from typing import Any
from unittest.mock import MagicMock

import numpy as np
import torch
from make_fixtures import noise
from transformers import AutoModelForSeq2SeqLM, PreTrainedTokenizerFast

TESTS = Path(__file__).parents[1] / "tests"
MODEL, OUT = TESTS / "models/pretrained/tiny/t5", TESTS / "engine/authors.json"
STATES = json.loads((TESTS / "models/pretrained/expected/states.json").read_text())
SETTINGS = {"rate": 1e-3, "alpha_rate": 0.05, "gamma": 0.9, "actor_start": 3, "refresh_every": 2, "queue_length": 3}
UPDATES, BATCH = 8, 6


class Parallel(torch.nn.Module):
    """Stands in for DistributedDataParallel, under whose name the authors find their parameters."""

    def __init__(self, module: torch.nn.Module) -> None:
        super().__init__()
        self.module = module

    def forward(self, *given: Any, **named: Any) -> Any:
        return self.module(*given, **named)


def their_model() -> torch.nn.Module:
    handler, heads, initializer = map(
        importlib.import_module, ("lamorel.server.llms.handlers.hf_llm", "models", "initializer")
    )
    tokenizer = PreTrainedTokenizerFast(tokenizer_file=str(MODEL / "tokenizer.json"))
    tokenizer.pad_token_id = 0
    t5 = AutoModelForSeq2SeqLM.from_pretrained(MODEL, dtype=torch.float32)
    # Lamorel asks for the states with a tensor, which transformers 5 reads as a list of layers.
    t5.decoder.register_forward_pre_hook(
        lambda _, given, named: (given, named | {"output_hidden_states": True}), with_kwargs=True
    )
    handler.load_hf_model_and_tokenizer = lambda *_: (tokenizer, lambda **_: t5, None)  # type: ignore[attr-defined]
    model = handler.HF_LLM(
        MagicMock(model_type="seq2seq", minibatch_size=4096, constructor_kwargs=None), [], 0, use_cpu=True
    )
    functions = {
        "score": heads.LogScoringModuleFn("seq2seq", True),
        **{name: heads.ValueHeadModuleFn("seq2seq", True, name) for name in ("critic", "critic_target")},
        "sr": heads.SRHeadModuleFn("seq2seq", True, "sr", "sr_adapters", True),
        "delayed": heads.SRHeadModuleFn("seq2seq", True, "delayed", "delayed", True),
    }
    for function in functions.values():
        function.device, function.llm_config = "cpu", t5.config
        function.initialize()
    model.register_module_functions(functions)
    model = initializer.PeftInitializer("seq2seq", "t5", True, False, 4, 12).initialize_model(model)
    for name, weight in model.named_parameters():  # as the test draws them. The target starts as a copy
        if ".lora_" in name:
            module, adapter, _ = name.removeprefix("_LLM_model.").rsplit(".", 2)
            sign = -1 if adapter == "sr_adapters" and module.endswith("B") else 1
            weight.data = sign * noise(f"{module}.weight", weight.shape) * 0.2 * max(weight.shape) ** -0.5
        elif "value_head_op" in name:
            _, head, _, place, kind = name.split(".")
            own = noise(f"{head.removesuffix('_target')} {int(place) // 2} {kind}", weight.shape)
            weight.data = own * weight.shape[-1] ** -0.5
    return model


def moments(optimizer: Any, model: torch.nn.Module, part: str) -> list[float]:
    """The norm and the sum of Adam's running mean of the gradient, over the parameters whose names hold `part`."""
    state = optimizer.state if optimizer else {}
    found = [state[one]["exp_avg"].ravel() for name, one in model.named_parameters() if part in name and one in state]
    whole = torch.cat([torch.zeros(1), *found])
    return [whole.norm().item(), whole.sum().item()]


def recorded() -> list[dict[str, Any]]:
    model, draw = their_model(), np.random.RandomState(0)
    updater = importlib.import_module("updater").SACUpdater("seq2seq", BATCH, BATCH // 2, "magellan", True, None)
    updater.set_llm_module(Parallel(model))

    def update(contexts: list[str], candidates: list[list[str]], **named: Any) -> Any:
        return updater.perform_update(contexts, candidates, list(range(BATCH)), save_after_update=False, **named)

    prompts = [state["prompt"] + " " for state in STATES]
    options = [[candidate.strip() for candidate in state["candidates"]] for state in STATES]
    every = SETTINGS["refresh_every"]
    asked = MagicMock(N=every * (SETTINGS["queue_length"] - 1), recompute_freq=every, use_value=False)
    asked.configure_mock(epsilon_start=1.0, epsilon_end=0.2, epsilon_decay=320, sr_adapters="sr_adapters")
    agent = SimpleNamespace(update=update, custom_module_fns=model)
    sampler = importlib.import_module("goal_sampler").MAGELLANGoalSampler(dict.fromkeys(prompts), agent, asked)
    updates = []
    for number in range(1, UPDATES + 1):
        state, following = draw.randint(len(STATES), size=(2, BATCH)).tolist()
        action, done = [draw.randint(len(options[one])) for one in state], draw.rand(BATCH) < 0.5
        reward = (done & (np.array(state) != 1)).astype(float).tolist()
        found = update(
            [prompts[one] for one in state],
            [options[one] for one in state],
            actions=[options[one][taken] for one, taken in zip(state, action, strict=True)],
            rewards=torch.tensor(reward),
            dones=torch.tensor(done).byte(),
            next_states=[prompts[one] for one in following],
            gammas=torch.full((BATCH,), SETTINGS["gamma"]),
            update_policy=number >= SETTINGS["actor_start"],
            lr=SETTINGS["rate"],
            a_lr=SETTINGS["alpha_rate"],
            alpha="auto",
            func="sac_update",
        )
        goals = [prompts[one] for one in state]
        update([], [], goals=goals, success=reward, lr=SETTINGS["rate"], func="sr_update", adapters="sr_adapters")
        estimates = sampler.update()
        batch = {"state": state, "next": following, "action": action, "reward": reward, "done": done.tolist()}
        results = {
            "critic loss": found["value_loss"],
            "actor loss": found["policy_loss"],
            "alpha": updater.log_alpha.exp().item(),
            "critic's head": moments(updater.critic_optimizer, model, "value_head_op"),
            "critic's adapters": moments(updater.critic_optimizer, model, "lora_"),
            "actor's adapters": moments(updater.policy_optimizer, model, "lora_"),
            "estimator's head": moments(updater.optimizer_sr, model, "value_head_op"),
            "estimator's adapters": moments(updater.optimizer_sr, model, "lora_"),
            "competence": estimates["sr"].tolist(),
            "alp": estimates["lp"].tolist(),
        }
        updates.append({"batch": batch, "results": results})
    return updates


if __name__ == "__main__":
    sys.path[:0] = [f"{sys.argv[1]}/magellan", f"{sys.argv[2]}/lamorel/src"]
    sys.modules |= dict.fromkeys(("omegaconf", "unsloth", "unsloth_zoo", "unsloth_zoo.utils"), MagicMock())  # unused
    lines = ",\n".join(map(json.dumps, recorded()))
    OUT.write_text(f'{{"settings": {json.dumps(SETTINGS)}, "updates": [\n{lines}\n]}}\n')
