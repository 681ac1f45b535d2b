"""A hyper-connection's values and gradients."""

from functools import partial

import pytest
import torch

from mixkern import hyper_collapse, hyper_mix
from tests.ops.hyper.cases import connection, mixture
from tests.ops.layers import check_leaves_alone, kept_bytes
from tests.support import (
    BACKENDS,
    DEVICE,
    assert_accurate,
    check_against_reference,
    check_plan,
    misaligned,
    needs_triton,
    randn,
    transposed,
)

BF16 = torch.bfloat16
HALVES = [BF16, pytest.param(torch.float16, marks=pytest.mark.slow)]
collapse = partial(hyper_collapse, iterations=3)
every_backend = pytest.mark.parametrize("backend", BACKENDS)
both_halves = pytest.mark.parametrize(
    ("function", "inputs"), [(collapse, connection), (hyper_mix, mixture)], ids=["collapse", "mix"]
)


def outcome(tensors, seed, backend):
    """The results of a whole connection around an identity, and its gradients."""
    leaves = [x.detach().requires_grad_() for x in tensors.values()]
    post, comb, branch = hyper_collapse(*leaves, backend=backend)
    out = hyper_mix(leaves[0], branch, post, comb, backend=backend)
    return (post, comb, out), torch.autograd.grad(out, leaves, seed.to(out.dtype))


@every_backend
@both_halves
@pytest.mark.parametrize("dtype", [torch.float32, *HALVES], ids=str)
def test_dtypes(backend, function, inputs, dtype):
    check_against_reference(function, inputs(2, 9, 4, 80, dtype=dtype), backend)


