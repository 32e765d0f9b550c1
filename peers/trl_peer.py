"""TRL's GRPOTrainer, as an oracle and as a rival.

    python peers/trl_peer.py fixture
writes its loss and gradients on a fixed batch to tests/engine/trl_losses.json.

    python peers/trl_peer.py time MODEL PROBLEMS.jsonl --prompts 8 --group 8 --tokens 32 --updates 2
prints, as JSON, the completions a second of whole training steps after one of warm-up.
"""

import argparse
import contextlib
import json
import sys
import tempfile
import time

import numpy as np
import torch
from datasets import Dataset
from make_fixtures import FIXTURES, GRADIENT_SAMPLES, adapted_model
from peft import LoraConfig
from reference import load_model
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, PreTrainedTokenizerFast, TrainerCallback
from trl import GRPOConfig, GRPOTrainer

PROMPTS = [[40, 41, 42, 43, 44], [50, 51], [60, 61, 62]]
REWARDS = [[1.0, 0.0, 0.0, 0.5], [1.0, 1.0, 1.0, 1.0], [-2.0, 3.0, 0.0, 0.25]]
MAX_TOKENS, TEMPERATURE, END = 6, 0.8, 1
VARIANTS = {
    "dapo": {"loss_type": "dapo", "epsilon_high": 0.28},
    "grpo": {"loss_type": "grpo", "beta": 0.3},
    "dr-grpo": {"loss_type": "dr_grpo", "scale_rewards": "none", "epsilon": 0.1},
}


def config(**settings) -> GRPOConfig:
    """In float32 and with no gradient checkpointing, which are the fastest on a CPU."""
    on_gpu = torch.cuda.is_available()
    plain = {"use_cpu": not on_gpu, "bf16": on_gpu, "gradient_checkpointing": False, "disable_tqdm": True}
    return GRPOConfig(tempfile.mkdtemp(), report_to="none", save_strategy="no", **plain, **settings)


def fixture() -> None:
    generator, group = np.random.RandomState(0), len(REWARDS[0])
    lengths = generator.randint(1, MAX_TOKENS + 1, len(PROMPTS) * group)
    completions = [[*generator.randint(4, 300, length - 1).tolist(), END] for length in lengths]
    drift = generator.normal(0, 0.25, (len(completions), MAX_TOKENS)).round(3)  # so that some ratios are clipped
    folder = FIXTURES / "tiny" / "llama"
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_file=str(folder / "tokenizer.json"), eos_token="</s>", pad_token="<pad>"
    )

    def rollout(prompts, trainer):
        ids = [prompt for prompt in PROMPTS for _ in range(group)]
        return {"prompt_ids": ids, "completion_ids": completions, "logprobs": None}

    def reward(**_):
        return np.ravel(REWARDS).tolist()

    found = {}
    for name, settings in VARIANTS.items():
        model, lora = adapted_model(str(folder))
        rows = [{"prompt": "a"}] * len(completions)
        sizes = {"per_device_train_batch_size": len(rows), "num_generations": group}
        arguments = config(**sizes, max_completion_length=MAX_TOKENS, temperature=TEMPERATURE, **settings)
        trainer = GRPOTrainer(
            model, reward, arguments, Dataset.from_list(rows), processing_class=tokenizer, rollout_func=rollout
        )
        trainer.current_gradient_accumulation_steps = 1
        model.train()
        inputs = trainer._generate_and_score_completions(rows)
        tokens, mask = (torch.cat([inputs[f"prompt_{x}"], inputs[f"completion_{x}"]], 1) for x in ("ids", "mask"))
        with torch.no_grad():
            now = trainer._get_per_token_logps_and_entropies(model, tokens, mask, MAX_TOKENS)[0]
            with model.disable_adapter():  # TRL would copy an adapter that it is given, and take that as the reference
                base = trainer._get_per_token_logps_and_entropies(model, tokens, mask, MAX_TOKENS)[0]
        old = (now + torch.tensor(drift, dtype=torch.float32)) * inputs["completion_mask"]
        loss = trainer._compute_loss(model, inputs | {"old_per_token_logps": old, "ref_per_token_logps": base})
        loss.backward()
        flat = [lora[key].grad.numpy().ravel() for key in sorted(lora)]
        gradients = [one[np.linspace(0, len(one) - 1, GRADIENT_SAMPLES).astype(int)] for one in flat]
        found[name] = {"loss": loss.item(), "gradients": [[float(f"{x:.5g}") for x in row] for row in gradients]}
    batch = {
        "prompts": PROMPTS,
        "rewards": REWARDS,
        "completions": completions,
        "old": old.double().round(decimals=6).tolist(),
    }
    (FIXTURES.parents[1] / "engine" / "trl_losses.json").write_text(json.dumps(batch | found) + "\n")


def timed(args: argparse.Namespace) -> dict:
    ends, lengths = [], []

    class Clock(TrainerCallback):
        def on_step_end(self, *_, **__):
            ends.append(time.perf_counter())

    def reward(completion_ids, **_):  # as `magellax.experiments.bench.grpo:checksum`
        lengths.extend(map(len, completion_ids))
        return [sum(tokens) % 97 / 97 for tokens in completion_ids]

    on_gpu = torch.cuda.is_available()
    at_once = min(4 if on_gpu else 2, args.prompts)  # prompts in a pass. TRL holds all their logits
    if args.random_weights:
        model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(args.model), attn_implementation="sdpa")
    else:
        model = load_model(args.model, attention="sdpa")
    arguments = config(
        per_device_train_batch_size=at_once * args.group,
        gradient_accumulation_steps=args.prompts // at_once,
        num_generations=args.group,
        max_completion_length=args.tokens,
        max_steps=args.updates + 1,
    )
    with open(args.problems, encoding="utf-8") as lines:  # noqa: PTH123
        problems = Dataset.from_list(list(map(json.loads, lines)))
    GRPOTrainer(
        model.to(torch.bfloat16 if on_gpu else torch.float32),
        reward,
        arguments,
        problems,
        processing_class=AutoTokenizer.from_pretrained(args.model),
        peft_config=LoraConfig(r=16, lora_alpha=32, target_modules=["q_proj", "v_proj"]),
        callbacks=[Clock()],
    ).train()
    return {"value": args.prompts * args.group / min(np.diff(ends)), "length": float(np.mean(lengths))}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("fixture")
    timing = commands.add_parser("time")
    timing.add_argument("model")
    timing.add_argument("problems")
    for flag in ("--prompts", "--group", "--tokens", "--updates"):
        timing.add_argument(flag, type=int, required=True)
    timing.add_argument("--random-weights", action="store_true", help="read only the model's config and tokenizer")
    args = parser.parse_args()
    if args.command == "fixture":
        return fixture()
    with contextlib.redirect_stdout(sys.stderr):
        result = timed(args)
    return print(json.dumps(result))


if __name__ == "__main__":
    main()
