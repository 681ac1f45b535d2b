import gc
import importlib.util
import os

import hypothesis
import pytest
import torch

from mixkern._core.cache import forget

pytest_plugins = ["tests.selection"]

if not torch.cuda.is_available():
    os.environ.setdefault("TRITON_INTERPRET", "1")
if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(1)

# Each full collection walks all the objects of PyTorch and transformers.
gc.set_threshold(50_000)

# A process's first multi-threaded tanh can be off by 1e-4 on the CPU.
torch.zeros(1).tanh()

# The first such context notes which functions make tensors, and must see the real `torch.empty`.
with torch.device("meta"):
    torch.zeros(1)

hypothesis.settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, max_examples=10, phases=["generate"]
)
hypothesis.settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--sweep", type=int, metavar="N", help="run N random cases on every backend")
    parser.addoption("--slow", action="store_true", help="run the slow tests without a GPU too")
    parser.addoption("--replay", action="store_true", help="replay calls from their third run on")
    parser.addoption("--jitter", action="store_true", help="stall warps at the kernels' barriers")


def pytest_runtest_setup(item):
    if torch.cuda.is_available():
        return
    if item.get_closest_marker("gpu"):
        pytest.skip("needs a CUDA GPU")
    on_torch = hasattr(item, "callspec") and item.callspec.params.get("backend") == "torch"
    if item.get_closest_marker("slow") and not (on_torch or item.config.getoption("slow")):
        pytest.skip("needs a CUDA GPU or --slow")


@pytest.fixture(autouse=True, scope="session")
def _jitter(request, tmp_path_factory):
    if request.config.getoption("jitter"):
        from tests import jitter

        jitter.install(tmp_path_factory.mktemp("triton"))


@pytest.fixture(autouse=True, scope="session")
def _replay(request):
    if request.config.getoption("replay"):
        from tests.support import replaying

        with replaying():
            yield
    else:
        yield


@pytest.fixture(autouse=True, scope="session")
def _quick_interpreter():
    if os.environ.get("TRITON_INTERPRET") == "1" and importlib.util.find_spec("triton"):
        from tests import interpreter

        interpreter.quicken()


@pytest.fixture(autouse=True)
def _seeded_and_poisoned(request, monkeypatch):
    """Seed every test, and fill new buffers with junk so that an unwritten element shows."""
    torch.manual_seed(0)
    forget()  # a test may change tile configurations
    if request.node.get_closest_marker("compiles"):
        torch.compiler.reset()
        torch._dynamo.trace_rules.clear_lru_cache()  # they may name another test's `torch.empty`
        return
    for owner, name in ((torch, "empty"), (torch, "empty_like"), (torch.Tensor, "new_empty")):
        monkeypatch.setattr(owner, name, _poisoning(getattr(owner, name)))


def _poisoning(allocate):
    def poisoned(*args, **kwargs):
        buffer = allocate(*args, **kwargs)
        buffer.detach().fill_(torch.nan if buffer.is_floating_point() else 0x55)
        return buffer

    return poisoned
