"""GRPO on random lakes as one would write it with transformers and PEFT, for `magellax bench multi-turn`.

The episodes of an update are played as one batch, with a key-value cache, and those that end leave it.
"""

import argparse
import json
import random
import time

import torch
from peft import LoraConfig, get_peft_model
from reference import load_model
from transformers import DynamicCache, PreTrainedTokenizerFast

MOVES = {"Left": (0, -1), "Down": (1, 0), "Right": (0, 1), "Up": (-1, 0)}
CHOOSE = f"Reply with one of these actions: {', '.join(MOVES)}.\n"
AT_ONCE = 8  # episodes in a gradient pass


class Episode:
    def __init__(self, lake: str) -> None:
        self.cells = list(lake.replace(" ", "").replace("P", "F"))
        self.at, self.reward = lake.replace(" ", "").index("P"), 0.0
        self.tokens: list[int] = []
        self.moves: list[tuple[int, int]] = []  # the place of the token before each, and its number

    def message(self) -> str:
        cells = "".join("P" if cell == self.at else symbol for cell, symbol in enumerate(self.cells))
        return CHOOSE + "\n".join(cells[start : start + 4] for start in range(0, 16, 4))

    def step(self, move: int) -> bool:
        down, right = list(MOVES.values())[move]
        self.at = 4 * min(max(self.at // 4 + down, 0), 3) + min(max(self.at % 4 + right, 0), 3)
        self.reward = float(self.cells[self.at] == "G")
        return self.cells[self.at] in "GH"


def left_padded(rows: list[list[int]], device: torch.device) -> tuple[torch.Tensor, torch.Tensor]:
    tokens = torch.tensor([[-1] * (max(map(len, rows)) - len(row)) + row for row in rows], device=device)
    return tokens.clamp(min=0), (tokens >= 0).long()


@torch.no_grad()
def play(model, tokenizer, episodes: list[Episode], preamble: str, turns: int, moves: torch.Tensor) -> None:
    def template(*contents: str) -> str:
        chat = [{"role": ("user", "assistant")[n % 2], "content": text} for n, text in enumerate(contents)]
        return tokenizer.apply_chat_template(chat, add_generation_prompt=True, tokenize=False)

    cache, mask = DynamicCache(), torch.zeros(len(episodes), 0, dtype=torch.long, device=model.device)
    texts = [template(preamble + episode.message()) for episode in episodes]
    for _ in range(turns):
        new = tokenizer(texts, add_special_tokens=False).input_ids
        tokens, own = left_padded(new, model.device)
        mask = torch.cat([mask, own], dim=1)
        positions = (mask.cumsum(1) - 1).clamp(min=0)[:, -tokens.shape[1] :]
        output = model(tokens, attention_mask=mask, position_ids=positions, past_key_values=cache, logits_to_keep=1)
        chosen = torch.multinomial(output.logits[:, -1, moves].float().softmax(-1), 1)[:, 0].tolist()
        going, texts = [], []
        for number, (episode, read, move) in enumerate(zip(episodes, new, chosen, strict=True)):
            episode.tokens += read
            episode.moves.append((len(episode.tokens) - 1, move))
            if not episode.step(move):
                going.append(number)
                texts.append(template("", list(MOVES)[move], episode.message()).removeprefix(template("")))
        if not going:
            return
        cache.batch_select_indices(torch.tensor(going, device=model.device))
        episodes, mask = [episodes[number] for number in going], mask[going]


def learn(model, optimizer, episodes: list[Episode], group: int, moves: torch.Tensor) -> None:
    rewards = torch.tensor([episode.reward for episode in episodes]).view(-1, group)
    advantages = ((rewards - rewards.mean(1, keepdim=True)) / (rewards.std(1, keepdim=True) + 1e-4)).ravel().tolist()
    taught = [pair for pair in zip(episodes, advantages, strict=True) if pair[1]]
    for start in range(0, len(taught), AT_ONCE):
        some = taught[start : start + AT_ONCE]
        longest = max(len(episode.tokens) for episode, _ in some)
        tokens = [episode.tokens + [0] * (longest - len(episode.tokens)) for episode, _ in some]
        found = model(torch.tensor(tokens, device=model.device), use_cache=False).logits[..., moves].float()
        found = found.log_softmax(-1)
        loss = -sum(gain * found[row, at, move] for row, (one, gain) in enumerate(some) for at, move in one.moves)
        (loss / sum(len(episode.moves) for episode in episodes)).backward()
    torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    optimizer.zero_grad()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("game", type=json.loads, help='{"maps": [...], "preamble": "..."}')
    for flag in ("--goals", "--group", "--turns", "--updates"):
        parser.add_argument(flag, type=int, required=True)
    args, draw = parser.parse_args(), random.Random(0)
    tokenizer, model = PreTrainedTokenizerFast.from_pretrained(args.model), load_model(args.model, attention="sdpa")
    model = model.to("cuda", torch.bfloat16) if torch.cuda.is_available() else model
    model = get_peft_model(model, LoraConfig(r=16, lora_alpha=32, target_modules=["q_proj", "v_proj"]))
    optimizer = torch.optim.AdamW([weight for weight in model.parameters() if weight.requires_grad], 1e-4)
    moves = torch.tensor([token for (token,) in tokenizer(list(MOVES), add_special_tokens=False).input_ids])
    ends = []
    for _ in range(1 + args.updates):
        episodes = [Episode(lake) for lake in draw.choices(args.game["maps"], k=args.goals) for _ in range(args.group)]
        play(model, tokenizer, episodes, args.game["preamble"], args.turns, moves.to(model.device))
        learn(model, optimizer, episodes, args.group, moves.to(model.device))
        if torch.cuda.is_available():
            torch.cuda.synchronize()
        ends.append(time.perf_counter())
    print(json.dumps({"value": args.updates * args.goals * args.group / (ends[-1] - ends[0])}))


if __name__ == "__main__":
    main()
