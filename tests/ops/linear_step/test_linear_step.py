import logging

import pytest
import torch
import torch.nn.functional as F

from mixkern import linear_step
from mixkern._core.accuracy import relative_error
from tests.support import (
    BACKENDS,
    DEVICE,
    DTYPES,
    assert_accurate,
    misaligned,
    needs_triton,
    randn,
    replayed,
    replays_only,
    transposed,
)

BF16, F16 = torch.bfloat16, torch.float16
every_backend = pytest.mark.parametrize("backend", BACKENDS)


def layer(rows, K, widths, extras="", dtype=BF16):
    """The first weight never has a bias, so that a bias on the wrong columns shows."""
    call = {
        "x": randn(rows, 1, K, dtype=dtype),
        "weights": [(randn(N, K) / max(K, 1) ** 0.5).to(dtype) for N in widths],
    }
    if "bias" in extras:
        call["biases"] = [None, *(randn(N, dtype=dtype) for N in widths[1:])]
    if "norm" in extras:
        call["x"] *= 5
        call["norm_weight"] = randn(K, dtype=dtype)
    if "gate" in extras:
        call["activation"] = "silu"
    if "residual" in extras:
        call["residual"] = randn(
            rows, 1, widths[0] if "gate" in extras else sum(widths), dtype=dtype
        )
    return call


def exact(call):
    wide = {"x": call["x"].double(), "weights": [w.double() for w in call["weights"]]}
    if "residual" in call:
        wide["residual"] = call["residual"].double()
    return linear_step(**call | wide, backend="reference")


def check(call, backend):
    out = linear_step(**call, backend=backend)
    assert out.dtype == call["x"].dtype and out.is_contiguous()
    assert_accurate(out, exact(call), out.dtype)
    return out


@every_backend
@pytest.mark.parametrize("rows", [1, 3, 32, 33])
@pytest.mark.parametrize(
    ("K", "widths", "extras"),
    [(2880, (9, 1, 4, 7), "norm bias residual"), (1024, (18, 18), "norm gate bias")],
    ids=["four", "gated"],
)
def test_any_number_of_rows(backend, rows, K, widths, extras):
    check(layer(rows, K, widths, extras), backend)


@every_backend
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("rows", "K", "N"), [(1, 37, 5), (2, 37, 5), (17, 328, 700)])
def test_odd_sizes_in_every_dtype(backend, dtype, rows, K, N):
    check(layer(rows, K, (N,), "residual", dtype), backend)


@every_backend
@pytest.mark.parametrize(("rows", "activation"), [(1, "gelu"), (2, "gelu_tanh")])
def test_the_other_gates_and_a_norm_with_an_offset(backend, rows, activation):
    call = layer(rows, 64, (6, 6), "norm gate residual", F16)
    options = {"activation": activation, "eps": 3.0, "offset": 1.0, "biases": [randn(6), None]}
    check(call | options | {"norm_weight": randn(64)}, backend)


@every_backend
@pytest.mark.parametrize("rows", [1, 3])
def test_views_and_inputs_that_stay_unchanged(backend, rows):
    call = layer(rows, 1024, (18, 18), "norm gate bias")
    expected = check(call, backend)
    views = {name: misaligned(call[name]) for name in ("x", "norm_weight")}
    halves = torch.cat(call["weights"]).chunk(2)
    assert torch.equal(check(call | views | {"weights": halves}, backend), expected)
    residual = misaligned(randn(rows, 1, 18, dtype=BF16))
    before = residual.clone()
    for view in transposed, misaligned:
        check(call | {"weights": [view(w) for w in halves], "residual": residual}, backend)
    assert torch.equal(residual, before)


@every_backend
def test_nan_stays_in_its_row_and_its_column(backend):
    call = layer(3, 2880, (9, 1, 4, 7), "norm bias residual")
    call["x"][1, 0, 0] = call["weights"][0][8, 0] = torch.nan
    assert check(call, backend).isnan().sum() == 21 + 2