@every_backend
@both_halves
@pytest.mark.parametrize(
    "shape",
    [
        (5, 1, 7),
        (2, 530),  # one token, whose sums several programs share
        (3, 3, 40),
        pytest.param((150, 2, 24), marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_shapes(backend, function, inputs, shape):
    options = {"eps": 0.1} if function is collapse else {}  # or one stream's comb is a constant
    check_against_reference(function, inputs(*shape), backend, **options)


@every_backend
@pytest.mark.parametrize(("iterations", "eps"), [(1, 0.3), (4, 0.0), (20, 1e-6)])
def test_iterations_and_eps(backend, iterations, eps):
    options = {"iterations": iterations, "eps": eps, "norm_eps": 10 * eps}
    check_against_reference(hyper_collapse, connection(3, 3, 40), backend, **options)


@every_backend
def test_large_logits_and_a_token_of_zeros(backend):
    tensors = connection(3, 3, 40)
    tensors["base"][[0, 1, 3, 4, 6, 10]] = torch.tensor([200.0, -200] * 3, device=DEVICE)
    tensors["streams"][1] = 0
    check_against_reference(collapse, tensors, backend)


@every_backend
@pytest.mark.parametrize("dtype", HALVES, ids=str)
def test_16_bit_streams_leave_the_weights_float32s_accuracy(backend, dtype):
    tensors = connection(2, 9, 4, 80, dtype=dtype)
    tensors["fn"] /= 1e4  # where float16 has few bits
    tensors["scale"] *= 1e4
    weights = [tensors[name].requires_grad_() for name in ("fn", "base", "scale")]
    seeds = randn(2, 9, 4), randn(2, 9, 4, 4), randn(2, 9, 80, dtype=dtype)
    got, wanted = (collapse(**tensors, backend=name) for name in (backend, "reference"))
    assert [x.dtype for x in got] == [torch.float32, torch.float32, dtype]
    for out, want in zip(got[:2], wanted[:2], strict=True):
        assert_accurate(out, want, torch.float32)
    for out, want in zip(
        *(torch.autograd.grad(x, weights, seeds) for x in (got, wanted)), strict=True
    ):
        assert_accurate(out, want, torch.float32, gradient=True)


@every_backend
@pytest.mark.parametrize("learner", ["streams", "fn"])
def test_the_other_inputs_are_frozen(backend, learner):
    frozen = connection(3, 3, 40)
    tensors = {learner: frozen.pop(learner)}

    def call(**given):
        return collapse(**{k: v.to(given[learner].dtype) for k, v in frozen.items()}, **given)

    check_against_reference(call, tensors, backend)


@every_backend
@both_halves
@pytest.mark.parametrize("view", [misaligned, transposed])
def test_any_strides(backend, function, inputs, view):
    tensors = {name: view(x) for name, x in inputs(2, 3, 2, 24, dtype=BF16).items()}
    check_against_reference(function, tensors, backend)


@pytest.mark.parametrize("backend", [*BACKENDS, "reference"])
@both_halves
@pytest.mark.parametrize("shape", [(2, 0, 4, 8), (3, 4, 0)], ids=str)
def test_empty(backend, function, inputs, shape):
    check_against_reference(function, inputs(*shape), backend)


@every_backend
@both_halves
def test_inputs_and_the_incoming_gradient_stay_as_they_were(backend, function, inputs):
    check_leaves_alone(function, inputs(3, 3, 40), backend=backend)


@pytest.mark.parametrize(
    ("function", "inputs", "floats"), [(collapse, connection, 32), (hyper_mix, mixture, 0)]
)
def test_only_the_inputs_and_a_few_floats_for_each_token_are_kept(function, inputs, floats):
    tensors = inputs(2, 9, 4, 80, dtype=BF16)
    assert (
        kept_bytes(function, tensors) == sum(x.nbytes for x in tensors.values()) + 18 * floats * 4
    )


@needs_triton
@both_halves
def test_more_streams_than_the_kernels_take(function, inputs):
    check_against_reference(function, inputs(3, 5, 8), "torch")
    with pytest.raises(ValueError, match="N is 5; the kernels take at most 4"):
        function(**inputs(3, 5, 8), backend="triton")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"streams": randn(8)}, "streams has shape"),
        ({"streams": randn(3, 0, 8)}, "N at least 1"),
        ({"fn": randn(24, 8)}, "fn has shape"),
        ({"base": randn(16)}, "base has shape"),
        ({"scale": randn(1)}, "scale has shape"),
        ({"iterations": 0}, "iterations is 0"),
        ({"eps": -1.0}, "eps is -1.0"),
        ({"branch": randn(3, 1, 8)}, "branch has shape"),
        ({"branch": randn(3, 8).half()}, "branch has dtype"),
        ({"post": randn(4)}, "post has shape"),
        ({"comb": randn(3, 16)}, "comb has shape"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_arguments(change, message):
    mixes = change.keys() & {"branch", "post", "comb"}
    function, inputs = (hyper_mix, mixture) if mixes else (hyper_collapse, connection)
    with pytest.raises(ValueError, match=message):
        function(**inputs(3, 4, 8) | change)


@pytest.mark.gpu
@both_halves
def test_repeated_calls_follow_a_plan(function, inputs):
    check_plan(function, lambda: inputs(2, 9, 4, 80, dtype=BF16))


@pytest.mark.slow
@needs_triton
@pytest.mark.parametrize("dtype", [BF16, torch.float32], ids=str)
def test_the_real_width(dtype):
    shape = (2100 if DEVICE == "cuda" else 3, 4, 4096)
    tensors, seed = connection(*shape, dtype=dtype), randn(*shape, dtype=dtype)
    results, grads = outcome(tensors, seed, "triton")
    expected, wanted = outcome({k: x.double() for k, x in tensors.items()}, seed, "reference")
    for out, want in zip(results, expected, strict=True):
        assert_accurate(out, want, out.dtype)
    for name, grad, want in zip(tensors, grads, wanted, strict=True):
        assert_accurate(grad, want, dtype, gradient=True, name=name)
    torch.testing.assert_close(outcome(tensors, seed, "triton"), (results, grads), rtol=0, atol=0)


@pytest.mark.gpu
def test_streams_that_end_past_two_billion_elements():
    tensors, seed = connection(1, 4, 4096), randn(4, 4096, dtype=BF16)
    streams = torch.empty(131_100, 4, 4096, dtype=BF16, device=DEVICE).normal_()

    def tail(x, backend):
        results, grads = outcome(tensors | {"streams": x}, seed.expand_as(x), backend)
        return results[2][-8:], grads[0][-8:]

    (out, grad), (want, wanted) = tail(streams, "auto"), tail(streams[-8:].double(), "reference")
    assert_accurate(out, want, BF16)
    assert_accurate(grad, wanted, BF16, gradient=True)
