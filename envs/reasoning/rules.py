"""Whether an answer is right. Here a digit stands for itself, an operator is 10 or more, and -1 is past the end."""

import jax
import jax.numpy as jnp
import numpy as np

from magellax.envs.reasoning.goals import ARITHMETIC, COUNTDOWN, MAX_SIZE, REVERSAL, SORTING, digits_of, planted

ALPHABET = "0123456789+-*"
PLUS, MINUS, TIMES = map(ALPHABET.index, "+-*")
MAX_ANSWER = 2 * MAX_SIZE - 1


def solution(goal: jax.Array) -> jax.Array:
    """Return int32[MAX_ANSWER]: the only right answer or, for Countdown, the one that gave the target."""
    family, size, number, _ = goal
    digits, place = digits_of(size, number), np.arange(MAX_SIZE)
    total = jnp.maximum(digits, 0).sum()
    signs = jnp.where(planted(size, number)[1], MINUS, PLUS)
    answers = {
        REVERSAL: jnp.where(place < size, digits[size - 1 - place], -1),
        SORTING: jnp.where(place < size, _sorted(digits), -1),
        ARITHMETIC: jnp.where(total < 10, jnp.array([total, -1]), jnp.array([total // 10, total % 10])),
        COUNTDOWN: jnp.where(digits[:, None] < 0, -1, jnp.stack([signs, digits], axis=1)).ravel()[1:],
    }
    return jnp.stack([_fitted(answers[one], MAX_ANSWER) for one in sorted(answers)])[family]


def is_right(goal: jax.Array, answer: jax.Array) -> jax.Array:
    family, size, number, target = goal
    answer = _fitted(answer, MAX_ANSWER + 1)  # one more, to see that it has ended
    exact = (answer == _fitted(solution(goal), MAX_ANSWER + 1)).all()
    return jnp.where(family == COUNTDOWN, _makes(target, digits_of(size, number), answer), exact)


def _makes(target: jax.Array, digits: jax.Array, answer: jax.Array) -> jax.Array:
    """Whether the answer uses each digit once, in any order, and comes to the target. Products bind first."""
    operands, operators = answer[::2], answer[1::2]
    between = jnp.where(jnp.append(digits[1:] >= 0, False), (operators >= PLUS) & (operators <= TIMES), operators < 0)
    in_place = jnp.where(digits >= 0, (operands >= 0) & (operands < 10), operands < 0)
    total, term = jnp.int32(0), operands[0]
    for operator, operand in zip(operators[:-1], jnp.maximum(operands[1:], 0), strict=True):
        total += jnp.where(operator == TIMES, 0, term)
        term = jnp.where(operator == TIMES, term * operand, jnp.where(operator == MINUS, -operand, operand))
    return (between & in_place).all() & (_counts(operands) == _counts(digits)).all() & (total + term == target)


def _counts(digits: jax.Array) -> jax.Array:
    return (digits[:, None] == np.arange(10)).sum(axis=0)


def _sorted(digits: jax.Array) -> jax.Array:
    return (jnp.cumsum(_counts(digits)) <= np.arange(MAX_SIZE)[:, None]).sum(axis=1)


def _fitted(answer: jax.Array, length: int) -> jax.Array:
    return jnp.pad(answer[:length], (0, max(length - len(answer), 0)), constant_values=-1)
