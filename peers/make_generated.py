"""Write what transformers generates, greedily and under random LoRA adapters, for the prompts of make_fixtures.py.

python peers/make_generated.py [NAME ...]
"""

import json
import sys

import torch
from make_fixtures import FIXTURES, REAL, TINY, adapted_model
from safetensors.numpy import load_file
from transformers import GenerationConfig

TOKENS = 12


def generated(name: str) -> list[list[int]]:
    """One prompt at a time, with no padding and no cache, and on past any end of text."""
    model, _ = adapted_model(name if name in REAL else str(FIXTURES / "tiny" / name))
    start = getattr(model.config, "decoder_start_token_id", None)
    model.get_base_model().generation_config = GenerationConfig(decoder_start_token_id=start, use_cache=False)
    prompts = load_file(FIXTURES / "expected" / f"{name.split('/')[-1]}.safetensors")["prompts"]
    rows = (torch.tensor(prompt[prompt >= 0][None], dtype=torch.long) for prompt in prompts)
    outputs = [model.generate(input_ids=row, do_sample=False, max_new_tokens=TOKENS, eos_token_id=None) for row in rows]
    return [output[0, -TOKENS:].tolist() for output in outputs]


if __name__ == "__main__":
    path = FIXTURES / "expected" / "generated.json"
    found = json.loads(path.read_text()) | {name: generated(name) for name in sys.argv[1:] or (*TINY, *REAL)}
    lines = (f"  {json.dumps(name)}: {json.dumps(rows)}" for name, rows in found.items())
    path.write_text("{\n" + ",\n".join(lines) + "\n}\n")
