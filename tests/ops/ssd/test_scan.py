"""The scan's values and gradients, against the float64 recurrence."""

import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import mixkern
from tests.ops.recurrent.cases import EVERY_OPTION, SOFT, cut, plain_scan, scan_inputs
from tests.support import (
    BACKENDS,
    DEVICE,
    DTYPES,
    assert_accurate,
    check_against_reference,
    misaligned,
    needs_triton,
    randn,
    transposed,
)

FINAL = {"return_final_states": True}
every_backend = pytest.mark.parametrize("backend", BACKENDS)


def test_reference_on_a_case_small_enough_to_work_by_hand():
    x, B, C = (torch.tensor(v).double().view(1, 2, 1, 1) for v in ([1, 2], [3, 4], [5, 6]))
    dt, A = torch.tensor([[[1.0], [2.0]]]), torch.tensor([math.log(0.5)], dtype=torch.float64)
    y, final = mixkern.ssd(x, dt, A, B, C, D=torch.tensor([10.0]), **FINAL, backend="reference")
    # S = 1·1·3, then 3/4 + 2·2·4.
    assert y.flatten().tolist() == pytest.approx([3 * 5 + 10, 16.75 * 6 + 20])
    assert final.item() == pytest.approx(16.75)


def test_agrees_with_transformers():
    modeling = pytest.importorskip("transformers.models.mamba2.modeling_mamba2")
    inputs = {k: v.cpu() for k, v in scan_inputs(extras=["D", "dt_bias"]).items()}
    x, dt, A, B, C, D, dt_bias = inputs.values()
    expected = modeling.mamba2_chunk_scan(x, dt, A, B, C, 32, D=D, dt_bias=dt_bias, **SOFT, **FINAL)
    for out, want in zip(mixkern.ssd(**inputs, **SOFT, **FINAL), expected, strict=True):
        assert_accurate(out, want, torch.float32)


@every_backend
@pytest.mark.parametrize("dtype", DTYPES)
def test_no_option(backend, dtype):
    y = check_against_reference(mixkern.ssd, scan_inputs(dtype=dtype), backend, **SOFT)
    assert y.dtype == dtype and y.is_contiguous()


@every_backend
@pytest.mark.parametrize("dtype", DTYPES)
def test_every_option(backend, dtype):
    # The interpreter takes seconds a row, and all dtypes find their rows alike.
    rows = 1 if (DEVICE, backend) == ("cpu", "triton") and dtype != torch.float32 else 2
    inputs = scan_inputs(rows, 270, dtype=dtype, extras=EVERY_OPTION)
    _, final = check_against_reference(
        mixkern.ssd, inputs, backend, **SOFT, **FINAL, dt_limit=(0.05, 0.3)
    )
    assert final.dtype == torch.float32


@pytest.mark.parametrize("H", [10, 16, 34])
def test_the_torch_backend_takes_three_chunks_at_once_or_two_or_one(H):
    inputs = scan_inputs(T=7 * 64 + 5, H=H, P=4, N=8, extras=EVERY_OPTION)
    check_against_reference(mixkern.ssd, inputs, "torch", **SOFT, **FINAL)


def test_float64():
    inputs = {k: v.double() for k, v in scan_inputs(extras=EVERY_OPTION).items()}
    results = check_against_reference(mixkern.ssd, inputs, "torch", **SOFT, **FINAL)
    assert [out.dtype for out in results] == [torch.float64] * 2


@pytest.mark.slow
@every_backend
@pytest.mark.parametrize(
    ("P", "N", "dtype"),
    [
        (64, 128, torch.bfloat16),
        (64, 128, torch.float16),
        (64, 128, torch.float32),
        (80, 72, torch.bfloat16),
        (24, 256, torch.bfloat16),
        pytest.param(64, 256, torch.float16, marks=pytest.mark.gpu),  # see tests/ptxas_fault.py
        (35, 200, torch.float32),
        (1, 1, torch.bfloat16),
    ],
    ids=str,
)
def test_state_sizes_with_a_skip_for_each_channel(backend, P, N, dtype):
    inputs = scan_inputs(1, 200, 2, P, 1, N, dtype, ["initial_states"]) | {"D": randn(2, P)}
    check_against_reference(mixkern.ssd, inputs, backend, **SOFT, **FINAL)


@pytest.mark.gpu
@pytest.mark.parametrize("cuts", [None, [0, 1, 1, 130, 700, 6400]], ids=["pieces", "documents"])
def test_a_wide_state_with_every_option(cuts):
    sequences = cuts and len(cuts) - 1
    inputs = scan_inputs(1, 6400, 2, 80, 1, 208, torch.bfloat16, EVERY_OPTION, sequences)
    inputs["cu_seqlens"] = cuts and torch.tensor(cuts, device=DEVICE)
    check_against_reference(mixkern.ssd, inputs, "triton", gradients=False, **SOFT, **FINAL)


