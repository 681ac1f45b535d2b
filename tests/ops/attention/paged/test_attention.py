import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from mixkern import append_paged, attention, attention_paged
from tests.ops.attention.cases import BF16, ints
from tests.ops.attention.paged.cases import FP8, NO_PAGE, check, exact, paged
from tests.support import (
    BACKENDS,
    DEVICE,
    DTYPES,
    assert_accurate,
    misaligned,
    needs_triton,
    randn,
    replayed,
    transposed,
)

backends = pytest.mark.parametrize("backend", BACKENDS)


@pytest.mark.parametrize("options", [{}, {"window": 9, "softcap": 2.0}, {"causal": False}], ids=str)
def test_reference_is_dense_attention_on_each_sequence(options):
    lens, counts = [40, 3, 21, 7], [5, 4, 0, 1]
    call = paged(lens, counts, page=6, dtype=torch.float64, pad=2)
    k_scale = torch.tensor([0.5, -2.0], device=DEVICE)
    out, lse = exact(call, **options, k_scale=k_scale, v_scale=3.0)
    dense = {"causal": True, **options, "sinks": call["sinks"], "return_lse": True}
    for b, (length, first) in enumerate(zip(lens, call["cu_seqlens_q"].tolist(), strict=False)):
        ids, rows = call["page_table"][b, : -(-length // 6)], slice(first, first + counts[b])
        k, v = (call[name][ids].flatten(0, 1)[None, :length] for name in ("k_cache", "v_cache"))
        want = attention(
            call["q"][None, rows], k * k_scale[:, None], v * 3, **dense, backend="torch"
        )
        torch.testing.assert_close((out[None, rows], lse[None, :, rows]), want)
    assert not out[-2:].any() and torch.equal(lse[:, -1], call["sinks"].double())


@backends
@pytest.mark.parametrize("dtype", DTYPES)
def test_every_option_at_once(backend, dtype):
    sizes = {"page": 7, "Hq": 6, "D": 40, "Dv": 24, "dtype": dtype, "stored": FP8}
    call = paged([640, 30, 9, 0, 64], [2, 30, 0, 1, 13], **sizes, pad=3)
    scales = {"k_scale": ints(2, -1).half() / 3, "v_scale": torch.tensor(1.7, device=DEVICE)}
    check(call, backend, window=600, softcap=3.0, scale=0.3, **scales)


def test_float64_stays_float64():
    _, lse = check(paged([50, 7], 2, dtype=torch.float64), "torch", k_scale=0.1)
    assert lse.dtype == torch.float64


@backends
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"window": 1},
        {"window": 70},
        {"causal": False},
        {"causal": False, "window": (30, 1)},
        {"scale": -0.2},
        {"scale": 0.0},
        {"k_scale": 0.4, "v_scale": -3},
    ],
    ids=str,
)
def test_masks_and_scales(backend, options):
    check(paged([150, 2], 3), backend, **options)


@pytest.mark.slow
@backends
@given(data=st.data())
def test_any_mix_of_prefill_and_decode(backend, data):
    lengths = st.integers(0, 200)
    sequences = st.tuples(lengths, st.sampled_from([0, 1, 1, 2, 16, 17, 40]))
    lens, counts = zip(*data.draw(st.lists(sequences, min_size=1, max_size=4)), strict=True)
    call = paged(lens, counts, Hq=4, Hkv=1, pad=data.draw(st.integers(0, 20)))
    window = data.draw(st.tuples(st.sampled_from([-1, 20, 100]), st.integers(-1, 3)))
    check(call, backend, causal=False, window=window)


@backends
@pytest.mark.parametrize("page", [1, 256])
def test_page_sizes(backend, page):
    check(paged([300, 1], page=page), backend)


@backends
@pytest.mark.parametrize(
    ("Tq", "Hq", "D", "Dv", "dtype"),
    [
        (1, 2, 1, 5, BF16),
        (1, 8, 128, 128, BF16),
        (9, 8, 128, 128, BF16),
        (1, 4, 256, 256, BF16),
        (3, 24, 192, 128, BF16),
        (1, 4, 256, 256, torch.float32),
    ],
    ids=str,
)
def test_head_counts_and_sizes(backend, Tq, Hq, D, Dv, dtype):
    check(paged([520], Tq, Hq=Hq, D=D, Dv=Dv, dtype=dtype), backend)


