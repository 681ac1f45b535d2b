from itertools import accumulate
from unittest import mock

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from mixkern import attention, attention_varlen
from tests.ops.attention.cases import BF16, check_packed, ints, packed
from tests.support import BACKENDS, DEVICE, assert_accurate, needs_triton, replayed

backends = pytest.mark.parametrize("backend", BACKENDS)


@backends
@pytest.mark.parametrize(
    "options", [{}, {"causal": True}, {"causal": True, "window": 9}, {"window": (3, 40)}], ids=str
)
def test_uneven_and_empty_sequences(backend, options):
    check_packed(packed([5, 70, 0, 1, 64, 9], [5, 90, 7, 33, 20, 0]), backend, **options)


@backends
def test_softcap_in_float16_with_a_wrong_hint(backend):
    tensors = packed([40, 70], [40, 70], D=40, Dv=24, dtype=torch.float16)
    check_packed(tensors, backend, causal=True, softcap=3.0, max_seqlen_q=1, max_seqlen_k=1)


@needs_triton
def test_heads_above_256():
    check_packed(packed([5, 40, 0], [5, 70, 7], padding=3, Hq=2, Hkv=1, D=512), "triton")


@pytest.mark.slow
@backends
@settings(max_examples=5)
@given(st.lists(st.tuples(st.integers(0, 70), st.integers(0, 70)), min_size=1, max_size=5))
def test_any_lengths(backend, lengths):
    check_packed(packed(*zip(*lengths, strict=True), padding=3, Hq=2, Hkv=1), backend, causal=True)


@backends
def test_same_as_separate_calls(backend):
    lengths = [5, 70, 1]
    tensors = packed(lengths, lengths)
    parts = [
        attention(
            q[None], k[None], v[None], sinks=tensors["sinks"], causal=True, backend="reference"
        )
        for q, k, v in zip(*(tensors[name].split(lengths) for name in "qkv"), strict=True)
    ]
    out = attention_varlen(**tensors, causal=True, backend=backend)
    assert_accurate(out, torch.cat(parts, 1)[0], BF16)


@backends
def test_hidden_keys(backend):
    """The second sequence's first queries see nothing, and the last is hidden whole."""
    tensors = packed([40, 70, 2], [45, 70, 2], padding=3)
    hidden = ints(100, 3, 3, 44, 45, 46, 47, 115, 116, 119)
    for name in "kv":
        tensors[name][hidden] = torch.nan
    options = {"causal": True, "window": 30, "sinks": tensors.pop("sinks")}
    out, _ = check_packed(tensors, backend, hidden_keys=hidden, **options)
    assert not out[40:43].any() and not out[110:].any()

    q, k, v = tensors["q"][40:110], tensors["k"][45:115], tensors["v"][45:115]
    bias = torch.where(k[:, 0, 0].isnan(), -torch.inf, 0.0)
    alone = (x[None].nan_to_num().double() for x in (q, k, v))
    want = attention(*alone, bias=bias, **options, backend="reference")
    assert_accurate(out[40:110], want[0], BF16)


@needs_triton
def test_no_hidden_keys_is_the_plain_call():
    tensors = packed([9], [9])
    with mock.patch("mixkern.ops.attention.kernels.launch.forward") as launcher:
        launcher.return_value = tensors["q"][None], tensors["sinks"]
        attention_varlen(**tensors, hidden_keys=ints(), backend="triton")
    _, k, _, _, bias, *_ = launcher.call_args.args
    assert bias is None and k.data_ptr() == tensors["k"].data_ptr()


def test_hidden_keys_out_of_range(monkeypatch):
    tensors = {name: x.cpu() for name, x in packed([9], [9]).items()}
    for index in -1, 9:
        with pytest.raises(ValueError, match=r"hidden_keys is .* under Tk=9"):
            attention_varlen(**tensors, hidden_keys=torch.tensor([index]))
    monkeypatch.setattr("mixkern.ops.attention.api._check_hidden", lambda *_: None)  # as on a GPU
    got, want = (
        attention_varlen(**tensors, hidden_keys=torch.tensor(hidden))
        for hidden in ([-1, 2, 9, 2**40, -(2**40)], [2])
    )
    assert torch.equal(got, want)