@pytest.mark.gpu
def test_a_large_call_in_float16(monkeypatch):
    monkeypatch.setattr("mixkern.ops.ssd.kernels.configs.HALF_WORK", 0)
    inputs = scan_inputs(2, 333, 4, 64, 2, 128, torch.float16, EVERY_OPTION)
    check_against_reference(mixkern.ssd, inputs, "triton", plain=plain_scan, **SOFT, **FINAL)
    inputs["x"][0, 200, 1, 5] = torch.nan
    inputs["initial_states"][1] *= 1e5  # past float16's range
    inputs["C"][1] /= 1e3
    check_against_reference(mixkern.ssd, inputs, "triton", gradients=False, **SOFT, **FINAL)


@pytest.mark.slow
@every_backend
@settings(max_examples=4)
@given(b=st.integers(1, 2), T=st.integers(1, 270), G=st.sampled_from([1, 2, 4]))
def test_any_length_and_grouping(backend, b, T, G):
    torch.manual_seed(T)
    inputs = scan_inputs(b, T, G=G, dtype=torch.bfloat16, extras=EVERY_OPTION)
    check_against_reference(mixkern.ssd, inputs, backend, plain=plain_scan, **SOFT, **FINAL)


@every_backend
@pytest.mark.parametrize("view", [misaligned, transposed])
def test_any_strides(backend, view):
    inputs = scan_inputs(dtype=torch.bfloat16, extras=EVERY_OPTION)
    check_against_reference(
        mixkern.ssd, {k: view(v) for k, v in inputs.items()}, backend, **SOFT, **FINAL
    )


@every_backend
def test_slices_of_one_projection_and_a_gradient_of_stride_zero(backend):
    inputs, fused = scan_inputs(dtype=torch.bfloat16), randn(2, 70, 192, dtype=torch.bfloat16)
    gradients = []
    for source, name in ((fused, backend), (fused.double(), "reference")):
        x, B, C = source.requires_grad_().split(64, -1)
        views = {
            "x": x.unflatten(2, (4, 16)),
            "B": B.unflatten(2, (2, 32)),
            "C": C.unflatten(2, (2, 32)),
        }
        y = mixkern.ssd(**inputs | views, **SOFT, backend=name)
        gradients += torch.autograd.grad(y.sum(), source)
    assert_accurate(*gradients, torch.bfloat16, gradient=True)


@every_backend
def test_two_calls_that_carry_the_state_equal_one(backend):
    inputs = scan_inputs(T=100, extras=EVERY_OPTION) | SOFT | FINAL
    head, state = mixkern.ssd(**cut(inputs, slice(37)), backend=backend)
    rest = cut(inputs, slice(37, 100)) | {"initial_states": state}
    tail, final = mixkern.ssd(**rest, backend=backend)
    expected = mixkern.ssd(**inputs, backend="reference")
    assert_accurate(torch.cat([head, tail], 1), expected[0], torch.float32)
    assert_accurate(final, expected[1], torch.float32)


@every_backend
def test_every_token_forgets_everything(backend):
    inputs = scan_inputs(T=65, dtype=torch.float16)
    inputs["A"].fill_(-16), inputs["dt"].fill_(50)
    check_against_reference(mixkern.ssd, inputs, backend)


@pytest.mark.slow
@every_backend
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_gradient_of_a_fast_decay(backend, dtype):
    inputs = scan_inputs(T=140, dtype=dtype)
    inputs["A"].fill_(-16), inputs["dt"].uniform_(0.5, 1.5)
    check_against_reference(mixkern.ssd, inputs, backend)


@every_backend
def test_one_huge_decay_spoils_nothing_after_it(backend):
    inputs = scan_inputs()
    inputs["dt"].abs_().mul_(1e-7)[:, 5] = 1.0
    inputs["x"][:, 5] = 0
    inputs["A"].fill_(-1e6)
    check_against_reference(mixkern.ssd, inputs, backend)


@every_backend
def test_growth_and_negative_steps(backend):
    inputs = scan_inputs() | {"dt": randn(2, 70, 4) / 5, "A": randn(4) / 2}
    check_against_reference(mixkern.ssd, inputs, backend, dt_limit=(-math.inf, math.inf))


@every_backend
def test_a_state_past_the_range_of_float16(backend):
    inputs = scan_inputs(T=140, dtype=torch.float16, extras=["initial_states"])
    inputs["initial_states"] *= 1e6
    inputs["C"] *= 1e-3
    check_against_reference(mixkern.ssd, inputs, backend, gradients=False, **SOFT, **FINAL)


