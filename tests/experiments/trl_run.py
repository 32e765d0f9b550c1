"""One process of a small GRPOTrainer under a sampler: python trl_run.py MODEL OUT [STEP TO BE KILLED AT]."""

import json
import os
import signal
import sys
from pathlib import Path

from datasets import Dataset
from transformers import AutoModelForCausalLM, PreTrainedTokenizerFast
from transformers.trainer_utils import get_last_checkpoint
from trl import GRPOConfig, GRPOTrainer

from magellax.experiments.trl import use_sampler

model, out, *killed_at = sys.argv[1:]
log = Path(f"{out}.{os.environ['RANK']}.jsonl")


def correct(prompts, kind, trainer_state, **_):
    """It ignores the completions, so that the draws depend on the sampler alone. A "mixed" group has both rewards."""
    if killed_at == [str(trainer_state.global_step)]:
        os.kill(os.getpid(), signal.SIGKILL)
    with log.open("a") as file:
        print(json.dumps([trainer_state.global_step, prompts]), file=file)
    return [{"easy": 1.0, "mixed": float(place % 2), "unjudged": None}[one] for place, one in enumerate(kind)]


rows = [{"prompt": f"{kind} {n}", "kind": kind} for kind in ("easy", "mixed", "unjudged") for n in range(20)]
sizes = {"per_device_train_batch_size": 4, "gradient_accumulation_steps": 2, "num_generations": 2}
schedule = {"max_steps": 6, "save_steps": 2, "logging_steps": 1, "max_completion_length": 2}
trainer = GRPOTrainer(
    AutoModelForCausalLM.from_pretrained(model),
    correct,
    GRPOConfig(out, use_cpu=True, bf16=False, report_to="none", ddp_backend="gloo", **sizes, **schedule),
    Dataset.from_list(rows),
    processing_class=PreTrainedTokenizerFast(
        tokenizer_file=f"{model}/tokenizer.json", eos_token="</s>", pad_token="<pad>"
    ),
)
sampler = use_sampler(trainer)
trainer.train(resume_from_checkpoint=get_last_checkpoint(out))
sampler.save(f"{out}.{os.environ['RANK']}.npz")
