"""When a launcher is replayed, and that a replay does what the launcher would."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from mixkern._device.plans import allocate, launch, planned, rehearsed
from mixkern._device.recording import MAX_SCRATCH
from tests.support import randn

triton = pytest.importorskip("triton")
tl = triton.language


@triton.jit
def combine_kernel(pair, out, strides, factor, SIZE: tl.constexpr):
    i = tl.arange(0, SIZE)
    tl.store(
        out + i, tl.load(pair[0] + i * strides[0]) + factor * tl.load(pair[1] + i * strides[1])
    )


def combiner(prepare=lambda x: x, scratch=64):
    """A planned launcher of x + 2·factor·y, and a list that grows whenever its Python runs."""
    runs = []

    @planned
    def combine(pair, factor):
        runs.append(factor)
        x, y = prepare(pair[0]), pair[1]
        allocate(x, 1)  # freed at once, so a plan holds more than this does
        middle, out = allocate(x, scratch)[32:64], allocate(x, 32)
        launch(combine_kernel, (1,), (x, y), middle, x.stride() + y.stride(), factor, 32)
        launch(combine_kernel, (1,), (middle, y), out, (1, *y.stride()), factor, SIZE=32)
        return out, None

    return combine, runs


def check(combine, make_pair, factor=2.0):
    pairs = [make_pair() for _ in range(4)]
    for (x, y), (out, nothing) in [(pair, combine(pair, factor)) for pair in pairs]:
        torch.testing.assert_close(out, x + 2 * factor * y)
        assert nothing is None


@pytest.mark.gpu
def test_each_signature_runs_python_twice():
    combine, runs = combiner()
    check(combine, lambda: (randn(32), randn(32)))
    check(combine, lambda: (randn(32), randn(32)), factor=3.0)
    check(combine, lambda: (randn(64)[::2], randn(32)))
    check(combine, lambda: (randn(33)[1:], randn(32)))
    assert len(runs) == 8


@pytest.mark.gpu
@pytest.mark.parametrize(
    "options", [{"prepare": torch.clone}, {"scratch": MAX_SCRATCH}], ids=["copy", "large"]
)
def test_copies_and_large_scratch_are_not_planned(options):
    combine, runs = combiner(**options)
    check(combine, lambda: (randn(32), randn(32)))
    assert len(runs) == 4


@pytest.mark.gpu
def test_one_tensor_passed_twice_is_not_recorded():
    combine, _ = combiner()
    check(combine, lambda: (randn(32),) * 2)
    check(combine, lambda: (randn(32), randn(32)))


@pytest.mark.gpu
def test_a_rehearsal_launches_nothing_and_happens_once():
    runs = []

    @rehearsed
    def accumulate(x, y):
        runs.append(None)
        for size in 4, 8:
            launch(combine_kernel, (1,), (x, y), x, (1, 1), 1.0, size)

    x, y = torch.zeros(8, device="cuda"), torch.ones(8, device="cuda")
    for _ in range(2):
        accumulate(x, y)
    assert x.tolist() == [4] * 4 + [2] * 4 and len(runs) == 3


@pytest.mark.skipif(torch.cuda.is_available(), reason="the mock cannot stand beside a real driver")
def test_replays_on_a_mock_driver():
    # Its own process: Triton chooses between interpreter and compiler when it is imported.
    command = [sys.executable, "-m", "pytest", "-q", Path(__file__).with_name("mocked_plans.py")]
    env = os.environ | {"TRITON_INTERPRET": "0"}
    done = subprocess.run(command, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
