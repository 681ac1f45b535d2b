import multiprocessing
from concurrent.futures import ProcessPoolExecutor

import pytest
import torch

from tests import builds
from tests.support import needs_triton


@pytest.fixture(scope="session")
def compiler():
    """A process of its own, since this one has Triton's interpreter."""
    spawn = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(1, spawn, builds.use_the_compiler) as process:
        yield process


@needs_triton
@pytest.mark.skipif(torch.cuda.is_available(), reason="the other tests build for the real GPU")
@pytest.mark.parametrize("family", builds.FAMILIES)
def test_every_kernel_compiles_for_hopper(compiler, family):
    assert compiler.submit(builds.check, [family]).result(), "see the captured output"
