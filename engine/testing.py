"""The contracts of a curriculum, a collector, a learner and a backbone, as checks that you can run on your own.

Each raises an AssertionError that names the clause broken. Only the backbone's check compiles a language model.
"""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from magellax.engine.agent import Agent, AgentSettings, Network
from magellax.engine.batching import Batching, make_mesh
from magellax.engine.collectors.base import REQUIRED, assert_experience
from magellax.engine.curricula import Context, Curriculum, Distribution, Draws, Episodes, GoalTools, Labels
from magellax.engine.learners import Learner
from magellax.engine.rollout import Rollout, RolloutSettings, pick
from magellax.engine.state import Engine
from magellax.engine.step import state_without_losses
from magellax.envs import GoalList, GoalProduct, GoalSpace, Outcome, Text
from magellax.models import PAD, Backbone, Cost, Lexicon, Scored
from magellax.models.backbone import Weights

__all__ = ["TableBackbone", "check_backbone", "check_collector", "check_curriculum", "check_learner", "probabilities"]

_CAPACITY, _DRAWS, _ROUNDS = 16, 4096, 6
_LABELS = Labels(("impossible", "easy", "hard", "absent"), lambda rows: rows[:, 0] % 3, (("easy", "hard"),))
_CHAIN = ("", "zero", "one", "two", "three", "four", " on", " off")
_LAST_ROOM, _PRIZE = 4, 0.8

# These programs run for milliseconds, so optimizing their machine code would cost far more than it saves.
_jit = functools.partial(jax.jit, compiler_options={"xla_backend_optimization_level": 0})


@dataclass(frozen=True)
class TableBackbone:
    """The smallest backbone, and its own tokenizer: a table with an entry for each prompt word and candidate word."""

    words: tuple[str, ...]
    width: int = 8
    prefix: tuple[int, ...] = ()
    suffix: tuple[int, ...] = ()

    @classmethod
    def load(cls, phrases: Sequence[str]) -> tuple["TableBackbone", Weights]:
        backbone = cls(tuple(dict.fromkeys(" ".join(phrases).split())))
        shape = (len(backbone.words), len(backbone.words), backbone.width)
        return backbone, 0.3 * np.random.default_rng(0).standard_normal(shape, np.float32)

    @property
    def tokenizer(self) -> "TableBackbone":
        return self

    def encode(self, text: str) -> list[int]:
        return [self.words.index(word) for word in text.split()]

    def init_adapters(self, frozen: Weights, key: jax.Array) -> Weights:
        return {"hidden": jnp.zeros(frozen.shape), "score": jnp.zeros(frozen.shape[:2])}

    def score(self, frozen: Weights, adapters: Weights, prompt: jax.Array, candidates: jax.Array) -> Scored:
        pairs = self._counts(prompt)[:, None, :, None] * self._counts(candidates)[:, :, None]
        return Scored(jnp.tensordot(pairs, adapters["score"]), jnp.tensordot(pairs, frozen + adapters["hidden"]))

    def embed(self, frozen: Weights, adapters: Weights, prompt: jax.Array) -> jax.Array:
        return self._counts(prompt) @ (frozen + adapters["hidden"])[:, 0]

    def cost(self, prompt_tokens: int, candidates: int, candidate_tokens: int) -> Cost:
        words = len(self.words)
        flops = 2 * (candidates * words**2 * (self.width + 1) if candidates else words * self.width)
        return Cost(flops, flops, 4 * max(candidates * words, 1) * words)

    def _counts(self, tokens: jax.Array) -> jax.Array:
        return jax.nn.one_hot(tokens, len(self.words)).sum(axis=-2)


def probabilities(distribution: Distribution, goals: GoalSpace) -> np.ndarray:
    """float64[capacity]: each goal's chance of being drawn."""
    index, probability, _, uniform = jax.device_get(distribution)
    size = int(goals.size)
    return np.bincount(index, probability, goals.capacity) + (np.arange(goals.capacity) < size) * uniform / size