@pytest.mark.compiles
@pytest.mark.parametrize(
    "compiler", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)]
)
def test_compiles_once_for_lengths_that_depend_on_data(compiler):
    def call(q, k, v, q_starts, k_starts, masked, backend="torch"):
        cu_q, cu_k, hidden = (x.nonzero()[:, 0] for x in (q_starts, k_starts, masked))
        options = {"max_seqlen_q": 20, "max_seqlen_k": 20, "causal": True, "backend": backend}
        return attention_varlen(q, k, v, cu_q, cu_k, hidden_keys=hidden, **options)

    def flags(indices):
        return torch.isin(torch.arange(21, device=DEVICE), ints(*indices))

    tensors = packed([20], [20], dtype=torch.float32)
    leaves = [tensors[name].requires_grad_() for name in "qkv"]
    compiled = torch.compile(call, fullgraph=True, backend=compiler)
    with torch._dynamo.config.patch(error_on_recompile=True):
        for starts, masked in ([0, 7, 20], [3, 7]), ([0, 20], []), ([0, 1, 9, 18], [5]):
            marks = flags(starts), flags(starts), flags(masked)
            got, want = compiled(*leaves, *marks), call(*leaves, *marks, "reference")
            assert_accurate(got, want, torch.float32)
            grads = (torch.autograd.grad(out.square().sum(), leaves) for out in (got, want))
            for ours, exact in zip(*grads, strict=True):
                assert_accurate(ours, exact, torch.float32, gradient=True)
        with pytest.raises(ValueError, match="cu_seqlens_k has shape"):
            compiled(*leaves, flags([0, 7, 20]), flags([0, 20]), flags([]))


@backends
def test_nan_stays_in_its_sequence(backend):
    tensors = packed([40, 30, 50], [40, 30, 50], padding=20)

    def others(poison):
        q, k, v, seed = (tensors[name].clone() for name in "qkvq")
        for x in q, k, v, seed:
            x[40:70] = x[120:] = poison
        leaves = {"q": q.requires_grad_(), "k": k.requires_grad_(), "v": v.requires_grad_()}
        out = attention_varlen(**tensors | leaves, causal=True, backend=backend)
        results = out, *torch.autograd.grad(out, (q, k, v), seed)
        assert not any(x[120:].any() for x in results)
        return [torch.cat([x[:40], x[70:]]) for x in results]

    torch.testing.assert_close(others(torch.nan), others(1.0), rtol=0, atol=0)


@backends
@pytest.mark.parametrize(("lengths", "padding"), [([], 0), ([], 4), ([0, 0], 0)], ids=str)
def test_nothing_to_attend_to(backend, lengths, padding):
    out, _ = check_packed(packed(lengths, lengths, padding=padding), backend)
    assert not out.any()


@needs_triton
def test_invalid_offsets_touch_nothing_else(monkeypatch):
    """A GPU cannot refuse them. The views lie in NaN, so a stray read would show."""
    monkeypatch.setattr("mixkern.ops.attention.api.check_offsets", lambda *_: None)
    tensors = packed([60, 60], [60, 60])
    for name in "qkv":
        room = torch.full((360, *tensors[name].shape[1:]), torch.nan, dtype=BF16, device=DEVICE)
        tensors[name] = room[120:240].copy_(tensors[name]).requires_grad_()
    offsets = {"cu_seqlens_q": ints(-9, 2**31 - 1, 120), "cu_seqlens_k": ints(-70, 200, 5)}
    out = attention_varlen(**tensors | offsets, backend="triton")
    assert out.isfinite().all()
    assert torch.autograd.grad(out.sum(), tensors["q"])[0].isfinite().all()


@pytest.mark.parametrize(
    ("offsets", "message"),
    [
        ([1, 5, 9], "start at 0"),
        ([0, 6, 5], "never fall"),
        ([0, 5, 10], "at or before 9"),
        ([0, 9], r"cu_seqlens_k has shape \(2,\)"),
    ],
)
def test_bad_offsets(offsets, message):
    x = torch.zeros(9, 2, 8)
    with pytest.raises(ValueError, match=message):
        attention_varlen(x, x, x, torch.tensor([0, 4, 9]), torch.tensor(offsets))


@pytest.mark.slow
@backends
@pytest.mark.compiles
def test_compiles_whole(backend):
    def call(q, k, v, sinks, offsets):
        return attention_varlen(
            q, k, v, offsets, offsets, causal=True, sinks=sinks, backend=backend
        )

    *leaves, offsets, _ = packed([40, 70], [40, 70]).values()
    leaves = [x.requires_grad_() for x in leaves]
    got, want = (
        torch.autograd.grad(f(*leaves, offsets).square().sum(), leaves)
        for f in (torch.compile(call, fullgraph=True, backend="aot_eager"), call)
    )
    torch.testing.assert_close(got, want)


@pytest.mark.gpu
def test_cuda_graph_follows_new_offsets():
    tensors = packed([60, 60], [60, 60])
    replay = replayed(lambda: attention_varlen(**tensors, causal=True))
    for name in "cu_seqlens_q", "cu_seqlens_k":
        tensors[name].copy_(ints(*accumulate([0, 7, 100])))
    assert_accurate(replay(), attention_varlen(**tensors, causal=True, backend="reference"), BF16)