@every_backend
@pytest.mark.parametrize("rows", [1, 2])
def test_float16_rows_whose_product_with_the_gains_would_overflow(backend, rows):
    call = layer(rows, 64, (6, 6), "norm", F16)
    check(call | {"x": call["x"].sign() * 6e4, "norm_weight": call["norm_weight"] * 20}, backend)


@every_backend
@pytest.mark.parametrize(("rows", "K", "widths"), [(0, 8, (3,)), (1, 0, (3,)), (1, 8, (0, 3))])
def test_empty_inputs(backend, rows, K, widths):
    check(layer(rows, K, widths, "bias residual"), backend)


@every_backend
@pytest.mark.parametrize("rows", [1, 3])
def test_it_is_as_accurate_as_the_stock_modules(backend, rows):
    call = layer(rows, 1024, (18, 18), "norm gate bias")
    normed = F.rms_norm(call["x"].float(), (1024,), eps=1e-6).to(BF16) * call["norm_weight"]
    gate, up = map(F.linear, [normed] * 2, call["weights"], call["biases"])
    stock = relative_error(F.silu(gate) * up, exact(call))
    assert relative_error(check(call, backend), exact(call)) <= 2 * stock


def test_one_weight_needs_no_list_and_gets_no_gradient():
    x, linear = randn(2, 8), torch.nn.Linear(8, 3, device=DEVICE)
    out = linear_step(x, linear.weight, linear.bias)
    torch.testing.assert_close(out, linear(x))
    assert not out.requires_grad
    with torch.autocast(DEVICE, BF16):
        assert linear_step(x, linear.weight).dtype == BF16


@needs_triton
@pytest.mark.parametrize(("rows", "choice"), [(1, "vector"), (32, "matrix"), (33, "None")])
def test_which_kernel_runs(caplog, rows, choice):
    with caplog.at_level(logging.DEBUG, "mixkern"):
        linear_step(**layer(rows, 1024, (18, 18), "norm gate bias"), backend="triton")
    (line,) = [line for line in caplog.messages if line.startswith("linear_step")]
    assert choice in line.partition("->")[2]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"weights": []}, "weights has 0 matrices"),
        ({"weights": [torch.ones(3, 8)] * 5}, "weights has 5 matrices"),
        ({"weights": [torch.ones(3, 7)]}, r"weights\[0\] has shape \(3, 7\)"),
        ({"weights": [torch.ones(3, 8).half()]}, r"weights\[0\] has dtype"),
        ({"weights": None}, "needs to be a tensor"),
        ({"biases": [None, None]}, "biases has 2 entries"),
        ({"biases": torch.ones(4)}, r"biases\[0\] has shape \(4,\)"),
        ({"norm_weight": torch.ones(3)}, "norm_weight has shape"),
        ({"activation": "silu"}, "two of one shape"),
        ({"activation": "relu"}, "activation is 'relu'"),
        ({"residual": torch.ones(2, 8)}, r"it needs \(2, 3\)"),
    ],
)
def test_bad_arguments(change, message):
    with pytest.raises((ValueError, TypeError), match=message):
        linear_step(**{"x": torch.ones(2, 8), "weights": [torch.ones(3, 8)]} | change)


@pytest.mark.gpu
@pytest.mark.parametrize("rows", [1, 3])
def test_a_plan_in_a_graph_repeats_bit_for_bit(rows):
    call, other = (layer(rows, 2880, (9, 1, 4, 7), "norm bias residual") for _ in range(2))
    expected = check(call, "triton")
    check(other, "triton")
    with replays_only():
        replay = replayed(lambda: linear_step(**other))
        assert torch.equal(linear_step(**call), expected)
    other["x"].copy_(call["x"])
    assert torch.equal(replay(), check(other, "triton"))


@pytest.mark.gpu
@pytest.mark.parametrize("rows", [1, 2])
def test_a_weight_of_more_than_2_to_the_31_elements(rows):
    weight = torch.zeros(2**19 + 64, 4096, dtype=BF16, device=DEVICE)
    x = randn(rows, 4096, dtype=BF16)
    weight[-64:].normal_()
    assert_accurate(linear_step(x, weight)[:, -64:], x.double() @ weight[-64:].double().T, BF16)