def check_curriculum(curriculum: Curriculum) -> None:
    """Drive it on a short list of goals with spare room, under a made-up estimator and made-up outcomes."""
    _require(isinstance(curriculum, Curriculum), "a curriculum must be a subclass of Curriculum")
    played: list[int] = []
    uses_labels = curriculum.expert_knowledge

    def tokens(rows: jax.Array) -> jax.Array:
        return jnp.stack([rows[:, 0] % 3, jnp.where(rows[:, 0] % 2, 3 + rows[:, 0], PAD)], axis=1)

    def context(goals: GoalSpace, number: Any, skill: Any, labelled: bool = uses_labels) -> Context:
        def predict(rows: jax.Array, old: jax.Array | bool) -> jax.Array:
            return skill * (rows[:, 0] % 3 > 0) * ((rows[:, 0] + 3 * (number - old)) % 10) / 10

        def play(rows: jax.Array, key: jax.Array) -> jax.Array:
            jax.debug.callback(lambda: played.append(len(rows)))
            return jax.random.bernoulli(key, predict(rows, False))

        tools = GoalTools(
            describe=lambda rows, old: (predict(rows, old), jax.nn.one_hot(rows[:, 0] % 3, 3)),
            matches=lambda rows, descriptions: rows[:, 0] % 5 == 4,
            mutate=None,
        )
        return Context(
            goals=goals,
            updates=200 * number,
            refresh_due=number % 3 != 2,
            queue_length=3,
            predict=predict,
            play=play,
            labels=_LABELS if labelled else None,
            tools=tools if curriculum.regulates else None,
            value=lambda rows: 0.5 * predict(rows, False),
            tokens=tokens,
        )

    def one_round(state: Any, seen: Context, key: jax.Array) -> tuple[Any, Distribution, Draws, jax.Array]:
        draws = curriculum.draw(state, seen, key, _DRAWS)
        chance, luck = seen.predict(seen.goals.at(draws.index), False), jnp.arange(_DRAWS) * 0.618034 % 1
        advantage = chance * luck if curriculum.reads_advantage else None
        ended, won = jnp.arange(_DRAWS) % 3 == 0, luck < chance
        reward, news = jnp.float32(ended & won), tokens(seen.goals.at(draws.index))
        episodes = Episodes(ended, draws.index, draws.competence, won, advantage, reward, draws.source, news)
        after = curriculum.refresh(curriculum.observe(state, seen, episodes), seen, jax.random.fold_in(key, 99))
        # One goal of the space, and one from outside it.
        believed = curriculum.competence(after, seen, jnp.array([[1], [100]]), jnp.array([1, -1]))
        return after, curriculum.distribution(state, seen), draws, believed

    def listed(first: int, size: int) -> GoalList:
        return GoalList.of(np.arange(first, first + size)[:, None], _CAPACITY)

    def trace(goals: GoalSpace, labelled: bool) -> tuple[Any, Any]:
        def once(goals: GoalSpace) -> tuple[Any, Any]:
            seen = context(goals, jnp.int32(0), 1.0, labelled)
            state = curriculum.init(seen, key)
            return state, one_round(state, seen, key)[0]

        return jax.eval_shape(once, goals)

    goals, key = listed(0, 12), jax.random.key(0)
    curriculum.check(goals)
    try:
        first, second = trace(goals, uses_labels)
    except Exception as error:
        trace(goals, True)  # any other fault raises again here
        raise AssertionError("only a curriculum that sets expert_knowledge = True may read the labels") from error
    _require(_types(first) == _types(second), "a step must keep the structure, shapes and dtypes of the state")

    run = _jit(lambda state, goals, number, skill, key: one_round(state, context(goals, number, skill), key))
    start = _jit(lambda goals: curriculum.init(context(goals, jnp.int32(0), 0.0), key))
    change = _jit(lambda state, goals, kept: curriculum.goals_changed(state, context(goals, 9, 1.0), kept, key))

    def rounds(state: Any, goals: GoalList, skill: float, when: str) -> Any:
        for number in range(_ROUNDS):
            state, distribution, draws, believed = run(state, goals, number, skill, jax.random.key(number))
            _check_draws(distribution, draws, goals, when)
            _require(believed.shape == (2,) and _are_chances(believed), f"competence must be from 0 to 1 {when}")
        return state

    state = rounds(start(goals), goals, 1.0, "in training")
    jax.effects_barrier()
    cost = int(curriculum.evaluation_episodes(state))
    # Shapes are fixed, so the spare room may be played too. That is not the method's cost.
    _require(sum(played) * 12 / _CAPACITY <= cost <= sum(played), "evaluation_episodes must count the episodes played")
    _check_checkpoint(state)
    rounds(start(goals), goals, 0.0, "when every score is 0")
    for new, kept, when in [(listed(0, 14), 12, "after goals are added"), (listed(20, 5), 0, "on fewer, new goals")]:
        changed = change(state, new, kept)
        _require(_types(changed) == _types(state), "goals_changed must keep the shapes and dtypes of the state")
        _require(int(curriculum.evaluation_episodes(changed)) >= cost, "goals_changed must keep the cost so far")
        rounds(changed, new, 1.0, when)

    huge = GoalProduct((20_000_000,))
    try:
        curriculum.check(huge)
    except ValueError:
        return
    largest = max((leaf.size for leaf in jax.tree.leaves(trace(huge, uses_labels)[0])), default=0)
    _require(largest < huge.capacity, "check must refuse a goal space too large for a record of every goal")


