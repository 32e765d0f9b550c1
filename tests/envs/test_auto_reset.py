import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from magellax.envs import step_and_reset
from magellax.envs.auto_reset import where_needed
from tests.envs.babyai_driver import jit
from tests.envs.corridor import Corridor


def fresh(number, key):
    return {"number": 2 * number, "bits": jax.random.key_data(key)}


def sparse(needed, number, key, old):
    return where_needed(needed, fresh, (number, key), old)


def dense(needed, number, key, old):
    return jax.tree.map(lambda new, old: jnp.where(needed, new, old), fresh(number, key), old)


@pytest.mark.parametrize("shape", [(), (1,), (21,), (3, 10)])
def test_it_equals_a_select_under_any_vmap(shape):
    rng, functions = np.random.default_rng(0), [sparse, dense]
    for _ in shape:  # what is kept has no batch axis
        functions = [jax.vmap(function, in_axes=(0, 0, 0, None)) for function in functions]
    both = jit(lambda *given: [function(*given) for function in functions])
    keys, old = jax.random.wrap_key_data(rng.integers(9, size=(*shape, 2), dtype=np.uint32)), np.zeros(2, np.uint32)
    for share in (0, 0.1, 0.6, 1):
        given = rng.random(shape) < share, rng.integers(99, size=shape), keys, {"number": np.int32(-1), "bits": old}
        assert jax.tree.all(jax.tree.map(np.array_equal, *both(*given)))


@pytest.mark.parametrize(("needing", "served"), [(0, 0), (1, 8), (8, 8), (9, 16), (100, 104)])
def test_the_work_follows_the_need(needing, served):
    calls = []

    def counted(number):
        jax.debug.callback(calls.append, number)
        return number

    numbers = np.arange(100)
    jit(jax.vmap(lambda number: where_needed(number < needing, counted, (number,), -number)))(numbers)
    jax.effects_barrier()
    assert len(calls) == served


def test_step_and_reset_keeps_the_last_state_and_starts_the_next_goal():
    env = type("Costly", (Corridor,), {"costly_reset": True})()
    goals, keys = np.int32([[1], [2], [1]]), jax.random.split(jax.random.key(0), 3)

    def once(env, goal, key):
        return step_and_reset(env, env.reset(goal, key), 2, goal + 1, key)

    costly, plain = (jit(jax.vmap(functools.partial(once, each)))(goals, keys) for each in (env, Corridor()))
    assert costly[1].done.tolist() == [True, False, True]
    assert jax.tree.all(jax.tree.map(np.array_equal, costly, plain))