@needs_triton
@pytest.mark.parametrize(("lens", "counts"), [([1100, 0, 45], 2), ([100, 33], [1, 2])])
def test_several_kv_heads_to_a_program(lens, counts):
    call = paged(lens, counts, Hq=32, Hkv=8)
    call["v_cache"][call["page_table"][0, 1], 0, 5] = torch.nan
    check(call, "triton", k_scale=randn(8), v_scale=randn(8))


@needs_triton
@pytest.mark.parametrize("D", [64, 256])
def test_prefill_over_fp8(D):
    check(paged([130, 9], [20, 1], D=D, stored=FP8), "triton")


@needs_triton
@pytest.mark.parametrize(
    ("counts", "D", "Dv", "dtype", "stored"),
    [
        (1, 512, 512, BF16, None),
        (1, 512, 512, torch.float32, None),
        (9, 512, 512, BF16, None),
        ([3, 1], 300, 500, torch.float16, FP8),
    ],
    ids=str,
)
def test_heads_above_256(counts, D, Dv, dtype, stored):
    call = paged([520, 40], counts, Hkv=1, D=D, Dv=Dv, dtype=dtype, stored=stored)
    check(call, "triton", softcap=5.0)


@needs_triton
def test_heads_past_the_kernels_limit():
    call = paged([20], Dv=513)
    with pytest.raises(ValueError, match="is 513; the kernels take at most 512"):
        attention_paged(**call, backend="triton")
    check(call, "torch")


@backends
@pytest.mark.parametrize("size", [2.0**-60, 2.0**60])
def test_queries_outside_float16s_range_over_fp8(backend, size):
    call = paged([9, 20], stored=FP8)
    call["q"] *= size
    call["q"][0, 0, 0] = 0
    check(call, backend, k_scale=1 / size)


@backends
def test_every_fp8_code_is_read_exactly(backend):
    call = paged([1, 1], stored=FP8)
    codes = torch.arange(256, device=DEVICE).byte().view(FP8).view(2, 2, 64)
    call["v_cache"][call["page_table"][:, 0], 0] = codes
    call["sinks"].fill_(-math.inf)
    out = attention_paged(**call, backend=backend)
    torch.testing.assert_close(out[:, 0, ::4], codes.to(BF16), rtol=0, atol=0, equal_nan=True)


@backends
@pytest.mark.parametrize("view", [misaligned, transposed])
def test_any_strides(backend, view):
    call = paged([70, 20], [2, 1])
    for name, x in call.items():
        call[name] = view(x) if x.is_floating_point() else torch.stack([x, x], -1).long()[..., 0]
    check(call, backend)


@backends
def test_pages_before_the_window_are_never_read(backend):
    call = paged([200, 90], 3)
    expected = check(call, backend, window=38)
    for name in "k_cache", "v_cache":  # the first query, at 197, sees back to key 160
        call[name][call["page_table"][0, :10]] = torch.nan
    call["page_table"][0, :5], call["page_table"][1, :3] = -1, NO_PAGE
    assert torch.equal(check(call, backend, window=38)[0], expected[0])


@backends
def test_nan_stays_in_its_sequence(backend):
    call = paged([700, 40], [1, 1])
    for name in "k_cache", "v_cache":
        call[name][call["page_table"][0, 30]] = torch.nan
    out, _ = check(call, backend)
    assert out[0].isnan().all() and out[1].isfinite().all()


@backends
def test_infinite_sinks(backend):
    call = paged([700, 0])
    call["sinks"][:4] = torch.tensor([-math.inf, math.inf, 1e4, -1e4])
    out, lse = check(call, backend)
    assert not out[:, :, 1].any() and torch.equal(lse[1, :, 0], call["sinks"])


@backends
def test_smooth_softmax_over_very_low_logits(backend):
    call = paged([700]) | {"sinks": None}
    call["q"], call["k_cache"] = call["q"].abs() + 4, -call["k_cache"].abs() - 4
    out, lse = attention_paged(**call, smooth_softmax=True, return_lse=True, backend=backend)
    assert out.abs().max() < 1e-6 and lse.abs().max() < 1e-6


