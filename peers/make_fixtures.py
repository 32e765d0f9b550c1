"""Write the tiny models in tests/models/pretrained/, and what transformers and PEFT compute for them and the real ones.

python peers/make_fixtures.py [NAME ...]
"""

import json
import shutil
import string
import sys
import zlib
from pathlib import Path

import numpy as np
import tokenizers
import torch
import transformers
from peft import LoraConfig, get_peft_model
from reference import load_model, read
from safetensors.numpy import save_file
from tokenizers import normalizers, pre_tokenizers, processors

FIXTURES = Path(__file__).parents[1] / "tests" / "models" / "pretrained"
RANK, ALPHA = 4, 12
GRADIENT_SAMPLES = 32  # kept from each LoRA matrix, evenly spaced
WEIGHTED = ("log-prob", "hidden", "embedding")  # the outputs in the loss

STATES = [
    {
        "prompt": "Goal: Grow cow\nYou see: carrot seed, baby cow, door\nYou are standing on: carrot seed\n"
        "Inventory (1/2): water\nAction:",
        "candidates": [" Grasp", " Go to carrot seed", " Go to baby cow", " Go to door", " Release water"],
    },
    {
        "prompt": "Goal: Grow cow\nYou see: \nYou are standing on: nothing\nInventory (1/2): baby cow\nAction:",
        "candidates": [" Grasp", " Release baby cow"],
    },
    {
        "prompt": "Goal: Grasp bobcat\nYou see: baby bobcat, baby bobcat, baby panthera, bookshelf\n"
        "You are standing on: nothing\nInventory (0/2): empty\nAction:",
        "candidates": [" Go to baby bobcat", " Go to baby bobcat", " Go to baby", " Go to bookshelf"],
    },
]

WORDS = """Goal: Grasp Grow You see: are standing on: nothing Inventory empty Action: Go to Release seed baby water
door chair desk sofa bookshelf bed lamp table cupboard carrot potato berry onion tomato cucumber spinach broccoli
lettuce cow elephant bison deer sheep giraffe goat horse rabbit lion jackal bobcat panthera coyote wolf leopard hyena
tiger"""

T5 = {"model_type": "t5", "d_model": 32, "d_kv": 8, "num_heads": 3, "d_ff": 48, "decoder_start_token_id": 0}
LLAMA = {
    "model_type": "llama",
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_attention_heads": 4,
    "num_hidden_layers": 2,
}
HALF = {"dtype": torch.bfloat16}
STRETCH = {"factor": 4.0, "original_max_position_embeddings": 64}

