"""What the test modules share."""

import contextlib
import importlib.util
from unittest import mock

import pytest
import torch

from mixkern._core import replay
from mixkern._core.accuracy import BOUND_16, error_bound, relative_error
from mixkern._device import plans

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
DTYPES = [
    pytest.param(getattr(torch, name), id=name) for name in ("float32", "bfloat16", "float16")
]

needs_triton = pytest.mark.skipif(not importlib.util.find_spec("triton"), reason="needs Triton")
BACKENDS = ["torch", pytest.param("triton", marks=needs_triton)]


def randn(*shape, dtype=torch.float32):
    """Drawn on the CPU, so that a test sees the same numbers on every device."""
    return torch.randn(shape).to(DEVICE, dtype)


def assert_accurate(out, expected, dtype, *, gradient=False, name="result", bound_16=BOUND_16):
    """Hold `out` to the promised accuracy for main inputs of `dtype`."""
    error, bound = relative_error(out, expected), error_bound(dtype, gradient, bound_16)
    assert error <= bound, f"{name}: error {error:.2e} is over {bound:.0e}"


@contextlib.contextmanager
def replaying():
    """Inside, a call's second run is traced and later ones are replayed, on the CPU too."""
    with contextlib.ExitStack() as stack:
        stack.enter_context(mock.patch.object(replay, "PATIENCE", 2))
        if DEVICE == "cpu":
            stack.enter_context(mock.patch.object(replay, "_can_launch", lambda x: x.is_cpu))
        yield


def misaligned(x):
    """x's values in a view with an unaligned start, odd strides and NaN between its rows."""
    room = x.new_full((*x.shape[:-1], x.shape[-1] + 3), torch.nan)
    return room[..., 1:-2].copy_(x)


def transposed(x):
    """x's values in a view whose axes lie in memory in reverse order."""
    axes = list(reversed(range(x.ndim)))
    return x.permute(axes).contiguous().permute(axes)


def check_against_reference(
    function, tensors, backend, *, gradients=True, plain=None, bound_16=BOUND_16, **options
):
    """Compare a call's results and gradients with the reference's, on the same inputs in float64.

    `tensors` maps argument names to tensors; the first is the main input. Returns the results.
    `plain` is the call in plain PyTorch at the inputs' dtypes. Given it, a parameter's gradient,
    which is a cancelling sum over all tokens, may instead be within twice its error.
    """
    dtype = next(iter(tensors.values())).dtype
    floats = [k for k, x in tensors.items() if x is not None and x.is_floating_point()]
    ours = tensors | {k: tensors[k].detach().requires_grad_(gradients) for k in floats}
    exact = tensors | {k: tensors[k].detach().double().requires_grad_(gradients) for k in floats}
    returned = function(**ours, **options, backend=backend)
    results, expected = _tuple(returned), _tuple(function(**exact, **options, backend="reference"))
    for i, (out, want) in enumerate(zip(results, expected, strict=True)):
        assert_accurate(out, want, dtype, name=f"result {i}", bound_16=bound_16)
    if gradients:
        seeds = [torch.randn(out.shape).to(out) for out in results]
        got = torch.autograd.grad(results, [ours[k] for k in floats], seeds)
        wanted = torch.autograd.grad(
            expected,
            [exact[k] for k in floats],
            [s.double() for s in seeds],
            materialize_grads=True,
        )
        for name, grad, want in zip(floats, got, wanted, strict=True):
            error = relative_error(grad, want)
            if plain and grad.ndim == 1 and error > error_bound(dtype, gradient=True):
                (theirs,) = torch.autograd.grad(plain(**ours, **options), ours[name], seeds)
                assert error <= 2 * relative_error(theirs, want), f"gradient of {name}: {error:.2e}"
                continue
            assert_accurate(grad, want, dtype, gradient=True, name=f"gradient of {name}")
    return returned


def check_plan(function, make_inputs, **options):
    """From its third call with the same shapes, a launcher is replayed from a plan."""
    for _ in range(2):
        check_against_reference(function, make_inputs(), "triton", **options)
    with replays_only():
        check_against_reference(function, make_inputs(), "triton", **options)


@contextlib.contextmanager
def replays_only():
    """Inside, a launch that does not come from a plan fails."""
    refusal = mock.Mock(side_effect=AssertionError("not planned"))
    with (
        mock.patch("triton.JITFunction.run", refusal),
        mock.patch.object(plans, "_unplanned", refusal),
    ):
        yield


@contextlib.contextmanager
def deterministic():
    torch.use_deterministic_algorithms(True, warn_only=True)  # cuBLAS would raise in the reference
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(False)


def replayed(call):
    """Capture `call` in a CUDA graph. Returns a function that replays it and gives its results."""
    call()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = call()

    def replay():
        graph.replay()
        return results

    return replay


def _tuple(results):
    return results if isinstance(results, tuple) else (results,)
