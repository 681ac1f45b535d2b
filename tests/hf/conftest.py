import pytest
import torch

from tests.hf import tiny


@pytest.fixture(autouse=True)
def _exact_convolutions(monkeypatch):
    """The stock models are the oracle, and cuDNN would run their convolutions in TF32."""
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)


def pytest_itemcollected(item):
    values = item.callspec.params.values() if hasattr(item, "callspec") else ()
    if any(isinstance(value, str) and value in tiny.SLOW for value in values):
        item.add_marker(pytest.mark.slow)
