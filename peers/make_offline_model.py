"""Write experiments/bench/flan-t5-base/: Flan-T5-base's config, and the part of its tokenizer that Little-Zoo uses.

    python peers/make_offline_model.py

Run it in magellax's own environment. The benchmarks then time that model's shapes on its own tokens, with no download.
Both files derive from google/flan-t5-base (Apache-2.0).
"""

import json
from pathlib import Path

from huggingface_hub import hf_hub_download
from tokenizers import Regex, Tokenizer, models, normalizers

from magellax.envs import LittleZoo

MODEL, OUT = "google/flan-t5-base", Path(__file__).parents[1] / "experiments" / "bench" / "flan-t5-base"
SPECIAL = ["<pad>", "</s>", "<unk>"]  # they keep their ids, and the other pieces are numbered anew


def main() -> None:
    config = json.loads(Path(hf_hub_download(MODEL, "config.json")).read_bytes())
    del config["task_specific_params"]
    whole = Tokenizer.from_file(hf_hub_download(MODEL, "tokenizer.json"))
    used = {piece for phrase in ("a", *LittleZoo().phrases) for piece in whole.encode(phrase).tokens}
    stored = json.loads(whole.to_str())
    pieces = [(piece, score) for piece, score in stored["model"]["vocab"] if piece in used or piece in SPECIAL]

    part = Tokenizer(models.Unigram(pieces, unk_id=SPECIAL.index("<unk>")))
    part.normalizer = normalizers.Replace(Regex(r"\s+"), " ")
    part.pre_tokenizer, part.post_processor = whole.pre_tokenizer, whole.post_processor
    OUT.mkdir(exist_ok=True)
    (OUT / "config.json").write_text(json.dumps(config, indent=2) + "\n")
    (OUT / "tokenizer_config.json").write_text(json.dumps({"tokenizer_class": "PreTrainedTokenizerFast"}) + "\n")
    part.save(str(OUT / "tokenizer.json"), pretty=False)


if __name__ == "__main__":
    main()
