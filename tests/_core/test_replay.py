"""A replayed call gives what its function gives, and whatever could change that stops a replay."""

import contextlib
import inspect
import weakref
from functools import partial
from unittest import mock

import pytest
import torch
from torch.utils._pytree import tree_leaves
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import mixkern
from mixkern._core import checks
from mixkern._core.replay import MISSES, STRIDE, replayed
from mixkern._core.tracing import step
from tests.calls import CALLS
from tests.support import DEVICE, deterministic, needs_triton, randn, replaying
from tests.test_pytorch import copied, outcome

pytestmark = pytest.mark.compiles  # poisoning a buffer is a torch call that no program repeats


@pytest.fixture(autouse=True)
def _replaying():
    mixkern.rms_norm(randn(1, 4))  # on a GPU, this binds the thread's context
    with replaying():
        yield


def slow(name):
    return pytest.param(name, marks=pytest.mark.slow)


@needs_triton
@pytest.mark.parametrize("grad", [False, True])
@pytest.mark.parametrize(
    "name",
    [
        *("rms_norm", "rms_norm-heads", "gated_rms_norm", "rotary-norms", "glu", "append_paged"),
        *map(slow, ("attention", "attention_varlen", "attention_paged", "rotary", "ssd")),
        *map(slow, ("causal_conv1d", "causal_conv1d_step")),
        *map(slow, ("ssd_step", "indexer_scores", "sparse_attention", "moe_experts")),
    ],
)
def test_replays_match_bit_for_bit(name, grad, monkeypatch):
    call = CALLS[name]._replace(differentiable=grad and CALLS[name].differentiable)
    function = partial(call.function, backend="triton")
    if name == "sparse_attention":  # its target has no plan
        function = partial(function, return_target=False)
    cases = [call.inputs(5) for _ in range(6 if call.differentiable else 3)]
    if DEVICE == "cpu":  # or the checks of values would keep these calls from being replayed
        monkeypatch.setattr(torch.Tensor, "is_cpu", False)
        monkeypatch.setattr("mixkern._core.ops.are_plain_values", lambda _: True)
        monkeypatch.setattr("mixkern._core.replay._can_launch", lambda x: True)
    with deterministic() if DEVICE == "cuda" else contextlib.nullcontext():
        with mock.patch("mixkern._core.replay._can_launch", lambda x: False):
            expected = outcome(call, function, copied(cases[-1]))
        for inputs in cases[:-1]:
            outcome(call, function, inputs)
        versions = [cases[-1][x]._version for x in call.written]
        with mock.patch.object(checks.Arguments, "__init__", side_effect=AssertionError):
            got = outcome(call, function, cases[-1])
    torch.testing.assert_close(got, expected, rtol=0, atol=0, equal_nan=True)
    assert [cases[-1][x]._version - 1 for x in call.written] == versions


def counted(function):
    """It, replayed, and a list that grows whenever its Python runs."""
    runs = []

    def noting(*args, **kwargs):
        runs.append(None)
        return function(*args, **kwargs)

    return replayed(noting), runs


def scaled(x, y, factor=2):
    return step(lambda x, y: x * factor + y, x.view(x.shape), y)


def in_a_vmap(call, x, y):
    return torch.vmap(lambda x: call(x, y))(x[None])


def inside(context):
    def run(call, x, y):
        with context():
            return call(x, y)

    return run


