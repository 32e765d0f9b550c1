"""Plain messages for Python code that needs a value which JAX only has on the device."""

import contextlib
import re
import sysconfig
import traceback
from collections.abc import Iterator
from pathlib import Path

import jax

# A subclass comes before its base.
_MENDS: dict[type[Exception], str] = {
    jax.errors.TracerBoolConversionError: "Python branches on a traced value, which cannot work under jit. Write "
    "jnp.where(test, a, b) for `if`, the operators & | ~ for `and`, `or` and `not`, jnp.minimum and jnp.maximum for "
    "`min` and `max`, and jax.lax.while_loop for `while`",
    jax.errors.TracerIntegerConversionError: "Python needs a traced value as an index or a count. Index "
    "jnp.array(items) instead of a list or a tuple, and loop with jax.lax.fori_loop instead of range",
    jax.errors.TracerArrayConversionError: "NumPy is given a traced value. Call jnp instead of np, and index "
    "jnp.asarray(table) instead of a NumPy array",
    jax.errors.NonConcreteBooleanIndexError: "a traced mask would give an array of unknown length. Keep the shape, "
    "with jnp.where(mask, values, 0)",
    jax.errors.ConcretizationTypeError: "Python needs a traced value as a number. Write value.astype(jnp.int32) for "
    "int(value) and value.astype(jnp.float32) for float(value), and give every array a fixed shape",
}


@contextlib.contextmanager
def explained_tracers(kind: type[Exception] = ValueError) -> Iterator[None]:
    """Turn JAX's errors about traced values into a `kind` that names the user's line and its mend."""
    try:
        yield
    except (TypeError, IndexError) as error:
        mend = next((words for cause, words in _MENDS.items() if isinstance(error, cause)), None)
        if re.fullmatch(r".*unhashable type: '\w*Tracer'\)?", str(error)):
            mend = "a dict or a set is searched for a traced value. Index jnp.array(values), or call jnp.isin"
        frames = traceback.walk_tb(error.__traceback__)
        outside = [(frame, line) for frame, line in frames if not _is_library(frame.f_globals)]
        if mend is None or not outside:
            raise
        place = traceback.StackSummary.extract(outside[-1:])[0]
        raise kind(f"{place.filename}, line {place.lineno}, in {place.name}: at `{place.line}`, {mend}") from error


def _is_library(names: dict[str, object]) -> bool:
    """Whether these are the globals of our own module, or of one that stands between ours and a user's."""
    package, file = str(names.get("__name__")).partition(".")[0], Path(str(names.get("__file__")))
    standard = file.parent == Path(sysconfig.get_path("stdlib"))
    return standard or package in ("magellax", "jax", "jaxlib", "numpy", "flax", "chex", "optax", "tyro")
