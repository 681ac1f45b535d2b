import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.flop_counter import FlopCounterMode

from mixkern import attention
from mixkern.ops.attention import portable
from mixkern.ops.attention.inputs import Rule
from tests.ops.attention.cases import (
    BF16,
    check,
    check_blind_rows,
    check_dropout,
    check_padded_queries,
    check_repeats,
    inputs,
    ints,
)
from tests.support import (
    BACKENDS,
    DEVICE,
    DTYPES,
    assert_accurate,
    check_plan,
    misaligned,
    needs_triton,
    randn,
    replayed,
    transposed,
)

backends = pytest.mark.parametrize("backend", BACKENDS)


@backends
@pytest.mark.parametrize("dtype", DTYPES)
def test_every_option_at_once(backend, dtype):
    tensors = inputs(D=40, Dv=24, dtype=dtype) | {"bias": randn(2, 1, 70, 90)}
    bounds = {"kv_start": ints(0, 13), "kv_end": ints(90, 71), "q_offset": ints(20, 5)}
    check(tensors, backend, causal=True, window=37, softcap=3.0, scale=0.3, **bounds)


@backends
def test_the_largest_softcap_is_none(backend):
    tensors = inputs(B=1, Tq=3) | {"backend": backend}
    capped = attention(**tensors, softcap=torch.finfo(torch.float32).max)
    assert torch.equal(capped, attention(**tensors))


def test_float64_stays_float64():
    tensors = {name: x.double() for name, x in inputs().items()}
    out, lse = check(tensors, "torch", causal=True, softcap=5.0)
    assert out.dtype == lse.dtype == torch.float64


@backends
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"causal": True},
        {"causal": True, "window": 2},
        {"window": 20},
        {"window": (5, 40)},
        {"window": (-1, 3)},
        {"window": (3, -1)},
        {"causal": True, "window": 10**30},
        {"causal": True, "q_offset": -30},
        {"window": (2**40, 0), "q_offset": 2**40 + 9},
        {"causal": True, "kv_start": 7, "kv_end": 81},
        {"kv_start": -5, "kv_end": 1000},
        {"kv_start": 50, "kv_end": 20},
        {"scale": -0.2},
        {"causal": True, "scale": 0.0},
    ],
    ids=str,
)
def test_masks_and_scales(backend, options):
    check(inputs(B=1, Tq=100, Tk=140, Hq=2, Hkv=1), backend, **options)