# name: (config.json as older transformers wrote it, tokenizer, arguments of save_model)
TINY = {
    "t5": (
        T5
        | {"num_layers": 2, "num_decoder_layers": 3, "feed_forward_proj": "gated-gelu", "tie_word_embeddings": False},
        "metaspace",
        {},
    ),
    "t5-relu-tied-sharded": (
        T5 | {"num_layers": 2, "relative_attention_num_buckets": 8, "relative_attention_max_distance": 20},
        "metaspace",
        {"sharded": True, "resave_config": True},
    ),
    "llama": (LLAMA | {"num_key_value_heads": 2, "tie_word_embeddings": True, "rope_theta": 1000.0}, "bytes", {}),
    "llama3-rope-biases-bf16": (
        LLAMA
        | {"num_key_value_heads": 1, "head_dim": 16, "attention_bias": True, "mlp_bias": True, "rms_norm_eps": 0.1}
        | {"rope_scaling": {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0, **STRETCH}},
        "sentencepiece",
        {"dtype": torch.bfloat16},
    ),
    "llama-linear-rope-f16": (
        LLAMA | {"hidden_act": "gelu", "rope_scaling": {"type": "linear", "factor": 4.0}},
        "bytes",
        {"dtype": torch.float16},
    ),
    "qwen2-yarn-sharded": (
        LLAMA
        | {"model_type": "qwen2", "num_key_value_heads": 2, "max_position_embeddings": 256}
        | {"rope_theta": 100.0, "rope_scaling": {"type": "yarn", **STRETCH}},
        "bytes",
        {"dtype": torch.bfloat16, "sharded": True, "resave_config": True},
    ),
    "qwen3": (
        LLAMA | {"model_type": "qwen3", "num_key_value_heads": 2, "head_dim": 16, "tie_word_embeddings": True},
        "bytes",
        {"dtype": torch.bfloat16, "resave_config": True},
    ),
    "gemma3": (
        LLAMA
        | {"model_type": "gemma3_text", "num_hidden_layers": 3, "num_key_value_heads": 1, "head_dim": 16}
        | {"sliding_window": 7, "sliding_window_pattern": 2, "query_pre_attn_scalar": 24, "rope_local_base_freq": 50.0}
        | {"rope_theta": 1000.0, "rope_scaling": {"rope_type": "linear", "factor": 4.0}},
        "sentencepiece",
        {"dtype": torch.bfloat16},
    ),
    "mistral": (LLAMA | {"model_type": "mistral", "num_key_value_heads": 2, "sliding_window": 9}, "bytes", HALF),
    "smollm3": (
        LLAMA | {"model_type": "smollm3", "num_key_value_heads": 2, "no_rope_layers": [1, 0], "pad_token_id": 0},
        "bytes",
        HALF,
    ),
    "mt5": (T5 | {"model_type": "mt5", "num_layers": 2, "tie_word_embeddings": False}, "metaspace", {}),
}
REAL = ("google/flan-t5-small", "google/flan-t5-base", "HuggingFaceTB/SmolLM2-135M-Instruct")


def noise(name: str, shape: tuple[int, ...]) -> torch.Tensor:
    """Normal values that depend only on the name, so that the tests can draw them again and need not store them."""
    return torch.tensor(np.random.RandomState(zlib.crc32(name.encode())).standard_normal(shape), dtype=torch.float32)


def train_tokenizer(style: str) -> tokenizers.Tokenizer:
    """A tokenizer for Little-Zoo's words and any other ASCII, cut as T5's, SmolLM2's or Llama 2's is."""
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(unk_token="<unk>"))
    if style == "bytes":
        tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    elif style == "metaspace":
        tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
            [pre_tokenizers.WhitespaceSplit(), pre_tokenizers.Metaspace()]
        )
        tokenizer.post_processor = processors.TemplateProcessing("$A </s>", special_tokens=[("</s>", 1)])
    else:
        tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
        tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 3)])
    words = [f" {word}" if style == "bytes" else word for word in WORDS.split()]
    words += ["Goal", "You", "Inventory", "Action", "(0/2):", "(1/2):", "(2/2):"]
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=320,
        special_tokens=["<pad>", "</s>", "<unk>", "<s>"],
        initial_alphabet=[
            *string.ascii_letters,
            *string.digits,
            *string.punctuation,
            "Ċ" if style == "bytes" else "\n",
        ],
        show_progress=False,
    )
    tokenizer.train_from_iterator(words, trainer)
    return tokenizer


def save_model(
    folder: Path,
    config: dict,
    *,
    dtype: torch.dtype = torch.float32,
    sharded: bool = False,
    resave_config: bool = False,
) -> None:
    """A model with every weight random, norms and biases too, so that none can be misplaced unseen."""
    (folder / "config.json").write_text(json.dumps(config))
    parsed = transformers.AutoConfig.from_pretrained(folder)
    auto = transformers.AutoModelForSeq2SeqLM if parsed.is_encoder_decoder else transformers.AutoModelForCausalLM
    model = auto.from_config(parsed)
    if config.get("tie_word_embeddings") is False:
        model.lm_head.weight = torch.nn.Parameter(torch.empty_like(model.lm_head.weight))
    for name, weight in model.named_parameters():
        values = noise(name, weight.shape)
        if "norm" in name:
            weight.data = 1 + 0.2 * values
        elif "relative_attention_bias" in name or "shared" in name:
            weight.data = values
        else:  # T5 keeps the scaling of attention in its queries
            weight.data = values * weight.shape[-1] ** -0.5 * (0.35 if name.endswith(".q.weight") else 1)
    model.to(dtype).save_pretrained(folder, max_shard_size="50KB" if sharded else "1GB")
    (folder / "generation_config.json").unlink()
    if not resave_config:
        (folder / "config.json").write_text(json.dumps(config, indent=2) + "\n")


