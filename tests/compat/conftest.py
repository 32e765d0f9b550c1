from tests.experiments.conftest import offline_subprocesses

__all__ = ["offline_subprocesses"]