@pytest.mark.slow
@backends
@settings(max_examples=10)
@given(data=st.data())
def test_any_lengths_and_bounds(backend, data):
    Tq, Tk = data.draw(st.integers(1, 150)), data.draw(st.integers(1, 300))
    pair = st.tuples(st.integers(-20, Tk + 20), st.integers(-20, Tk + 20))
    start, end, offset = (ints(*data.draw(pair)) for _ in range(3))
    window = data.draw(st.tuples(st.integers(-1, 200), st.integers(-1, 50)))
    tensors = inputs(Tq=Tq, Tk=Tk, Hq=2, Hkv=1)
    j = torch.arange(Tk, device=DEVICE)
    absent = (j < start[:, None] // 3) | (j >= end[:, None])
    tensors["k"][absent] = tensors["v"][absent] = torch.nan
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(portable, "MAX_ROWS", 32)
        check(tensors, backend, window=window, kv_start=start // 3, kv_end=end, q_offset=offset)


@backends
@pytest.mark.parametrize(
    ("Hq", "Hkv", "D", "Dv"), [(3, 3, 1, 5), (6, 2, 80, 80), (12, 2, 256, 192)]
)
def test_head_counts_and_sizes(backend, Hq, Hkv, D, Dv):
    check(inputs(B=1, Hq=Hq, Hkv=Hkv, D=D, Dv=Dv), backend, causal=True)


@needs_triton
@pytest.mark.parametrize(
    ("Tq", "D", "dtype"),
    [(70, 128, torch.float32), (20, 256, torch.float32), (2, 256, BF16)],
    ids=str,
)
def test_tiles_for_wide_heads(Tq, D, dtype):
    check(inputs(B=1, Tq=Tq, D=D, dtype=dtype), "triton", causal=True, softcap=1e4)


@needs_triton
@pytest.mark.parametrize(
    ("Tq", "D", "Dv", "dtype"),
    [(70, 512, 512, BF16), (12, 300, 40, torch.float16), (2, 24, 500, BF16)],
    ids=str,
)
def test_heads_above_256(Tq, D, Dv, dtype):
    tensors = inputs(B=1, Tq=Tq, Hq=2, Hkv=1, D=D, Dv=Dv, dtype=dtype)
    check(tensors, "triton", causal=True)
    check_dropout(attention, tensors | {"bias": randn(Tq, 90)}, "triton", window=40, softcap=5.0)


@needs_triton
@pytest.mark.parametrize(("limit", "dtype"), [(512, BF16), (256, torch.float32)], ids=str)
def test_heads_past_the_kernels_limit(limit, dtype):
    tensors = inputs(B=1, D=limit + 1, dtype=dtype)
    with pytest.raises(ValueError, match=f"is {limit + 1}; the kernels take at most {limit}"):
        attention(**tensors, backend="triton")
    check(tensors, "torch")


@backends
@pytest.mark.parametrize("shape", [(), (90,), (2, 1, 70, 1)], ids=str)
def test_bias_broadcasts(backend, shape):
    check(inputs(dtype=torch.float16) | {"bias": randn(*shape)}, backend, causal=True)


@pytest.mark.parametrize("backend", [*BACKENDS, "reference"])
def test_nan_in_queries_that_the_bias_hides(backend):
    blind, bias = randn(1, 70) > 1, randn(1, 1, 70, 90)
    bias[:, :, blind[0], :60] = -math.inf  # causality hides the rest
    blind[:, 40:] = False
    check_blind_rows(inputs(B=1) | {"bias": bias}, backend, blind, causal=True, softcap=20.0)


@pytest.mark.parametrize("backend", [*BACKENDS, "reference"])
def test_nan_in_padded_queries(backend):
    check_padded_queries(backend, 70)


@backends
def test_bias_hides_keys_and_whole_rows(backend):
    bias = randn(4, 70, 90).masked_fill(randn(4, 70, 90) > 0, -math.inf)
    bias[:, 3] = bias[:, 5, :80] = -math.inf
    bias[:, 7] = torch.finfo(torch.float32).min
    tensors = inputs() | {"bias": bias, "sinks": torch.full((4,), -math.inf, device=DEVICE)}
    out, lse = check(tensors, backend)
    assert not out[:, 3].any() and lse[:, :, 3].isneginf().all()


@backends
@pytest.mark.filterwarnings("ignore:invalid value")
def test_an_infinite_logit_shows(backend):
    bias = randn(3, 90)
    bias[1, 7] = math.inf
    out, _ = check(inputs(B=1, Tq=3) | {"bias": bias}, backend, gradients=False)
    assert out[:, 1].isnan().all() and out[:, ::2].isfinite().all()


@backends
@pytest.mark.parametrize("view", [misaligned, transposed])
def test_any_strides(backend, view):
    check({name: view(x) for name, x in inputs().items()}, backend, causal=True)


@backends
def test_fused_projection_and_interleaved_cache(backend):
    q = randn(2, 70, 8, 64, dtype=BF16)[:, :, :4]
    k, v = randn(2, 90, 2, 2, 64, dtype=BF16).unbind(3)
    check({"q": q, "k": k, "v": v, "sinks": randn(8)[::2]}, backend, causal=True)


@backends
@pytest.mark.parametrize("as_tensor", [False, True])
def test_nan_in_unused_cache_slots(backend, as_tensor):
    tensors = inputs(B=1, Tq=3, Tk=128)
    tensors["k"][:, 33:] = tensors["v"][:, 33:] = torch.nan
    out, _ = check(tensors, backend, causal=True, kv_end=ints(33) if as_tensor else 33)
    assert out.isfinite().all()


@backends
def test_extreme_bounds_are_clipped(backend):
    most, least = 2**63 - 1, -(2**63)
    bounds = {"kv_start": (least, 3), "kv_end": (most, 2**32), "q_offset": (most, least)}
    bounds = {name: ints(*pair, dtype=torch.int64) for name, pair in bounds.items()}
    out, _ = check(inputs(), backend, causal=True, **bounds)
    assert out[0].all() and not out[1].any()


@backends
def test_more_causal_queries_than_keys(backend):
    out, _ = check(inputs(Tk=1), backend, causal=True)
    assert not out[:, :69].any() and out[:, 69].all()


@backends
def test_sink_counts_once_in_windowed_decode(backend):
    tensors = inputs(Tq=1, Tk=4096) | {"sinks": torch.full((4,), 5.0, device=DEVICE)}
    check(tensors, backend, causal=True, window=16)


@backends
def test_infinite_sinks(backend):
    sinks = torch.tensor([-math.inf, math.inf, 1e4, -1e4], device=DEVICE)
    out, lse = check(inputs(Tq=100) | {"sinks": sinks}, backend, causal=True)
    assert not out[:, :, 1].any()
    assert torch.equal(lse[0, :, 0], sinks)  # the first row sees no key


@backends
def test_smooth_softmax_over_very_low_logits(backend):
    q, k, v, _ = inputs().values()
    q, k = q.abs() + 4, -k.abs() - 4
    out, lse = attention(q, k, v, smooth_softmax=True, return_lse=True, backend=backend)
    assert out.abs().max() < 1e-6 and lse.abs().max() < 1e-6


@backends
def test_parts_merge_by_their_lse(backend):
    q, k, v, sinks = inputs().values()
    common = {"causal": True, "q_offset": 20, "return_lse": True}
    a, lse_a = attention(q, k, v, kv_end=41, sinks=sinks, **common, backend=backend)
    b, lse_b = attention(q, k, v, kv_start=41, **common, backend=backend)
    shares = torch.stack([lse_a, lse_b]).softmax(0).mT[..., None]
    whole, _ = attention(q, k, v, sinks=sinks, **common, backend="reference")
    assert_accurate(a * shares[0] + b * shares[1], whole, BF16)


@backends
@pytest.mark.parametrize("sizes", [{"B": 0}, {"Tq": 0}, {"Tk": 0}], ids=str)
def test_empty_inputs(backend, sizes):
    out, _ = check(inputs(**sizes), backend, causal=True)
    assert not out.any()


@backends
def test_autocast_casts_only_the_main_inputs(backend):
    q, k, v, sinks = inputs(dtype=torch.float32).values()
    with torch.autocast(DEVICE, BF16):
        out = attention(q.requires_grad_(), k, v, sinks=sinks, backend=backend)
        out.sum().backward()
    plain = attention(q.to(BF16), k.to(BF16), v.to(BF16), sinks=sinks, backend=backend)
    assert torch.equal(out, plain) and q.grad.dtype == torch.float32


def test_a_gradient_penalty_raises():
    q, k, v, _ = inputs(B=1).values()
    out = attention(q.requires_grad_(), k, v, backend="torch")
    (dq,) = torch.autograd.grad(out.sum(), q, create_graph=True)
    assert torch.equal(dq, torch.autograd.grad(out.sum(), q, retain_graph=True)[0])
    with pytest.raises(RuntimeError, match="second derivatives"):
        torch.autograd.grad(out.sum() + dq.square().sum(), q)


@pytest.mark.slow
@backends
@pytest.mark.compiles
def test_compiles_whole_with_changing_lengths(backend):
    def call(q, kv, sinks, end):
        options = {"causal": True, "window": 30, "kv_end": end, "return_lse": True}
        out, lse = attention(q, kv, kv, sinks=sinks, **options, backend=backend)
        return out.float().square().sum() + lse.sum()

    compiled = torch.compile(call, fullgraph=True, backend="aot_eager")
    for Tq, Tk in (70, 90), (50, 81):
        q, kv, _, sinks = (x.requires_grad_() for x in inputs(Tq=Tq, Tk=Tk).values())
        got, want = (
            torch.autograd.grad(f(q, kv, sinks, ints(Tk, 60)), (q, kv, sinks))
            for f in (compiled, call)
        )
        torch.testing.assert_close(got, want)


@pytest.mark.gpu
def test_cuda_graph_follows_new_bounds():
    tensors, end = inputs(), ints(90, 90)
    replay = replayed(lambda: attention(**tensors, causal=True, kv_end=end))
    end.copy_(ints(75, 12))
    expected = attention(**tensors, causal=True, kv_end=end, backend="reference")
    assert_accurate(replay(), expected, BF16)


@pytest.mark.gpu
def test_planned_calls():
    check_plan(attention, inputs, causal=True)


@pytest.mark.gpu
def test_gradients_repeat_bit_for_bit():
    check_repeats(inputs(dtype=torch.float16) | {"bias": randn(90)}, causal=True)


@pytest.mark.gpu
def test_side_stream():
    tensors, stream = inputs(), torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        torch.cuda._sleep(10**7)  # a kernel on another stream would read q too early
        tensors["q"].neg_()
        check(tensors, "triton", causal=True)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_tensors_on_another_gpu():
    out, _ = check({name: x.to("cuda:1") for name, x in inputs().items()}, "triton", causal=True)
    assert out.device == torch.device("cuda:1")


def test_torch_backend_skips_keys_outside_the_window():
    def flops(**options):
        q, k, v, _ = inputs(B=1, Tq=4096, Tk=4096, Hq=1, Hkv=1, D=8).values()
        with FlopCounterMode(display=False) as counter:
            portable.forward(q, k, v, None, None, Rule(0, 4096, 0, **options, scale=1, softcap=9))
        return counter.get_total_flops()

    assert flops(left=63, right=0) < flops(left=4096, right=4096) / 10


def test_torch_backend_is_linear_in_rows_of_unequal_length():
    def flops(T):
        q, k, v, _ = inputs(Tq=T, Tk=T, Hq=1, Hkv=1, D=8, dtype=torch.float32).values()
        rule = Rule(0, ints(T, T // 2), None, left=63, right=0, scale=1, softcap=0)
        with FlopCounterMode(display=False) as counter:
            out, lse = portable.forward(q, k, v, None, None, rule)
            portable.backward(out, lse, out, lse, q, k, v, None, None, rule, False)
        return counter.get_total_flops()

    assert flops(5120) < 11 * flops(512)


@pytest.mark.parametrize("shape", [(90,), (3, 4, 70, 90), (4, 70, 90), (3, 1, 70, 1)], ids=str)
@pytest.mark.parametrize("q_offset", [None, (-5, 60, 2**62)], ids=str)
def test_torch_backend_with_windows_far_apart(monkeypatch, shape, q_offset):
    monkeypatch.setattr(portable, "MAX_ROWS", 32)
    tensors = inputs(B=3, dtype=torch.float64) | {"bias": randn(*shape, dtype=torch.float64)}
    tensors["sinks"] = tensors["sinks"].double()
    tensors["k"][1, 41:] = tensors["v"][0, :7] = torch.nan
    bounds = {"kv_start": ints(7, 0, 0), "kv_end": ints(90, 41, 3)}
    q_offset = q_offset and ints(*q_offset, dtype=torch.int64)
    check(tensors, "torch", window=(9, 2), q_offset=q_offset, **bounds)
