"""The torch backend's use of PyTorch's fused CPU kernel."""

import itertools
import math

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from mixkern import attention, attention_varlen
from mixkern._versions.torch import cpu_allocations
from mixkern.ops.attention import portable
from tests.ops.attention.cases import check_blind_rows, inputs, ints, packed
from tests.support import DEVICE, assert_accurate, check_against_reference, misaligned, transposed

pytestmark = pytest.mark.skipif(str(DEVICE) != "cpu", reason="the tests' tensors are on a GPU")
DTYPES = [torch.float64, torch.float32, torch.bfloat16, torch.float16]


@pytest.fixture
def only_fused(monkeypatch):
    monkeypatch.delattr(portable, "Blocks")


def overlapping(x):
    return x.as_strided(x.shape, (x.stride(0), 1, 100, 1))


def plain(**sizes):
    return {name: x for name, x in inputs(**sizes).items() if name != "sinks"}


@pytest.mark.usefixtures("only_fused")
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize(
    ("Tq", "options"),
    [
        (70, {}),
        (90, {"causal": True, "window": 90, "scale": -0.3}),
        (70, {"causal": True}),
        (120, {"causal": True}),
        (120, {"causal": True, "q_offset": 0}),
        (70, {"window": (-1, 5), "kv_start": 3, "kv_end": 80}),
        (1, {"causal": True, "window": 7, "kv_end": ints(0, 50)}),
        (90, {"causal": True, "kv_start": ints(31, -2)}),
        (90, {"causal": True, "kv_end": ints(200, 17), "q_offset": 0}),
    ],
    ids=str,
)
def test_plain_calls_take_it(dtype, Tq, options):
    tensors = plain(Tq=Tq, D=16, dtype=dtype)
    check_against_reference(attention, tensors, "torch", **options)
    for sinks in None, torch.tensor([-math.inf, math.inf, 0.0, 3.0]):
        more = {"sinks": sinks, "return_lse": True, "gradients": False}
        check_against_reference(attention, tensors, "torch", **more, **options)


@pytest.mark.usefixtures("only_fused")
@pytest.mark.parametrize("Tq", [1, 70, 90, 120])
def test_narrower_values_take_it(Tq):
    check_against_reference(attention, plain(Tq=Tq, D=24, Dv=16), "torch", causal=True)


def test_every_small_mask_matches_the_reference():
    q, k, v = plain(B=1, Tq=3, Tk=4, D=2, dtype=torch.float64).values()
    sides = -1, 0, 1, 3
    for start, end, offset, *window in itertools.product(
        (0, 2), (1, 4), range(-4, 6), sides, sides
    ):
        options = {"kv_start": start, "kv_end": end, "q_offset": offset, "window": window}
        got, want = (
            attention(q, k, v, **options, return_lse=True, backend=backend)
            for backend in ("torch", "reference")
        )
        torch.testing.assert_close(got, want)


@pytest.mark.usefixtures("only_fused")
def test_packed_sequences_take_it():
    tensors = packed([30, 1, 9, 0], [30, 12, 20, 4], D=16)
    del tensors["sinks"]
    check_against_reference(attention_varlen, tensors, "torch", causal=True)


@pytest.mark.usefixtures("only_fused")
@pytest.mark.parametrize("Tq", [1, 90])
@pytest.mark.parametrize(
    "view",
    [misaligned, transposed, overlapping, lambda x: x.mT.contiguous().mT],
)
def test_any_strides(view, Tq):
    tensors = plain(Tq=Tq, D=16, dtype=torch.float32)
    tensors |= {name: view(tensors[name]) for name in ("kv" if Tq == 1 else "qkv")}
    check_against_reference(attention, tensors, "torch", causal=True)


@pytest.mark.usefixtures("only_fused")
@pytest.mark.parametrize("dtype", DTYPES[2:], ids=str)
def test_sliding_views_keep_contiguous_rows_when_widened(dtype):
    tensors = plain(D=16, dtype=dtype)
    tensors["k"] = tensors["k"].as_strided(tensors["k"].shape, (1, 16, 16, 1))
    check_against_reference(attention, tensors, "torch", causal=True)


