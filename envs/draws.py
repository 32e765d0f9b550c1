"""Draws that are the same under every version of NumPy and JAX, as a stored run must get its goals again."""

from collections.abc import Callable, Iterable, Mapping, Sequence

import jax
import numpy as np

from magellax.envs.core import SPLITS


def draw_splits(
    counts: Mapping[str, int], categories: Callable[[str, int], Iterable[np.ndarray]], splits: Sequence[str] = SPLITS
) -> dict[str, np.ndarray]:
    """Implement `Environment.evaluation_goals`, given `categories(split, count)`: each category's goals, shuffled.

    It takes the first `count` goals of each category, and repeats those of a category that has fewer.
    """
    drawn = {}
    for split, count in counts.items():
        if split not in splits:
            raise ValueError(f"unknown split {split!r}; choose from {', '.join(splits)}")
        if count < 0:
            raise ValueError(f"the number of {split} goals must be 0 or more, but got {count}")
        if count and (found := [rows for rows in categories(split, count) if len(rows)]):
            drawn[split] = np.concatenate([rows[np.arange(count) % len(rows)] for rows in found]).astype(np.int32)
    return drawn


def grouped(rows: np.ndarray, labels: np.ndarray) -> list[np.ndarray]:
    """Split rows by their labels, from the lowest label up."""
    return [rows[labels == label] for label in np.unique(labels)]


def stream(seed: int, purpose: str) -> np.random.PCG64:
    """Seed a bit generator. NumPy keeps its raw bits stable across versions, but not `Generator`'s methods."""
    if seed < 0:
        raise ValueError(f"a goal seed must be 0 or more, but got {seed}")
    return np.random.PCG64([seed, *purpose.encode()])


def shuffled(rows: np.ndarray, bits: np.random.PCG64) -> np.ndarray:
    return rows[np.argsort(bits.random_raw(len(rows)), kind="stable")]


def mix(word: jax.Array) -> jax.Array:
    """Hash a uint32 on the device, with MurmurHash3's finalizer."""
    word = (word ^ word >> 16) * np.uint32(0x85EBCA6B)
    word = (word ^ word >> 13) * np.uint32(0xC2B2AE35)
    return word ^ word >> 16
