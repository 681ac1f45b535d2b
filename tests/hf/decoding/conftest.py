import warnings

import pytest

from mixkern.hf.decoding import passes
from tests.hf.decoding import support


@pytest.fixture(autouse=True)
def _graphs(monkeypatch):
    support.use_recordings(monkeypatch)
    warnings.filterwarnings("error", message="generate")


@pytest.fixture
def small_steps(monkeypatch):
    """A cache grows by 16 slots at a time."""
    monkeypatch.setattr(passes, "FEWEST_SLOTS", 16)
    monkeypatch.setattr(passes, "MOST_SLOTS", 16)