@every_backend
def test_a_gate_that_brings_y_into_the_range_of_float16(backend):
    inputs = scan_inputs(T=9, dtype=torch.float16, extras=["z"])
    for name, factor in (("x", 100), ("B", 30), ("C", 30)):
        inputs[name] *= factor
    inputs["z"] -= 14
    check_against_reference(mixkern.ssd, inputs, backend, **SOFT)


@every_backend
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_nan_reaches_only_what_depends_on_it(backend, dtype):
    inputs = scan_inputs(dtype=dtype)
    inputs["x"][0, 20, 0, 3] = inputs["dt"][0, 30, 1] = math.nan
    inputs["B"][1, 40, 0, 7] = inputs["C"][1, 50, 1, 2] = math.nan
    y = check_against_reference(mixkern.ssd, inputs, backend, gradients=False, **SOFT)
    assert y[:, :20].isfinite().all() and y[0, 20:, 0, 3].isnan().all()


@needs_triton
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_a_long_row_is_scanned_in_pieces(dtype, short_spans):
    inputs = scan_inputs(1, 700, H=1, G=1, dtype=dtype, extras=EVERY_OPTION)
    check_against_reference(mixkern.ssd, inputs, "triton", gradients=False, **SOFT, **FINAL)
    assert short_spans.called


@pytest.mark.slow
@every_backend
def test_inputs_are_unchanged_and_gradients_repeat_bit_for_bit(backend):
    inputs = scan_inputs(dtype=torch.bfloat16, extras=EVERY_OPTION)
    copies = {k: v.clone() for k, v in inputs.items()}
    leaves = [v.requires_grad_() for v in inputs.values()]
    results = mixkern.ssd(**inputs, **SOFT, **FINAL, backend=backend)
    seeds = [torch.randn_like(out) for out in results]
    first, second = (torch.autograd.grad(results, leaves, seeds, retain_graph=True) for _ in "12")
    assert all(map(torch.equal, first, second))
    assert all(torch.equal(v, copies[k]) for k, v in inputs.items())


@pytest.mark.parametrize("backend", [*BACKENDS, "reference"])
@pytest.mark.parametrize("sizes", [{"b": 0}, {"T": 0}, {"N": 0}, {"P": 0}, {"H": 0}], ids=str)
def test_empty(backend, sizes):
    inputs = scan_inputs(**{"T": 3} | sizes, extras=EVERY_OPTION)
    check_against_reference(mixkern.ssd, inputs, backend, **SOFT, **FINAL)


def test_a_state_too_wide_for_the_kernels():
    inputs = scan_inputs(T=5, N=257)
    check_against_reference(mixkern.ssd, inputs, "torch", **SOFT)
    with pytest.raises(ValueError, match="cannot run ssd"):
        mixkern.ssd(**inputs, backend="triton")


@pytest.mark.gpu
def test_a_model_sized_row_in_pieces():
    inputs = scan_inputs(1, 6200, 6, 64, 1, 128, torch.bfloat16, ["D", "dt_bias"])
    check_against_reference(mixkern.ssd, inputs, "auto", **SOFT, **FINAL)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_a_view_that_ends_past_two_billion_elements(dtype):
    T, tail = 210_000, slice(-100, None)
    fused = torch.empty(1, T, 10_576, dtype=dtype, device=DEVICE)
    x, B, C, dt = fused[..., :196].normal_().requires_grad_().split([64, 64, 64, 4], -1)
    inputs = {"x": x.unflatten(2, (4, 16)), "dt": dt, "A": randn(4).abs().neg() - 1}
    inputs |= {"B": B.unflatten(2, (2, 32)), "C": C.unflatten(2, (2, 32))}
    # These heads forget within a few tokens, so the last 300 decide the last 100.
    short = {
        k: v.detach().double().requires_grad_() for k, v in cut(inputs, slice(-300, None)).items()
    }
    y, expected = mixkern.ssd(**inputs, **SOFT), mixkern.ssd(**short, **SOFT, backend="reference")
    assert_accurate(y[:, tail], expected[:, tail], dtype)
    names, seed = ("x", "dt", "B", "C"), torch.randn_like(y)
    ours = torch.autograd.grad(y, [inputs[k] for k in names], seed)
    exact = torch.autograd.grad(expected, [short[k] for k in names], seed[:, -300:].double())
    for name, got, want in zip(names, ours, exact, strict=True):
        assert_accurate(got[:, tail], want[:, tail], dtype, gradient=True, name=name)
