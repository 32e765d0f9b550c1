"""Time transformers + PEFT on the passes of the MAGELLAN paper, and print one JSON object.

    python peers/torch_peer.py score google/flan-t5-small states.json
    python peers/torch_peer.py cycle google/flan-t5-small states.json

states.json is a list of {"prompt": text, "candidates": [text, ...]}. A prompt ends without a space, and each candidate
starts with one. Tokenizing is not timed. `score` is in states a second. `cycle` is in environment steps a second, for
64 steps, a SAC update and a competence update of 256 each, and 1/32 of a refresh over 25,000 goals; each kind of pass
is timed on the given states and scaled up.
"""

import argparse
import json
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import peft
import torch
import transformers
from torch import nn

ENV_STEPS, UPDATE, REFRESHED_GOALS = 64, 256, 25_000 / 32

# The states that go through each kind of pass in one cycle.
CYCLE = {
    "score": ENV_STEPS + UPDATE,  # acting, and the policy at the next states
    "all_q": 2 * UPDATE,  # the target critic at the next states, and the critic in the actor's loss
    "critic_update": UPDATE,
    "actor_update": UPDATE,
    "competence_update": UPDATE,
    "competence": 2 * REFRESHED_GOALS,  # under the newest and the oldest weights
}


class Texts(NamedTuple):
    ids: torch.Tensor  # [texts, tokens], padded on the right to the longest
    mask: torch.Tensor


class Batch(NamedTuple):
    prompts: Texts
    candidates: Texts  # only the real ones, of all states in turn
    pairs: Texts  # each candidate after its prompt, for the critic
    taken: Texts  # one pair for each state
    state: torch.Tensor  # [candidates]: whose candidate it is
    column: torch.Tensor  # [candidates]: its place in its state's list


def tokenize(tokenizer: transformers.PreTrainedTokenizerBase, states: list[dict], device: torch.device) -> Batch:
    def texts(strings: list[str], *, framed: bool = True) -> Texts:
        rows = [torch.tensor(row) for row in tokenizer(strings, add_special_tokens=framed)["input_ids"]]
        ids = nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_value=-1).to(device)
        return Texts(ids.clamp(min=0), (ids >= 0).long())

    listed = [(i, j, text) for i, state in enumerate(states) for j, text in enumerate(state["candidates"])]
    return Batch(
        prompts=texts([state["prompt"] for state in states]),
        candidates=texts([text for _, _, text in listed], framed=False),
        pairs=texts([states[i]["prompt"] + text for i, _, text in listed]),
        taken=texts([s["prompt"] + s["candidates"][i % len(s["candidates"])] for i, s in enumerate(states)]),
        state=torch.tensor([i for i, _, _ in listed], device=device),
        column=torch.tensor([j for _, j, _ in listed], device=device),
    )


class Agent:
    """A frozen model with LoRA, and the paper's heads. Each set of adapters costs the same, so one stands for all."""

    def __init__(self, name: str, device: torch.device, dtype: torch.dtype, *, random_weights: bool) -> None:
        config = transformers.AutoConfig.from_pretrained(name)
        self.seq2seq = config.is_encoder_decoder
        auto = transformers.AutoModelForSeq2SeqLM if self.seq2seq else transformers.AutoModelForCausalLM
        model = auto.from_config(config, dtype=dtype) if random_weights else auto.from_pretrained(name, dtype=dtype)
        lora = peft.LoraConfig(r=16, lora_alpha=32, target_modules=["q", "v"] if self.seq2seq else ["q_proj", "v_proj"])
        self.model = peft.get_peft_model(model, lora).get_base_model().to(device).eval()
        width = config.hidden_size
        self.critic = nn.Sequential(
            nn.Linear(width, 1024), nn.ReLU(), nn.Linear(1024, 1024), nn.ReLU(), nn.Linear(1024, 1)
        ).to(device)
        self.estimator = nn.Sequential(nn.Linear(width, 128), nn.Tanh(), nn.Linear(128, 1)).to(device)

    def score(self, batch: Batch) -> torch.Tensor:
        """[candidates]: summed raw logits. Each prompt is read once, whatever its number of candidates."""
        logits = self._seq2seq_logits(batch) if self.seq2seq else self._causal_logits(batch)
        ids, mask = batch.candidates
        return (logits.gather(-1, ids[..., None])[..., 0].float() * mask).sum(-1)

    def embed(self, texts: Texts) -> torch.Tensor:
        """[texts, width], with no pass through the vocabulary."""
        if not self.seq2seq:
            states = self.model.model(texts.ids, texts.mask, use_cache=False).last_hidden_state
            return states[torch.arange(len(states)), texts.mask.sum(-1) - 1].float()
        memory = self.model.encoder(texts.ids, texts.mask).last_hidden_state
        start = torch.full_like(texts.ids[:, :1], self.model.config.decoder_start_token_id)
        output = self.model.decoder(
            start, encoder_hidden_states=memory, encoder_attention_mask=texts.mask, use_cache=False
        )
        return output.last_hidden_state[:, 0].float()

    def _seq2seq_logits(self, batch: Batch) -> torch.Tensor:
        memory = self.model.encoder(*batch.prompts).last_hidden_state
        return self.model(
            encoder_outputs=(memory[batch.state],),
            attention_mask=batch.prompts.mask[batch.state],
            decoder_input_ids=self.model.prepare_decoder_input_ids_from_labels(batch.candidates.ids),
            use_cache=False,
        ).logits

    def _causal_logits(self, batch: Batch) -> torch.Tensor:
        ids, mask = batch.prompts
        lengths = mask.sum(-1)
        prompt = self.model.model(ids, mask, use_cache=True)
        first = self.model.lm_head(prompt.last_hidden_state[torch.arange(len(ids)), lengths - 1])[batch.state, None]
        fed, fed_mask = (x[:, :-1] for x in batch.candidates)  # the last token predicts nothing that is scored
        if fed.shape[1] == 0:
            return first
        prompt.past_key_values.batch_select_indices(batch.state)
        rest = self.model(
            fed,
            attention_mask=torch.cat([mask[batch.state], fed_mask], dim=1),
            position_ids=lengths[batch.state, None] + torch.arange(fed.shape[1], device=fed.device),
            past_key_values=prompt.past_key_values,
        ).logits
        return torch.cat([first, rest], dim=1)