def _check_draws(distribution: Distribution, draws: Draws, goals: GoalList, when: str) -> None:
    index, size = np.asarray(draws.index), int(goals.size)
    _require(
        [(x.shape, x.dtype) for x in draws[:2]] == [((_DRAWS,), np.int32), ((_DRAWS,), np.float32)],
        "draw must return the count asked of int32 indices and float32 competences",
    )
    _require(_are_chances(*distribution[1:], draws.competence), f"probabilities must be from 0 to 1 {when}")
    chance = probabilities(distribution, goals)
    _require(abs(chance.sum() - 1) < 1e-4, f"probabilities must sum to 1 {when}, but sum to {chance.sum():.4f}")
    inside = not chance[size:].any() and index.min() >= 0 and index.max() < size
    _require(inside, f"the spare room of a goal list must never be drawn {when}")
    gap = np.abs(np.bincount(index, minlength=_CAPACITY) - _DRAWS * chance)
    allowed = 5 * np.sqrt(_DRAWS * chance) + 2 * (chance > 0)  # five standard deviations
    _require((gap <= allowed).all(), f"the draws must follow the probabilities {when}")


def check_collector(engine: Engine, goals: GoalSpace) -> None:
    """Trace the engine's collector, and compare what it yields with its `spec`. Nothing is compiled."""
    collector, key = engine.collector, jax.random.key(0)
    _require(all(hasattr(collector, name) for name in REQUIRED), f"a collector must have {', '.join(REQUIRED)}")

    def trace(engine: Engine, goals: GoalSpace) -> tuple[Any, ...]:
        state = state_without_losses(engine, goals, jnp.uint32(0))
        actor = engine.actor(state.policy, state.estimator.network)
        after, experience = engine.collector.collect(state.collector, actor, engine.goal_source(state), key)
        assert_experience(experience)
        return state.collector, after, experience, engine.collector.evaluate(actor, goals.at(jnp.zeros(3, int)), key)

    before, after, experience, evaluated = jax.eval_shape(trace, engine, goals)
    _require(_types(before) == _types(after), "collect must keep the structure, shapes and dtypes of the state")
    spec, prompt = collector.spec(engine.env, engine.agent, engine.rollout, goals), experience.attempts.prompt
    yielded = experience.rollout, jax.ShapeDtypeStruct(prompt.shape[experience.valid.ndim :], prompt.dtype)
    shapes = jax.tree.map(lambda x: (x.shape, x.dtype), (tuple(spec), (*yielded, experience.episodes_to_read)))
    _require(shapes[0] == shapes[1], "spec must give the shapes and dtypes of what collect yields")
    _require(evaluated.success.shape[:1] == (3,), "evaluate must give a success for each goal")


