import importlib

import torch

from mixkern.bench.case import Case, Setup, Work
from mixkern.bench.checking import sampled

# On a GPU machine too: the full shapes are for the benchmark itself.
CPU = Setup(torch.device("cpu"), torch.float32, "torch", "there is no CUDA GPU")


def doubling(name="double", call=lambda x: 2 * x, peers=lambda x: (), **more):
    """A case whose right result is 2x."""

    def build(setup, n):
        x = setup.randn(n)
        check = sampled({"x": x}, lambda y: y, lambda x: 2 * x.double())
        return Work(lambda: call(x), check, bytes=2 * x.nbytes, peers=peers(x), **more)

    return Case(name, build, {"n": 1 << 20}, "a test", small={"n": 64})


def absent():
    importlib.import_module("mixkern_absent_package")


def broken(*_):
    raise RuntimeError("no kernel\n  for [this] shape")