@backends
def test_without_sinks(backend):
    out, lse = check(paged([700, 0]) | {"sinks": None}, backend)
    assert not out[1].any() and lse[1].isneginf().all()


@backends
@pytest.mark.parametrize(
    ("lens", "counts", "pad"), [([], 1, 0), ([5], 0, 0), ([], [], 2), ([5], [0], 2), ([0], 1, 0)]
)
def test_empty_inputs(backend, lens, counts, pad):
    out, _ = check(paged(lens, counts, pad=pad), backend)
    assert not out.any()


@backends
def test_empty_pool(backend):
    call = paged([0])
    call |= {name: call[name][:0] for name in ("k_cache", "v_cache")}
    out, _ = check(call | {"page_table": call["page_table"][:, :0]}, backend)
    assert not out.any()


@backends
def test_page_offsets_past_2_to_the_31(backend):
    call = paged([20], stored=FP8)
    # Only the touched part of this takes up memory on a CPU.
    pool = torch.UntypedStorage(2**31 + 2**20 + 2**13, device=DEVICE)
    for name, start in ("k_cache", 0), ("v_cache", 2048):
        far = call[name].new_zeros(0).set_(pool, start, (2050, 16, 2, 64), (2**20, 128, 64, 1))
        far[-2:] = call[name][call["page_table"][0, :2]]
        call[name] = far
    call["page_table"][0, :2] = ints(2048, 2049)
    k, v = randn(2, 1, 1, 2, 64, dtype=BF16)
    append_paged(k, v, *(call[name] for name in list(call)[:4]), backend=backend)
    assert torch.equal(call["v_cache"][2049, 3].float(), v[0, 0].to(FP8).float())
    check(call, backend)


@backends
def test_autocast_reads_the_cache_in_place(backend):
    call = paged([50, 7], dtype=torch.float32)
    with torch.autocast(DEVICE, BF16):
        out = attention_paged(**call, backend=backend)
    narrowed = call | {name: call[name].to(BF16) for name in ("q", "k_cache", "v_cache")}
    assert out.dtype == BF16
    assert_accurate(out, exact(narrowed)[0], BF16)


@backends
def test_no_gradient(backend):
    call = paged([50, 7])
    call["q"].requires_grad_(), call["sinks"].requires_grad_()
    assert not attention_paged(**call, backend=backend).requires_grad


def step(k, v, q, sinks, backend="auto", **cache):
    append_paged(k, v, **cache, backend=backend)
    return attention_paged(q, **cache, sinks=sinks, backend=backend)


@backends
@pytest.mark.compiles
def test_a_step_compiles_whole_with_changing_lengths(backend):
    compiled = torch.compile(step, fullgraph=True, backend="aot_eager")
    for lens, counts in ([50, 7], [2, 1]), ([90, 20, 3], [1, 1, 3]):
        call = paged(lens, counts)
        k, v = randn(2, sum(counts), 2, 64, dtype=BF16)
        twin = {name: x.clone() for name, x in call.items()}
        got, want = compiled(k, v, **call, backend=backend), step(k, v, **twin, backend=backend)
        torch.testing.assert_close((got, call), (want, twin), rtol=0, atol=0, equal_nan=True)


@pytest.mark.gpu
def test_cuda_graph_follows_new_lengths():
    call = paged([3000, 900, 40], [1, 1, 30])
    k, v = randn(2, 32, 2, 64, dtype=BF16)
    replay = replayed(lambda: step(k, v, **call))
    call["kv_lens"].copy_(ints(70, 900, 0))
    call["cu_seqlens_q"].copy_(ints(0, 20, 25, 25))
    assert_accurate(replay(), exact(call)[0], BF16)


@pytest.mark.gpu
def test_side_stream():
    call, stream = paged([700, 20]), torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        torch.cuda._sleep(10**7)  # a kernel on another stream would read q too early
        call["q"].neg_()
        check(call, "triton")


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_tensors_on_another_gpu():
    out, _ = check({name: x.to("cuda:1") for name, x in paged([700]).items()}, "triton")
    assert out.device == torch.device("cuda:1")
