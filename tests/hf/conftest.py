import pytest
import torch


@pytest.fixture(autouse=True)
def _exact_convolutions(monkeypatch):
    """The stock models are the oracle, and cuDNN would run their convolutions in TF32."""
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
