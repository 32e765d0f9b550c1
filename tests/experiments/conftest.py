import huggingface_hub.constants  # noqa: F401 (it reads HF_HUB_OFFLINE once, and must do so before it is set below)
import pytest


@pytest.fixture(scope="module", autouse=True)
def offline_subprocesses():
    """A test marked `download` fetches for the processes that it starts."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HF_HUB_OFFLINE", "1")
        yield
