"""`magellax bench`: speed, beside a peer measured in the same run."""

from magellax.experiments.bench.runner import run_benchmarks

__all__ = ["run_benchmarks"]