def check_learner(learner: Learner, *, updates: int = 400, gamma: float | None = None) -> None:
    """Train a `TableBackbone` to walk through five rooms to a reward. Give the learner a rate that suits a table.

    In the first room one action ends the episode; elsewhere both lead on, so Q is the same under every policy. With
    the learner's discount as `gamma`, its Q values must come within 0.05 of the true ones.
    """
    _require(isinstance(learner, Learner), "a learner must have init, q_values, update and passes")
    passes = learner.passes(RolloutSettings())[:2]
    _require(min(passes) >= 0 < sum(passes), "passes must count the states that an update reads")
    backbone, frozen = TableBackbone.load(_CHAIN)
    lexicon = Lexicon.build(backbone, _CHAIN, lambda _: (1, 1))
    agent = Agent(frozen, lexicon, AgentSettings(), backbone, Batching(256, make_mesh(jax.devices()[:1])))
    rooms, key = jnp.zeros(16, jnp.int32), jax.random.key(0)

    def play(policy: Network, rooms: jax.Array, key: jax.Array) -> tuple[jax.Array, Rollout]:
        return jax.lax.scan(functools.partial(_walk, agent, policy, learner.q_values), rooms, jax.random.split(key))

    @_jit
    def start() -> tuple[Any, Network]:
        policy = agent.init_network(agent.critic_head, key)
        return learner.init(policy, jax.eval_shape(play, policy, rooms, key)[1]), policy

    def one_update(carry: Any, number: jax.Array) -> tuple[Any, dict[str, jax.Array]]:
        state, policy, rooms = carry
        play_key, learn_key = jax.random.split(jax.random.fold_in(key, number))
        rooms, rollout = play(policy, rooms, play_key)
        *after, scalars = learner.update(state, agent, policy, rollout, number, learn_key)
        _require(_types(after) == _types([state, policy]), "update must keep the shapes and dtypes of state and policy")
        return (*after, rooms), scalars

    @jax.jit
    def train(state: Any, policy: Network) -> tuple[Any, Any, jax.Array, jax.Array]:
        (state, policy, _), scalars = jax.lax.scan(one_update, (state, policy, rooms), jnp.arange(updates))
        log_policy, critic = agent.policy_and_q(policy, _room_text(jnp.arange(_LAST_ROOM + 1)))
        return state, scalars, jnp.exp(log_policy), learner.q_values(critic)

    state, scalars, chance, q = jax.device_get(train(*start()))
    for name, values in scalars.items():
        _require(values.shape == (updates,) and np.isfinite(values).all(), f"{name} must be a finite scalar")
    _check_checkpoint(state)
    _require(chance[0, 0] > 0.9, f"the policy must learn the rewarded action, but takes it at {chance[0, 0]:.2f}")
    if gamma is not None:
        true = np.repeat(_PRIZE * gamma ** np.arange(_LAST_ROOM, -1, -1)[:, None], 2, axis=1)
        true[0, 1] = 0
        error = np.abs(q[:, ::2] - true).max()
        _require(error < 0.05, f"Q must reach the true values, but is off by {error:.2f}")


def _room_text(rooms: jax.Array) -> Text:
    """The candidates are " on", padding and " off"."""
    return Text(rooms[:, None] + 1, jnp.broadcast_to(jnp.array([[6], [0], [7]]), (len(rooms), 3, 1)))


def _walk(
    agent: Agent, policy: Network, q_values: Callable[[jax.Array], jax.Array], rooms: jax.Array, key: jax.Array
) -> tuple[jax.Array, Rollout]:
    text = _room_text(rooms)
    log_policy, critic = agent.policy_and_q(policy, text)
    action, q = jax.random.categorical(key, log_policy), q_values(critic)
    success = rooms == _LAST_ROOM
    done = success | ((rooms == 0) & (action != 0))
    outcome = Outcome(jnp.float32(_PRIZE) * success, success, done, jnp.zeros_like(done))
    value, next_text = jnp.sum(jnp.exp(log_policy) * q, axis=-1), _room_text(jnp.minimum(rooms + 1, _LAST_ROOM))
    step = Rollout(text, action, pick(log_policy, action), pick(q, action), value, outcome, next_text)
    return jnp.where(done, 0, rooms + 1), step


