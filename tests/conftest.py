import os

import hypothesis
import pytest
import torch

if not torch.cuda.is_available():
    os.environ.setdefault("TRITON_INTERPRET", "1")
if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(1)

# A process's first multi-threaded tanh can be off by 1e-4 on the CPU.
torch.zeros(1).tanh()

hypothesis.settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, max_examples=10, phases=["generate"]
)
hypothesis.settings.load_profile("seeded")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA GPU")


@pytest.fixture(autouse=True)
def _seeded_and_poisoned(request, monkeypatch):
    """Seed every test, and fill new buffers with junk so that an unwritten element shows."""
    torch.manual_seed(0)
    if request.node.get_closest_marker("compiles"):
        torch.compiler.reset()
        return
    for owner, name in ((torch, "empty"), (torch, "empty_like"), (torch.Tensor, "new_empty")):
        monkeypatch.setattr(owner, name, _poisoning(getattr(owner, name)))


def _poisoning(allocate):
    def poisoned(*args, **kwargs):
        buffer = allocate(*args, **kwargs)
        buffer.detach().fill_(torch.nan if buffer.is_floating_point() else 0x55)
        return buffer

    return poisoned
