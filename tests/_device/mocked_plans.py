"""Plans through Triton's real launcher and a mock driver.

test_plans.py runs these with the interpreter off. tests/builds.py replays the ops' own launchers.
"""

import runpy
from functools import partial
from typing import NamedTuple
from unittest import mock

import pytest
import torch
import triton
import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.tools.tensor_descriptor import TensorDescriptor

from mixkern._core import cache
from mixkern._core.replay import replayed
from mixkern._device import hopper, plans, recording
from mixkern._device.plans import allocate, launch, planned, rehearsed
from mixkern._versions import triton as versions
from mixkern._versions.triton import tma_store
from tests.mock_cuda import cuda
from tests.no_gpu import pretending
from tests.replays import check_replay
from tests.support import replaying


@pytest.fixture(autouse=True)
def builds(request):
    with pretending(getattr(request, "param", 90)) as builds, cuda().planning():
        yield builds


class View(NamedTuple):
    pointer: torch.Tensor
    strides: tuple[int, ...]


@triton.jit
def mixed_kernel(
    nested, absent, out, factor, large, flag, SIZE: tl.constexpr, STEP: tl.constexpr = 2
):
    x, i = nested[1][0], tl.arange(0, SIZE)
    tl.store(out + i, tl.load(x.pointer + i * x.strides[0] * STEP) * factor + large, mask=flag)


@triton.jit
def scale_kernel(x, out, factor):
    tl.store(out, tl.load(x) * factor + 1.0)


@triton.jit
def descriptor_kernel(source, row, out):
    out.store([row, 0], source.load([0, 0]))


@gluon.jit
def gluon_kernel(row, out):
    tma_store(out, [row, 0], gl.allocate_shared_memory(out.dtype, out.block_shape, out.layout))


def mixed(x, y, factor):
    first, second, out = allocate(x, 1000), allocate(x, 3, dtype=torch.int8), allocate(x, 4, 8)
    nested = None, (View(x, x.stride()), y, 1), (second, allocate(x, 0), 2.5, ())
    launch(mixed_kernel, (3, 2), nested, None, first[512:], factor, 1 << 40, True, SIZE=32)
    nested = None, (View(first, (1,)), x, -7), ()
    launch(mixed_kernel, (1, 2, 5), nested, None, out, -0.0, 16, False, 32, STEP=3, num_warps=2)
    return out, (None, allocate(x, 0))


def described(x):
    out = allocate(x, 128, 64)
    source, target = (TensorDescriptor.from_tensor(t, [8, 64]) for t in (x, out[64:]))
    launch(descriptor_kernel, (2,), source, 8, target)
    return out


def gluon_described(x):
    for target in x, allocate(x, 32, 64)[8:]:
        launch(gluon_kernel, (2,), 8, hopper.describe(target, (8, 64)))


def scale(x, **options):
    out = allocate(x, 1)
    launch(scale_kernel, (1,), x, out, 3.0, **options)
    return out


def python_runs(launcher, *args):
    """How many of five calls run the launcher's Python. All five must reach the driver."""
    counted = mock.Mock(wraps=launcher)
    call = planned(counted)
    assert all(cuda().watch(call, *args)[1] for _ in range(5))
    return counted.call_count


def test_pointers_tuples_scalars_and_scratch():
    check_replay(mixed, torch.zeros(2, 65)[:, 1], torch.zeros(3, dtype=torch.half), 0.1)


# Before sm_90 a descriptor reaches the kernel as a pointer and sizes.
@pytest.mark.parametrize("builds", [80, 90], indirect=True)
def test_tritons_descriptors(builds):
    check_replay(described, torch.zeros(16, 128, dtype=torch.half)[:, 64:])


def test_gluons_descriptors():
    check_replay(gluon_described, torch.zeros(16, 64, dtype=torch.bfloat16))


def test_a_wrong_replay_would_show():
    argument = recording.Recording._argument

    def at_the_start(self, arg):
        return argument(self, arg).replace("+ 8192", "+ 0")

    with (
        mock.patch.object(recording.Recording, "_argument", at_the_start),
        pytest.raises(AssertionError, match="differs in a replay"),
    ):
        check_replay(described, torch.zeros(16, 64, dtype=torch.half))