def build_passes(agent: Agent) -> dict[str, Callable[[Batch], object]]:
    """Each kind of pass in `CYCLE`. Targets are constants, as their values do not change the time."""
    adapters = [weight for weight in agent.model.parameters() if weight.requires_grad]

    def update(loss: Callable[[Batch], torch.Tensor], *heads: nn.Module) -> Callable[[Batch], None]:
        optimizer = torch.optim.Adam([*adapters, *nn.ModuleList(heads).parameters()], lr=1e-4, fused=True)

        def step(batch: Batch) -> None:
            optimizer.zero_grad()
            loss(batch).backward()
            optimizer.step()

        return step

    def critic_loss(batch: Batch) -> torch.Tensor:
        with torch.no_grad():  # as in the preset `paper`, this loss trains only the head
            hidden = agent.embed(batch.taken)
        return (agent.critic(hidden) - 1).square().mean()

    def actor_loss(batch: Batch) -> torch.Tensor:
        scores = agent.score(batch)
        table = scores.new_full((len(batch.prompts.ids), int(batch.column.max()) + 1), -1e9)
        log_policy = table.index_put((batch.state, batch.column), scores).log_softmax(-1)[batch.state, batch.column]
        return (log_policy.exp() * (0.05 * log_policy - (batch.column == 0).float())).sum() / len(table)

    def competence(batch: Batch) -> torch.Tensor:
        return agent.estimator(agent.embed(batch.prompts))

    return {
        "score": torch.inference_mode()(agent.score),
        "all_q": torch.inference_mode()(lambda batch: agent.critic(agent.embed(batch.pairs))),
        "critic_update": update(critic_loss, agent.critic),
        "actor_update": update(actor_loss),
        "competence_update": update(lambda batch: nn.functional.softplus(competence(batch)).mean(), agent.estimator),
        "competence": torch.inference_mode()(competence),
    }


def seconds_per_state(run: Callable[[Batch], object], batches: list[Batch], repeats: int, clock: Callable) -> float:
    """The best of `repeats` rounds over all batches, after one batch to warm up."""

    def timed(batches: list[Batch]) -> float:
        start = clock()
        for batch in batches:
            run(batch)
        if torch.cuda.is_available():
            torch.cuda.synchronize()
        return clock() - start

    timed(batches[:1])
    return min(timed(batches) for _ in range(repeats)) / sum(len(batch.prompts.ids) for batch in batches)


def main() -> None:
    gpu = torch.cuda.is_available()
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("benchmark", choices=["score", "cycle"])
    parser.add_argument("model", help="a Hugging Face id or a folder")
    parser.add_argument("states", type=Path)
    parser.add_argument("--batch", type=int, default=256 if gpu else 32, help="states in a pass (%(default)s)")
    parser.add_argument("--repeats", type=int, default=5 if gpu else 1, help="rounds over the states (%(default)s)")
    parser.add_argument("--random-weights", action="store_true", help="read only the config and the tokenizer")
    parser.add_argument("--cpu-time", action="store_true", help="count this process's CPU time, on a busy machine")
    args = parser.parse_args()
    states = json.loads(args.states.read_text(encoding="utf-8"))
    if not states or args.batch < 1 or args.repeats < 1:
        parser.error("there must be at least one state, and --batch and --repeats must be at least 1")

    torch.manual_seed(0)
    device, dtype = (torch.device("cuda"), torch.bfloat16) if gpu else (torch.device("cpu"), torch.float32)
    agent = Agent(args.model, device, dtype, random_weights=args.random_weights)
    tokenizer = transformers.AutoTokenizer.from_pretrained(args.model)
    batches = [tokenize(tokenizer, states[i : i + args.batch], device) for i in range(0, len(states), args.batch)]
    passes, clock = build_passes(agent), time.process_time if args.cpu_time else time.perf_counter
    with torch.inference_mode():  # before any update, so that a caller can check that both sides do the same work
        first_scores = agent.score(batches[0])[batches[0].state == 0].tolist()

    kinds = CYCLE if args.benchmark == "cycle" else ["score"]
    seconds = {kind: seconds_per_state(passes[kind], batches, args.repeats, clock) for kind in kinds}
    if args.benchmark == "score":
        result = {"value": 1 / seconds["score"], "unit": "states/s"}
    else:
        cycle = sum(count * seconds[kind] for kind, count in CYCLE.items())
        result = {"value": ENV_STEPS / cycle, "unit": "env steps/s", "cycle_seconds": cycle, "states_per_cycle": CYCLE}
    setup = {
        "device": torch.cuda.get_device_name() if gpu else f"cpu, {torch.get_num_threads()} threads",
        "dtype": str(dtype).removeprefix("torch."),
        "batch": min(args.batch, len(states)),
        "versions": {module.__name__: module.__version__ for module in (torch, transformers, peft)},
    }
    print(json.dumps(result | {"seconds_per_state": seconds, "first_scores": first_scores} | setup))


if __name__ == "__main__":
    main()
