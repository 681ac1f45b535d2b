import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from mixkern import append_paged, attention, attention_paged
from tests.ops.attention.cases import BF16, ints
from tests.ops.attention.paged.cases import FP8, bits, paged
from tests.support import BACKENDS, DEVICE, assert_accurate, misaligned, randn, transposed

backends = pytest.mark.parametrize("backend", BACKENDS)


def appending(*args, **kwargs):
    call = paged(*args, **kwargs)
    q, _ = call.pop("q"), call.pop("sinks")
    return call | {
        name: randn(*q.shape[:-2], *call[f"{name}_cache"].shape[2:], dtype=q.dtype) for name in "kv"
    }


def check(call, backend, **options):
    """The whole of both caches has to match, so a stray write shows too."""
    twin = {name: x.clone() for name, x in call.items()}
    append_paged(**call, **options, backend=backend)
    append_paged(**twin, **options, backend="reference")
    for name in "k_cache", "v_cache":
        got, want = call[name].double(), twin[name].double()
        torch.testing.assert_close(got, want, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("backend", [*BACKENDS, "reference"])
def test_prefill_then_decode_equals_dense_attention(backend):
    q, k, v = (randn(2, 37, heads, 64, dtype=BF16) for heads in (8, 2, 2))
    call = paged([37, 37])
    cache = [call["k_cache"].fill_(torch.nan), call["v_cache"].fill_(torch.nan), call["page_table"]]
    outs = []
    for new in slice(0, 31), slice(31, 32), slice(32, 33), slice(33, 37):
        lens = ints(new.stop, new.stop)
        append_paged(k[:, new], v[:, new], *cache, lens, backend=backend)
        outs.append(attention_paged(q[:, new], *cache, lens, sinks=call["sinks"], backend=backend))
    want = attention(q, k, v, causal=True, sinks=call["sinks"], backend="reference")
    assert_accurate(torch.cat(outs, 1), want, BF16)


@backends
def test_heads_above_256(backend):
    check(appending([20, 3], [2, 1], Hq=3, Hkv=3, D=512, Dv=500), backend)


@backends
@given(data=st.data())
def test_any_lengths_and_page_sizes(backend, data):
    sequences = st.lists(st.tuples(st.integers(0, 40), st.integers(0, 6)), max_size=6)
    pairs, page = data.draw(sequences), data.draw(st.integers(1, 20))
    lens, counts = [n for n, _ in pairs], [n for _, n in pairs]
    check(appending(lens, counts, page=page, pad=data.draw(st.integers(0, 2))), backend)


@backends
@pytest.mark.parametrize(
    ("dtype", "stored"), [(BF16, FP8), (torch.float16, None), (torch.float32, None)], ids=str
)
def test_scales_divide(backend, dtype, stored):
    call = appending([20, 0, 2], 3, Hkv=7, D=192, Dv=5, dtype=dtype, stored=stored)
    check(call, backend, k_scale=randn(14)[::2], v_scale=0.375)


@backends
def test_fp8_rounds_to_even_and_saturates(backend):
    call = appending([1], stored=FP8)
    values = [17.0, 19.0, 2.0**-10, 3 * 2.0**-10, -0.0, 1000.0, -math.inf, math.nan]
    call["k"][0, 0, 0, :8] = torch.tensor(values)
    check(call, backend)
    codes = bits(call["k_cache"][int(call["page_table"][0, 0]), 0, 0]).tolist()
    assert codes[:7] == [0x58, 0x5A, 0, 2, 0x80, 0x7E, 0xFE] and codes[7] & 0x7F == 0x7F


@backends
@pytest.mark.parametrize("view", [misaligned, transposed])
def test_any_strides(backend, view):
    call = appending([20, 5], [2, 1])
    for name, x in call.items():
        call[name] = view(x) if x.is_floating_point() else torch.stack([x, x], -1).long()[..., 0]
    check(call, backend)


@backends
def test_keys_and_values_in_one_pool(backend):
    call = appending([20, 5], 2)
    call["k_cache"], call["v_cache"] = torch.stack([call["k_cache"], call["v_cache"]], 1).unbind(1)
    check(call, backend)


@pytest.mark.compiles
@pytest.mark.parametrize("sliced_inside", [False, True])
@pytest.mark.gpu  # on the CPU, Inductor needs a C++ compiler
def test_inductor_writes_views_of_one_pool(sliced_inside):
    def step(caches, **call):
        append_paged(**call, k_cache=caches[0], v_cache=caches[1], v_scale=2.0)

    call = appending([20, 5], 2)
    pool = torch.stack([call.pop("k_cache"), call.pop("v_cache")])
    twin = pool.clone()
    compiled = torch.compile(step, fullgraph=True, dynamic=True)
    compiled(pool if sliced_inside else pool.unbind(), **call)
    step(twin, **call)
    assert torch.equal(bits(pool), bits(twin))


@backends
def test_autocast_writes_the_cache_itself(backend):
    call = appending([3], dtype=torch.float32)
    with torch.autocast(DEVICE, BF16):
        append_paged(**call | {"k": call["k"].requires_grad_()}, backend=backend)
    written = call["k_cache"][int(call["page_table"][0, 0]), 2]
    assert torch.equal(written, call["k"][0, 0].to(BF16).float()) and not written.requires_grad