def check_backbone(
    backbone: Backbone, frozen: Weights, prompt: np.ndarray, candidates: np.ndarray, *, tolerance: float = 1e-4
) -> None:
    """Check it on tokens as a `Lexicon` gives them: two or more different prompts, with their candidates."""
    _require(isinstance(backbone, Backbone), "a backbone must have every member of Backbone")
    try:
        hash(backbone)
    except TypeError as error:
        raise AssertionError("a backbone must be hashable, as a frozen dataclass is") from error
    prompt, candidates = np.asarray(prompt), np.asarray(candidates)
    batch, count, tokens = candidates.shape
    for cost in (backbone.cost(prompt.shape[1], count, tokens), backbone.cost(prompt.shape[1], 0, 0)):
        _require(min(cost) > 0, "every part of cost must be positive")
    fresh = jax.device_get(_jit(backbone.init_adapters)(frozen, jax.random.key(0)))
    _require(all(x.dtype == np.float32 for x in jax.tree.leaves(fresh)), "adapters must be float32")
    # Fresh adapters are partly zeros, which would hide a fault in what they feed.
    rng = np.random.default_rng(0)
    adapters = jax.tree.map(lambda x: x + 0.1 * rng.standard_normal(x.shape, np.float32), fresh)

    def outputs(adapters: Weights, frozen: Weights, prompt: Any, candidates: Any) -> tuple[jax.Array, ...]:
        return *backbone.score(frozen, adapters, prompt, candidates), backbone.embed(frozen, adapters, prompt)

    def total(*arguments: Any) -> tuple[jax.Array, tuple[jax.Array, ...]]:
        parts = outputs(*arguments)
        return jnp.stack([jnp.sin(part).sum() for part in parts]).sum(), parts

    read, offered = _jit(outputs), (candidates != PAD).any(axis=-1)
    base = jax.device_get(read(adapters, frozen, prompt, candidates))
    shapes = [(batch, count), (batch, count, backbone.width), (batch, backbone.width)]
    _require(
        [(x.shape, x.dtype) for x in base] == [(s, np.float32) for s in shapes], f"outputs must be float32{shapes}"
    )

    def same(others: Any, rows: slice = slice(None)) -> list[bool]:
        masks = offered[rows], offered[rows], slice(None)
        return [
            np.allclose(np.asarray(other)[rows][mask], ours[rows][mask], rtol=0, atol=tolerance * np.abs(ours).max())
            for other, ours, mask in zip(others, base, masks, strict=True)
        ]

    _require(not any(same(read(fresh, frozen, prompt, candidates))), "the adapters must reach every output")
    copies = read(adapters, frozen, prompt[[0] * batch], candidates[[0] * batch])
    _require(all(same(copies, slice(1))), "a row's result must not depend on the other rows")
    scores, hidden, vector = jax.device_get(read(adapters, frozen, prompt[::-1], candidates[::-1, ::-1]))
    unturned = scores[::-1, ::-1], hidden[::-1, ::-1], vector[::-1]
    _require(all(same(unturned)), "a result must not depend on the order of rows or candidates")

    prompt = np.pad(prompt, [(0, 0), (0, 3)], constant_values=PAD)
    candidates = np.pad(candidates, [(0, 0), (0, 1), (0, 2)], constant_values=PAD)
    gradient, padded = jax.device_get(_jit(jax.grad(total, has_aux=True))(adapters, frozen, prompt, candidates))
    finite = all(np.isfinite(x).all() for x in jax.tree.leaves((gradient, padded)))
    _require(finite, "outputs and gradients must be finite, even for a candidate that is all padding")
    _require(any(x.any() for x in jax.tree.leaves(gradient)), "the adapters must have a gradient")
    _require(all(same((padded[0][:, :-1], padded[1][:, :-1], padded[2]))), "a result must not depend on padding")


def _check_checkpoint(state: Any) -> None:
    leaves = jax.tree.leaves(state)
    keys = [leaf for leaf in leaves if jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key)]
    _require(not keys, "a checkpoint holds plain arrays, so the state must hold a key as its `jax.random.key_data`")
    equal = all(np.array_equal(leaf, leaf) for leaf in leaves)
    _require(equal, "the state must come back equal from a checkpoint, and so hold no NaN")


def _types(tree: Any) -> tuple[Any, list[Any]]:
    """A weakly typed leaf that turns strong would compile the step twice."""
    return jax.tree.structure(tree), [(leaf.shape, leaf.dtype, leaf.weak_type) for leaf in jax.tree.leaves(tree)]


def _are_chances(*arrays: Any) -> bool:
    return all(((x >= 0) & (x <= 1 + 1e-6)).all() for x in map(np.asarray, arrays))


def _require(holds: Any, clause: str) -> None:
    # Not `assert`, which `python -O` removes.
    if not holds:
        raise AssertionError(clause)
