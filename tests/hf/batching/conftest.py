import gc

import pytest


@pytest.fixture(autouse=True)
def _no_full_collections(monkeypatch):
    """The engine asks for one whenever it stops, which takes longer than these tests' requests."""
    monkeypatch.setattr(gc, "collect", lambda *_: 0)