CHANGES = {
    "shape": lambda call, x, y: call(x.view(1, 4, 4), y),
    "strides": lambda call, x, y: call(x.T, y),
    "dtype": lambda call, x, y: call(x.double(), y),
    "alignment": lambda call, x, y: call(randn(17)[1:].view(4, 4), y),
    "requires_grad": lambda call, x, y: call(x.requires_grad_(), y),
    "a negated view": lambda call, x, y: call(x._neg_view(), y),
    "a subclass": lambda call, x, y: call(x.as_subclass(type("Other", (torch.Tensor,), {})), y),
    "a scalar": lambda call, x, y: call(x, y, 3),
    "a keyword": lambda call, x, y: call(y=x, x=y),
    "vmap": in_a_vmap,
    "no_grad": inside(torch.no_grad),
    "inference_mode": inside(torch.inference_mode),
    "autocast": inside(partial(torch.autocast, DEVICE)),
    "deterministic": inside(deterministic),
    "a dispatch mode": inside(partial(FlopCounterMode, display=False)),
    "a function mode": inside(partial(torch.device, DEVICE)),
    "the profiler": inside(torch.autograd.profiler.profile),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_runs_the_function_again(change):
    call, runs = counted(scaled)
    for _ in range(4):
        x, y = randn(4, 4), randn(4, 4)
        assert torch.equal(call(x, y), 2 * x + y)
    assert len(runs) == 2
    CHANGES[change](call, x, y)
    assert len(runs) == 3


def test_equal_scalars_of_other_types_are_still_checked():
    for _ in range(3):
        mixkern.rms_norm(randn(2, 8), offset=1, backend="triton")
    with pytest.raises(TypeError, match="offset is True"):
        mixkern.rms_norm(randn(2, 8), offset=True, backend="triton")


OUTSIDE = torch.ones(4, device=DEVICE)


def without_grad(x, y):
    with torch.no_grad():
        return x.view(-1)


@pytest.mark.parametrize(
    "function",
    [
        lambda x, y: y if x.sum() > 0 else x,
        lambda x, y: x.view(-1)[y.to(torch.bool)],
        lambda x, y: x.new_zeros(4).add_(y),
        lambda x, y: scaled(x, OUTSIDE),
        lambda x, y: x.new_zeros(4).normal_(),
        without_grad,
    ],
    ids=["a value", "a mask", "in place", "another tensor", "random", "grad mode"],
)
def test_what_a_program_cannot_repeat_is_never_replayed(function):
    call, runs = counted(function)
    for _ in range(4):
        call(randn(4).requires_grad_(), randn(4))
    assert len(runs) == 4


def test_one_tensor_passed_twice_is_not_traced():
    call, _ = counted(scaled)
    x, y = randn(4), randn(4)
    for _ in range(3):
        call(x, x)
    assert torch.equal(call(x, y), 2 * x + y)


def test_a_program_frees_its_temporaries_and_keeps_no_tensor():
    seen = []

    def note(x):
        assert all(earlier() is None for earlier in seen[:-1])
        seen.append(weakref.ref(y := x + 1))
        return y

    call, runs = counted(lambda x: step(note, step(note, step(note, x))))
    for _ in range(3):
        given = weakref.ref(x := randn(4))
        assert torch.equal(call(x), x + 1 + 1 + 1)
        del x
        assert given() is None and seen[-1]() is None
    assert len(runs) == 2


@needs_triton
def test_a_replayed_node_under_checkpointing_and_a_second_derivative():
    norm = partial(mixkern.rms_norm, backend="triton")
    plain = partial(inspect.unwrap(mixkern.rms_norm), backend="triton")
    for _ in range(6):
        x, weight, seed = randn(3, 8).requires_grad_(), randn(8).requires_grad_(), randn(3, 8)
        y = checkpoint(norm, x, weight, use_reentrant=False)
        got, expected = (torch.autograd.grad(z, (x, weight), seed) for z in (y, plain(x, weight)))
        assert all(map(torch.equal, tree_leaves(got), tree_leaves(expected)))
    (dx,) = torch.autograd.grad(norm(x, weight), x, seed, create_graph=True)
    with pytest.raises(RuntimeError, match="second derivatives"):
        dx.sum().backward()


def test_a_call_is_still_learned_after_many_that_never_recurred():
    function, runs = counted(lambda x: x.sum(0))
    for size in range(1, 2 * MISSES):
        function(randn(size))
    x = randn(3, 4)
    for _ in range(3 * STRIDE):
        function(x)
    runs.clear()
    for _ in range(STRIDE):
        assert torch.equal(function(x), x.sum(0))
    assert not runs