@pytest.mark.parametrize("dtype", DTYPES[1:3], ids=str)
@pytest.mark.parametrize("scale", [1.1e4, 1.1e9])
def test_huge_logits_have_right_gradients(dtype, scale):
    q, k, v = plain(B=1, Tq=200, Tk=300, dtype=dtype).values()
    exact = v.double().requires_grad_()
    attention(q.double(), k.double(), exact, scale=scale, backend="reference").sum().backward()
    attention(q, k, v.requires_grad_(), scale=scale).sum().backward()
    assert_accurate(v.grad, exact.grad, dtype, gradient=True)


@pytest.mark.usefixtures("only_fused")
def test_nan_in_a_sink_shows():
    out = attention(**plain(), sinks=torch.tensor([math.nan, 0, 0, 0]))
    assert out[:, :, 0].isnan().all() and out[:, :, 1:].isfinite().all()


@pytest.mark.usefixtures("only_fused")
def test_nan_in_padding_has_no_effect():
    tensors, start = plain(Tq=40, Tk=40, D=16), ints(13, 0)
    tensors["k"][0, :13] = tensors["v"][0, :13] = math.nan
    blind = torch.arange(40) < start[:, None]
    check_blind_rows(tensors, "torch", blind, causal=True, kv_start=start)


@pytest.mark.parametrize("dtype", DTYPES[1:3], ids=str)
@pytest.mark.parametrize("Tk", [3, 40, 515])
@pytest.mark.parametrize(("name", "at"), [("q", 1), ("k", 0), ("k", -1)])
def test_nan_in_a_logit_shows(dtype, Tk, name, at):
    tensors = plain(B=1, Tq=2, Tk=Tk, D=8, dtype=dtype)
    tensors[name][0, at, 0, 0] = math.nan
    got, want = (attention(**tensors, return_lse=True, backend=b) for b in ("torch", "reference"))
    assert want[0].isnan().any()
    assert all(torch.equal(x.isnan(), y.isnan()) for x, y in zip(got, want, strict=True))


def test_a_row_of_infinitely_low_logits_sees_no_key():
    tensors = plain(B=1, Tq=2, Tk=20, D=8, dtype=torch.float32)
    tensors["q"].abs_()
    tensors["k"][..., 0] = -math.inf
    out, lse = attention(**tensors, return_lse=True)
    assert not out.any() and lse.isneginf().all()


@pytest.mark.usefixtures("only_fused")
def test_sixteen_bit_gradients_are_summed_in_float32():
    q, k, v = plain(B=1, Tq=16384, Tk=4, Hq=4, Hkv=1, D=8).values()
    out = attention(q, k, v.requires_grad_())
    weights = attention(q.double(), k.double(), torch.eye(4, 8).double()[None, :, None])
    want = weights.sum((1, 2))[:, :4, None, None].expand(v.shape)
    assert_accurate(torch.autograd.grad(out.sum(), v)[0], want, v.dtype)


def test_memory_is_linear_after_a_cache():
    def peak(T):
        q, k, v = (x.requires_grad_() for x in plain(B=1, Tq=T, Tk=2 * T, D=8).values())
        changes = cpu_allocations(lambda: attention(q, k, v, causal=True).sum().backward())
        return max(itertools.accumulate(changes))

    assert peak(2048) < 2.2 * peak(1024)


@pytest.mark.usefixtures("only_fused")
def test_pytorchs_switch_turns_it_off():
    with sdpa_kernel(SDPBackend.MATH), pytest.raises(NameError, match="Blocks"):
        attention(**plain())


def test_a_result_may_be_added_to_in_place():
    with torch.no_grad():
        out = attention(**plain())
    out += torch.ones((), requires_grad=True)
    assert out.requires_grad
