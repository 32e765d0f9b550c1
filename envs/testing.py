"""A check of the `Environment` contract, which you can run on your own environment."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from magellax.envs.core import Environment, Outcome, Text, spell, splits_of
from magellax.envs.goals import GoalSpace, rows_of
from magellax.envs.tracing import explained_tracers

_GOALS_PER_CATEGORY = 8
_BATCH = 1024

# Each program here runs for milliseconds, so optimizing its machine code would cost far more than it saves.
_jit = functools.partial(jax.jit, compiler_options={"xla_backend_optimization_level": 0})


@explained_tracers(AssertionError)
def check_environment(env: Environment, goals: str | None = None, *, episodes: int = 256, seed: int = 0) -> None:
    """Play `episodes` with random actions on the goal set `goals`. Raise an AssertionError naming any broken clause."""
    _check_declarations(env)
    space = env.goal_space(goals, seed)
    _require(isinstance(space, GoalSpace), "goal_space must return a GoalSpace")
    _require(0 < int(space.size) <= space.capacity, "a goal space's size must be between 1 and its capacity")
    _require(_same(space, env.goal_space(goals, seed)), "goal_space must give the same goals for the same seed")
    listed = rows_of(space) if int(space.size) <= 2**20 else None
    rng = np.random.default_rng(seed)
    drawn = np.asarray(space.at(jnp.asarray(rng.integers(int(space.size), size=episodes))))
    _require(drawn.ndim == 2 and drawn.dtype == np.int32, "a goal must be a row of int32")

    # Evaluation goals come first, so that rare categories and held-out text are played too.
    rows = np.concatenate([*_check_splits(env, space, listed, drawn, seed), drawn])[:episodes]
    _check_notation(env, rows)
    _check_signatures(env, rows[0])
    bits = rng.integers(2**32, size=(episodes, env.max_steps + 2, 3), dtype=np.uint32)
    texts, outcomes = played = jax.device_get(_jit(jax.vmap(functools.partial(_play, env)))(rows, bits))
    live = np.cumsum(outcomes.done, axis=1) - outcomes.done == 0  # [episodes, steps]: not ended before this step
    _check_outcomes(env, outcomes, live, _categories(env, rows))
    shown = np.column_stack([np.ones(episodes, bool), live])  # the first text, and the one after each live step
    _require(texts.offered[:, :-1][live].any(-1).all(), "a running episode must offer at least one candidate")
    _check_text(env, Text(texts.prompt[shown], texts.candidates[shown]), seed)

    # A second trace catches a counter or a host random number that the first one baked in.
    play_unbatched = _jit(functools.partial(_play, env))
    for i in range(min(episodes, 8)):
        _require(
            _same(play_unbatched(rows[i], bits[i]), jax.tree.map(lambda x, i=i: x[i], played)),
            "reset, step and render must be pure: an episode differs when traced again without vmap",
        )


def _check_declarations(env: Environment) -> None:
    missing = [name for name in vars(Environment) if not name.startswith("_") and not hasattr(env, name)]
    _require(not missing, f"the environment lacks {', '.join(missing)}")
    try:
        hash(env)
    except TypeError as error:
        raise AssertionError("the environment must be hashable, as a frozen dataclass is") from error
    _require(isinstance(env.version, int), "version must be an int")
    _require(isinstance(env.max_steps, int) and env.max_steps > 0, "max_steps must be a positive int")
    _require(len(set(env.categories)) == len(env.categories) > 0, "categories must be one or more distinct names")
    _require(env.phrases[:1] == ("",) and all(env.phrases[1:]), "phrase 0, and no other, must be the empty phrase")
    for phrase in env.phrases:
        _require(phrase == phrase.rstrip(), f"phrases must be cut before whitespace, but {phrase!r} ends in it")
    _require(_rejects(env.goal_space, "no such goal set"), "goal_space must raise ValueError for an unknown name")


def _check_splits(
    env: Environment, space: GoalSpace, listed: np.ndarray | None, drawn: np.ndarray, seed: int
) -> list[np.ndarray]:
    """Check the evaluation splits. `listed` is the whole space, or None if too large; `drawn` is a sample of it."""
    counts = dict.fromkeys(splits_of(env), _GOALS_PER_CATEGORY)
    splits = env.evaluation_goals(space, counts, seed)
    _require("train" in splits and set(splits) <= set(counts), f"the splits must be train and any of {list(counts)}")
    _require(_same(splits, env.evaluation_goals(space, counts, seed)), "evaluation_goals must repeat for one seed")
    known = drawn if listed is None else listed
    training = _as_set(known)
    _require(listed is None or len(training) == len(listed), "the goals of a goal space must be distinct")
    for split, rows in splits.items():
        _require(
            rows.dtype == np.int32 and rows.shape[1:] == drawn.shape[1:] and len(rows),
            f"split {split} must be int32[n, goal width], or be left out if it has no goals",
        )
        sizes = np.bincount(_categories(env, rows))
        _require(np.isin(sizes, (0, counts[split])).all(), f"split {split} must have the count asked of each category")
        for other in set(splits) - {split}:
            _require(not _as_set(rows) & _as_set(splits[other]), f"splits {split} and {other} must not share a goal")
        if split != "train":
            _require(not _as_set(rows) & training, f"split {split} must hold no training goal")
            if scene_ids := getattr(env, "scene_ids", None):
                repeated = np.isin(scene_ids(rows), scene_ids(known))
                _require(not repeated.any(), f"split {split} must hold no goal with the scene id of a training goal")
    _require(listed is None or _as_set(splits["train"]) <= training, "split train must hold only training goals")
    covered = np.isin(_categories(env, known), _categories(env, splits["train"]))
    _require(covered.all(), "split train must cover every category of the training goals")
    return list(splits.values())


def _check_notation(env: Environment, rows: np.ndarray) -> None:
    for row in rows:
        text = env.format_goal(row)
        _require(np.array_equal(env.parse_goal(text), row), f"parse_goal must invert format_goal, as for {text!r}")
    _require(_rejects(env.parse_goal, ""), "parse_goal must raise ValueError for bad text")


def _check_signatures(env: Environment, goal: np.ndarray) -> None:
    def reset_and_step(goal: jax.Array, action: jax.Array, key: jax.Array) -> tuple[Any, Any, Outcome, Text]:
        state = env.reset(goal, key)
        return state, *env.step(state, action, key), env.render(state)

    before, after, outcome, text = jax.eval_shape(reset_and_step, goal, np.int32(0), jax.random.key(0))
    _require(_types(before) == _types(after), "step must keep the structure, shapes and dtypes of reset's state")
    flags = [((), np.bool_)] * 3
    _require(
        isinstance(outcome, Outcome) and _types(outcome)[1] == [((), np.float32), *flags],
        "step must return an Outcome of scalars: a float32 reward and three bools",
    )
    _require(
        isinstance(text, Text) and [(x.ndim, x.dtype.kind in "iu") for x in text] == [(1, True), (2, True)],
        "render must return a Text of integers: prompt[slots] and candidates[rows, slots]",
    )


def _check_outcomes(env: Environment, outcomes: Outcome, live: np.ndarray, categories: np.ndarray) -> None:
    _require(outcomes.done.any(axis=1).all(), f"every episode must end within max_steps ({env.max_steps})")
    _require(not (outcomes.terminated & outcomes.truncated)[live].any(), "a step cannot both terminate and truncate")
    _require(not (outcomes.success & ~outcomes.terminated)[live].any(), "success must terminate the episode")
    returns = np.where(live, outcomes.reward, 0).sum(axis=1)
    _require(((returns >= 0) & (returns <= 1 + 1e-6)).all(), "an episode's rewards must sum to between 0 and 1")
    reached = {env.categories[i] for i in categories[(outcomes.success & live).any(axis=1)]}
    _require("impossible" not in reached, "a goal of the category 'impossible' was reached")


def _check_text(env: Environment, texts: Text, seed: int) -> None:
    count = len(env.phrases)
    _require(all(((ids >= 0) & (ids < count)).all() for ids in texts), f"phrase ids must be in 0 to {count - 1}")
    # Every phrase but a prompt's first must start with whitespace, or tokenizing by phrase would change the tokens.
    no_leading_space = np.array([bool(phrase) and not phrase[0].isspace() for phrase in env.phrases])
    follows = np.cumsum(texts.prompt != 0, axis=-1) > 1
    for ids in (texts.prompt[follows], texts.candidates.ravel()):
        bad = spell(env.phrases, ids[no_leading_space[ids]][:1])
        _require(not bad, f"a phrase that follows another must start with whitespace, but {bad!r} does not")
    # The bounds must hold for any tokenizer: try one token a phrase, one a character, and arbitrary counts.
    arbitrary = np.random.default_rng(seed).integers(0, 10, (8, count))
    for lengths in (np.ones(count, int), np.array([len(phrase) for phrase in env.phrases]), *arbitrary):
        lengths[0] = 0
        for what, ids, bound in zip(("prompt", "candidate"), texts, env.longest_text(lengths), strict=True):
            longest = lengths[ids].sum(-1).max()
            _require(longest <= bound, f"longest_text bounds a {what} by {bound}, but one has length {longest}")


def _play(env: Environment, goal: jax.Array, bits: jax.Array) -> tuple[Text, Outcome]:
    """Take `max_steps` random actions. Return the text before each and after the last, and each outcome.

    `bits` is uint32[max_steps + 2, 3]: a key and a choice for each call. Drawing them here is slow to compile.
    """

    def turn(state: Any, bits: jax.Array) -> tuple[Any, Any]:
        text = env.render(state)
        choice = bits[2] % text.offered.sum().astype(jnp.uint32)
        state, outcome = env.step(state, jnp.argmax(jnp.cumsum(text.offered) > choice), key(bits))
        return state, (text, outcome)

    def key(bits: jax.Array) -> jax.Array:
        return jax.random.wrap_key_data(bits[:2], impl="threefry2x32")

    _, (texts, outcomes) = jax.lax.scan(turn, env.reset(goal, key(bits[0])), bits[1:])
    return texts, jax.tree.map(lambda x: x[:-1], outcomes)


def _categories(env: Environment, rows: np.ndarray) -> np.ndarray:
    batches = np.resize(rows, (len(rows) // _BATCH + 1, _BATCH, rows.shape[1]))  # one shape, so one compilation
    categories = np.concatenate([_categorize(env, batch) for batch in batches])[: len(rows)]
    _require(
        categories.shape == (len(rows),)
        and categories.dtype.kind in "iu"
        and np.isin(categories, range(len(env.categories))).all(),
        "category must return one integer, an index into categories",
    )
    return categories


@functools.partial(_jit, static_argnums=0)
def _categorize(env: Environment, rows: jax.Array) -> jax.Array:
    return jax.vmap(env.category)(rows)


def _types(tree: Any) -> tuple[Any, list[Any]]:
    return jax.tree.structure(tree), [(leaf.shape, leaf.dtype) for leaf in jax.tree.leaves(tree)]


def _same(a: Any, b: Any) -> bool:
    def close(x: Any, y: Any) -> bool:  # vmap may round a reward differently
        exact = np.asarray(x).dtype.kind != "f"
        return np.array_equal(x, y) if exact else np.allclose(x, y, atol=1e-6, equal_nan=True)

    leaves_a, leaves_b = jax.tree.leaves(a), jax.tree.leaves(b)
    return len(leaves_a) == len(leaves_b) and all(map(close, leaves_a, leaves_b))


def _as_set(rows: np.ndarray) -> set[tuple[int, ...]]:
    return set(map(tuple, rows.tolist()))


def _rejects(function: Any, argument: str) -> bool:
    try:
        function(argument)
    except Exception as error:
        return isinstance(error, ValueError)
    return False


def _require(condition: Any, clause: str) -> None:
    # Not `assert`, which `python -O` removes.
    if not condition:
        raise AssertionError(clause)
