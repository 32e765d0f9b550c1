"""The `magellax` command."""

from magellax.experiments.cli.entry import main

__all__ = ["main"]
