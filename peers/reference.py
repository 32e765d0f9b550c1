"""What transformers and PEFT compute, in the plainest way: one candidate at a time, with no padding and no cache.

    python peers/reference.py MODEL ADAPTER_FOLDER STATES.json

prints, as JSON, each state's raw-logit scores under a PEFT adapter. STATES.json is a list of
{"prompt": tokens, "candidates": [tokens, ...]}.
"""

import argparse
import json
from pathlib import Path

import torch
from peft import PeftModel
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForSeq2SeqLM


def load_model(name: str, attention: str = "eager") -> torch.nn.Module:
    auto = AutoModelForSeq2SeqLM if AutoConfig.from_pretrained(name).is_encoder_decoder else AutoModelForCausalLM
    return auto.from_pretrained(name, dtype=torch.float32, attn_implementation=attention).eval()


def read(model: torch.nn.Module, prompt: list[int], candidate: list[int]) -> dict[str, torch.Tensor]:
    """The three scores, and the final state before the candidate's first token and after its last."""
    if model.config.is_encoder_decoder:
        decoded = torch.tensor([[model.config.decoder_start_token_id, *candidate]])
        output = model(input_ids=torch.tensor([prompt]), decoder_input_ids=decoded, output_hidden_states=True)
        states = output.decoder_hidden_states[-1]
    else:
        output = model(input_ids=torch.tensor([prompt + candidate]), output_hidden_states=True)
        states = output.hidden_states[-1]
    first = -len(candidate) - 1
    logits, chosen = output.logits[0, first:-1], (range(len(candidate)), candidate)
    log_probs = logits.log_softmax(-1)[chosen]
    return {
        "logits": logits[chosen].sum(),
        "log-prob": log_probs.sum(),
        "mean-log-prob": log_probs.mean(),
        "hidden": states[0, -1],
        "embedding": states[0, first],
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("adapter")
    parser.add_argument("states", type=Path)
    args = parser.parse_args()
    model = PeftModel.from_pretrained(load_model(args.model), args.adapter).eval()
    with torch.no_grad():
        scores = [
            [read(model, state["prompt"], candidate)["logits"].item() for candidate in state["candidates"]]
            for state in json.loads(args.states.read_text(encoding="utf-8"))
        ]
    print(json.dumps(scores))


if __name__ == "__main__":
    main()
