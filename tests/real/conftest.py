import pytest
from safetensors.torch import load_file

from tests.real.capture import FIXTURE
from tests.support import DEVICE


@pytest.fixture(scope="session")
def real():
    """The tensors that README.md lists, by name."""
    return load_file(FIXTURE, device=DEVICE)