def test_a_launch_outside_a_plan_repeats_tritons(builds):
    x, out = torch.zeros(64), torch.zeros(64)
    source = TensorDescriptor.from_tensor(torch.zeros(16, 64), [8, 64])
    calls = [
        (descriptor_kernel, (2,), (source, 8, source), {}),
        *(
            (mixed_kernel, (3, 2), ((None, (View(y, (n,)),)), None, out, 0.5, 7, True), options)
            for y, n in [(x, 1), (x, 3), (x, 5), (x[1:], 3)]
            for options in [{"SIZE": 32}, {"SIZE": 32, "num_warps": 2}]
        ),
    ]
    for kernel, grid, args, options in calls * 2:
        _, (wanted,) = cuda().watch(partial(kernel[grid], **options, enable_fp_fusion=True), *args)
        _, (got,) = cuda().watch(partial(launch, **options), kernel, grid, *args)
        assert got._replace(stream=wanted.stream) == wanted
    assert len(builds) == 2 * len(calls) + 7  # Triton launched each of our seven variants once


def test_the_third_call_is_replayed():
    assert python_runs(scale, torch.zeros(1)) == 2


@pytest.mark.parametrize(
    "prepare", [torch.clone, lambda x: x[1:], lambda x: triton.reinterpret(x, tl.int32)]
)
def test_a_launch_on_other_tensors_is_not_replayed(prepare):
    def launcher(x):
        launch(scale_kernel, (1,), prepare(x), x, 3.0)

    assert python_runs(launcher, torch.zeros(2)) == 5


@pytest.mark.parametrize(("keeps", "runs"), [(True, 2), (False, 5)])
def test_large_scratch_is_planned_only_if_that_takes_no_more_memory(keeps, runs):
    def launcher(x):
        held = [allocate(x, recording.MAX_SCRATCH // 2)]
        launch(scale_kernel, (1,), x, held[0], 3.0)
        held *= keeps
        return scale(x)

    assert python_runs(launcher, torch.zeros(1)) == runs


def test_a_program_runs_the_plans_on_its_own_tensors():
    once = planned(scale)
    twice = mock.Mock(wraps=lambda x: once(once(x)), __name__="twice")
    with replaying():
        call = replayed(twice)
        for x in [torch.zeros(1) for _ in range(5)]:
            out, (first, second) = cuda().watch(call, x)
    pointers = [int.from_bytes(p, "little") for p in first.parameters[:2] + second.parameters[:2]]
    middle = cuda().allocations[0]
    assert pointers == [y.data_ptr() for y in (x, middle, middle, out)] and twice.call_count == 2


def test_the_off_switch(monkeypatch):
    monkeypatch.setenv("MIXKERN_HOST_CACHE", "0")
    monkeypatch.setattr(plans, "entry", runpy.run_path(cache.__file__)["entry"])
    assert python_runs(scale, torch.zeros(1)) == 5


def test_forgetting():
    call, x = planned(counted := mock.Mock(wraps=scale)), torch.zeros(1)
    for _ in range(2):
        for _ in range(3):
            call(x)
        cache.forget()
    assert counted.call_count == 4


@pytest.mark.parametrize(
    ("version", "runs"), [("3.6.0", 2), ("3.9.1+git12ab", 2), ("3.10.0", 5), ("4.0.0", 5)]
)
def test_plans_are_off_on_a_newer_triton(monkeypatch, version, runs):
    with mock.patch.object(triton, "__version__", version):
        monkeypatch.setattr(versions, "REPLAYABLE", runpy.run_path(versions.__file__)["REPLAYABLE"])
    assert python_runs(scale, torch.zeros(1)) == runs


def test_products_and_sums_fuse_unless_the_caller_refuses(builds, monkeypatch):
    monkeypatch.setenv("TRITON_DEFAULT_FP_FUSION", "0")
    scale(torch.zeros(1))
    scale(torch.zeros(1), enable_fp_fusion=False)
    assert ["fma.rn" in build.kernel.asm["ptx"] for build in builds] == [True, False]


def test_a_rehearsal_compiles_the_kernel_that_then_runs(builds, monkeypatch):
    monkeypatch.setattr(torch.Tensor, "is_cuda", True)
    _, (launched,) = cuda().watch(rehearsed(scale), torch.zeros(1, dtype=torch.float64))
    rehearsal, _ = builds
    assert rehearsal.kernel.result() is launched.kernel