def adapted_model(model_name: str) -> tuple[torch.nn.Module, dict[str, torch.Tensor]]:
    """The model under random adapters, and those by name."""
    model = load_model(model_name)
    targets = ["q", "v"] if model.config.is_encoder_decoder else ["q_proj", "v_proj"]
    model = get_peft_model(model, LoraConfig(r=RANK, lora_alpha=ALPHA, target_modules=targets)).eval()
    lora = {key.replace(".default", ""): weight for key, weight in model.named_parameters() if weight.requires_grad}
    for key, weight in lora.items():
        weight.data = noise(key, weight.shape) * 0.2 * max(weight.shape) ** -0.5
    return model, lora


def save_expected(name: str, model_name: str, tokenizer: tokenizers.Tokenizer) -> None:
    """Outputs under random adapters, and the adapters' gradient for a random weighting of those outputs."""
    model, lora = adapted_model(model_name)
    prompts = [tokenizer.encode(state["prompt"]).ids for state in STATES]
    # A candidate's tokens are whatever it adds to the whole text.
    candidates, outputs = [], []
    for state, prompt in zip(STATES, prompts, strict=True):
        start = len(tokenizer.encode(state["prompt"], add_special_tokens=False))
        for text in state["candidates"]:
            candidates.append(tokenizer.encode(state["prompt"] + text, add_special_tokens=False).ids[start:])
            outputs.append(read(model, prompt, candidates[-1]))
    expected = {key: torch.stack([output[key] for output in outputs]) for key in outputs[0]}
    expected["embedding"] = expected["embedding"][np.cumsum([len(state["candidates"]) for state in STATES]) - 1]
    sum((expected[key] * noise(key, expected[key].shape)).sum() for key in WEIGHTED).backward()

    arrays = {key: value.detach().numpy() for key, value in expected.items()}
    arrays["gradients"] = np.stack(
        [
            lora[key].grad.numpy().ravel()[np.linspace(0, lora[key].numel() - 1, GRADIENT_SAMPLES).astype(int)]
            for key in sorted(lora)
        ]
    )
    for key, rows in (("prompts", prompts), ("candidates", candidates)):
        arrays[key] = np.array([row + [-1] * (max(map(len, rows)) - len(row)) for row in rows], np.int32)
    save_file(arrays, FIXTURES / "expected" / f"{name}.safetensors")


def main() -> None:
    (FIXTURES / "expected").mkdir(parents=True, exist_ok=True)
    (FIXTURES / "expected" / "states.json").write_text(json.dumps(STATES, indent=2) + "\n")
    for name in sys.argv[1:] or [*TINY, *REAL]:
        if name in REAL:
            tokenizer = transformers.AutoTokenizer.from_pretrained(name).backend_tokenizer
            save_expected(name.split("/")[1], name, tokenizer)
            continue
        config, style, options = TINY[name]
        folder = FIXTURES / "tiny" / name
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir(parents=True)
        tokenizer = train_tokenizer(style)
        tokenizer.save(str(folder / "tokenizer.json"), pretty=False)
        save_model(folder, config | {"vocab_size": tokenizer.get_vocab_size()}, **options)
        save_expected(name, str(folder), tokenizer)


if __name__ == "__main__":
    main()
