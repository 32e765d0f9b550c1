from tests.experiments.conftest import shared_compiles

__all__ = ["shared_compiles"]
