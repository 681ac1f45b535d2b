import inspect
from itertools import pairwise

import pytest
import torch

from mixkern.compat import flash_attn as compat
from mixkern.ops.attention import op
from tests.support import DEVICE, assert_accurate, randn, replayed

# As in flash-attention 2.8.3.
MASK = "softmax_scale=None causal=False window_size=(-1, -1) softcap=0.0"
REST = f"dropout_p=0.0 {MASK} alibi_slopes=None deterministic=False return_attn_probs=False"
LENGTHS = "cu_seqlens_q cu_seqlens_k max_seqlen_q max_seqlen_k"
SIGNATURES = {
    "flash_attn_func": f"q k v {REST}",
    "flash_attn_kvpacked_func": f"q kv {REST}",
    "flash_attn_qkvpacked_func": f"qkv {REST}",
    "flash_attn_varlen_func": f"q k v {LENGTHS} {REST} block_table=None",
    "flash_attn_varlen_kvpacked_func": f"q kv {LENGTHS} {REST}",
    "flash_attn_varlen_qkvpacked_func": f"qkv cu_seqlens max_seqlen {REST}",
    "flash_attn_with_kvcache": "q k_cache v_cache k=None v=None rotary_cos=None rotary_sin=None "
    "cache_seqlens=None cache_batch_idx=None cache_leftpad=None block_table=None "
    f"{MASK} rotary_interleaved=True alibi_slopes=None num_splits=0 return_softmax_lse=False",
}
HQ, HKV, D = 4, 2, 16
# On a GPU, each dtype and option compiles its own kernels.
DTYPE = torch.float32 if DEVICE == "cpu" else torch.float16
MASKS = {
    "full": {},
    "causal": {"causal": True},
    "window": {"window_size": (3, 2)},
    "causal window": {"causal": True, "window_size": (4, 9)},
    "right side": {
        "window_size": (-5, 1),
        "softmax_scale": 0.4,
        "softcap": 2.0 * (DEVICE == "cpu"),
    },
}
every_mask = pytest.mark.parametrize("mask", MASKS.values(), ids=MASKS)
with_alibi = pytest.mark.parametrize("alibi", [False, True], ids=["plain", "alibi"])


def ints(*values):
    return torch.tensor(values, dtype=torch.int32, device=DEVICE)


def make(q_tokens, k_tokens):
    shapes = (*q_tokens, HQ, D), (*k_tokens, HKV, D), (*k_tokens, HKV, D)
    return [randn(*shape, dtype=DTYPE).requires_grad_() for shape in shapes]


def exact(q, k, v, slopes=None, factors=1, **mask):
    """One sequence's output, lse and weights in float64, as flash-attention defines them."""
    q, k, v = (x.double().transpose(0, 1).repeat_interleave(HQ // x.shape[1], 0) for x in (q, k, v))
    logits = q @ k.mT * mask.get("softmax_scale", D**-0.5)
    if cap := mask.get("softcap"):
        logits = cap * (logits / cap).tanh()
    Tq, Tk = logits.shape[1:]
    ahead = torch.arange(Tk, device=DEVICE) - torch.arange(Tk - Tq, Tk, device=DEVICE)[:, None]
    if slopes is not None:
        logits = logits - slopes[:, None, None] * ahead.abs()
    left, right = (side if side >= 0 else 99 for side in mask.get("window_size", (-1, -1)))
    visible = (-left <= ahead) & (ahead <= (0 if mask.get("causal") else right))
    powers = logits.exp() * visible
    total = powers.sum(-1, keepdim=True)
    weights = powers / total.clamp(min=1e-100)
    lse = total[..., 0].log().masked_fill(total[..., 0] == 0, torch.inf)
    return ((weights * factors) @ v).transpose(0, 1), lse.detach(), weights.detach()


def check(out, lse, want, want_lse, inputs=()):
    assert out.dtype == DTYPE and out.shape == want.shape and lse.dtype == torch.float32
    assert_accurate(out, want, DTYPE)
    assert torch.equal(lse.isposinf(), want_lse.isposinf())
    assert_accurate(lse.nan_to_num(torch.nan, 0), want_lse.nan_to_num(torch.nan, 0), DTYPE)
    if inputs:
        seed = randn(*out.shape, dtype=DTYPE)
        wanted = torch.autograd.grad(want, inputs, seed.double())
        for grad, expected in zip(torch.autograd.grad(out, inputs, seed), wanted, strict=True):
            assert_accurate(grad, expected, DTYPE, gradient=True)


def slopes_of(alibi, B):
    """The argument, and each sequence's slopes."""
    slopes = randn(B, HQ).abs() / 3 if alibi else None
    return slopes, slopes if alibi else [None] * B


@pytest.mark.parametrize("name", compat.__all__)
def test_signature(name):
    parameters = inspect.signature(getattr(compat, name)).parameters.values()
    listed = [p.name if p.default is p.empty else f"{p.name}={p.default}" for p in parameters]
    assert " ".join(listed) == SIGNATURES[name]


@every_mask
@with_alibi
@pytest.mark.parametrize("Tq, Tk", [(7, 19), (19, 7), (1, 19)][: 3 if DEVICE == "cpu" else 2])
def test_dense(Tq, Tk, alibi, mask):
    inputs, (slopes, each) = make((2, Tq), (2, Tk)), slopes_of(alibi, 2)
    out, lse, weights = compat.flash_attn_func(
        *inputs, **mask, alibi_slopes=slopes, return_attn_probs=True
    )
    want = zip(*(exact(*row, **mask) for row in zip(*inputs, each, strict=True)), strict=True)
    check(out, lse, *list(map(torch.stack, want))[:2], inputs)
    assert weights.shape == (0,)


# The second sequence has no queries and the third no keys. Two queries and a key are padding.
CU_Q, CU_K = (0, 5, 5, 8, 20), (0, 11, 14, 14, 21)


def packed_exact(q, k, v, slopes, mask, factors=(1,) * 4):
    runs = zip(pairwise(CU_Q), pairwise(CU_K), slopes, factors, strict=True)
    parts = [exact(q[a:b], k[c:d], v[c:d], *more, **mask) for (a, b), (c, d), *more in runs]
    outs, lses, weights = zip(*parts, exact(q[20:].nan_to_num(), k[:0], v[:0]), strict=True)
    return torch.cat(outs), torch.cat(lses, 1), weights


@every_mask
@with_alibi
def test_packed(alibi, mask):
    inputs, (slopes, each) = make((22,), (22,)), slopes_of(alibi, 4)
    for x, end in zip(inputs, (20, 21, 21), strict=True):
        x.data[end:] = torch.nan
    options = mask | {"alibi_slopes": slopes, "return_attn_probs": True}
    out, lse, _ = compat.flash_attn_varlen_func(
        *inputs, ints(*CU_Q), ints(*CU_K), 12, 13, **options
    )
    check(out, lse, *packed_exact(*inputs, each, mask)[:2], inputs)


@with_alibi
@pytest.mark.parametrize("grad", [False, True])
def test_packed_queries_over_pages(alibi, grad):
    inputs, (slopes, each) = make((22,), (9, 4)), slopes_of(alibi, 4)
    table = ints([7, 2, 5], [0, -1, 99], [-1, -1, -1], [8, 3, -1])
    rows = [ids[: -(-n // 4)] for ids, n in zip(table, (11, 3, 0, 7), strict=True)]
    k, v = (
        torch.cat([x[ids].flatten(0, 1)[:n] for ids, n in zip(rows, (11, 3, 0, 7), strict=True)])
        for x in inputs[1:]
    )
    options = {"alibi_slopes": slopes, "return_attn_probs": True, "block_table": table}
    with torch.set_grad_enabled(grad):
        out, lse, _ = compat.flash_attn_varlen_func(
            *inputs, ints(*CU_Q), ints(*CU_K), 12, 11, causal=True, **options
        )
    want = packed_exact(inputs[0], k, v, each, {"causal": True})[:2]
    check(out, lse, *want, inputs if grad else ())


def test_stacked_inputs_and_numbers_in_tensors():
    qkv, offsets, slopes = randn(2, 9, 3, HQ, D, dtype=DTYPE), ints(0, 9, 18), randn(HQ).abs()
    rest = 0, 0.3, 1, torch.tensor([4, 2]), -1, slopes
    mask = {"softmax_scale": 0.3, "causal": True, "window_size": (4, 2)}
    want = torch.stack([exact(*row.unbind(1), slopes, **mask)[0] for row in qkv])
    flat, longest = qkv.flatten(0, 1), offsets[1]
    lengths = offsets, offsets, longest, longest
    for out in (
        compat.flash_attn_qkvpacked_func(qkv, *rest),
        compat.flash_attn_kvpacked_func(qkv[:, :, 0], qkv[:, :, 1:], *rest),
        compat.flash_attn_varlen_qkvpacked_func(flat, offsets, longest, *rest),
        compat.flash_attn_varlen_kvpacked_func(flat[:, 0], flat[:, 1:], *lengths, *rest),
    ):
        assert_accurate(out.view_as(want), want, DTYPE)


@pytest.mark.parametrize("packed", [False, True])
@with_alibi
def test_the_weights_show_what_dropout_dropped(alibi, packed):
    options = {"dropout_p": 0.25, "return_attn_probs": True}
    options["alibi_slopes"], each = slopes_of(alibi, 4)
    if packed:
        inputs, sizes = make((22,), (22,)), [(5, 11), (0, 3), (3, 0), (12, 7)]
        lengths = ints(*CU_Q), ints(*CU_K), 12, 11
        out, lse, signed = compat.flash_attn_varlen_func(*inputs, *lengths, **options)
    else:
        inputs, sizes = make((4, 7), (4, 19)), [(7, 19)] * 4
        out, lse, signed = compat.flash_attn_func(*inputs, **options)
    assert signed.shape == (4, HQ, 128, 128)
    assert 0.18 < (signed < 0).sum() / (signed != 0).sum() < 0.32
    signed = [x[:, :Tq, :Tk] for x, (Tq, Tk) in zip(signed, sizes, strict=True)]
    factors = [(x > 0) / 0.75 for x in signed]
    if packed:
        *want, weights = packed_exact(*inputs, each, {}, factors)
    else:
        rows = [exact(*row) for row in zip(*inputs, each, factors, strict=True)]
        *want, weights = map(torch.stack, zip(*rows, strict=True))
    check(out, lse, *want, inputs)
    assert_accurate(signed[3].abs(), weights[3] / weights[3].amax(-1, keepdim=True), DTYPE)


def test_autocast_changes_nothing():
    inputs = [x.half() for x in make((2, 7), (2, 19))]
    want = compat.flash_attn_func(*inputs), compat.flash_attn_with_kvcache(*inputs)
    with torch.autocast(DEVICE, torch.bfloat16):
        assert torch.equal(compat.flash_attn_func(*inputs), want[0])
        assert torch.equal(compat.flash_attn_with_kvcache(*inputs), want[1])


@pytest.mark.skipif(DEVICE != "cpu", reason="it would compile kernels of its own")
def test_alibi_keeps_float32s_digits_in_a_long_sequence():
    q, k, v = randn(3, 1, 3000, 1, 4)
    options = {"causal": True, "alibi_slopes": torch.tensor([1.7], device=DEVICE)}
    want = compat.flash_attn_func(q[:, :200], k[:, :200], v[:, :200], **options)
    assert_accurate(compat.flash_attn_func(q, k, v, **options)[:, :200], want, torch.float32)


@pytest.mark.skipif(DEVICE != "cpu", reason="a replayed call would skip the spy")
@pytest.mark.parametrize("compiled", [False, pytest.param(True, marks=pytest.mark.compiles)])
def test_deterministic_holds_for_its_call_and_leaves_pytorchs_mode_alone(monkeypatch, compiled):
    seen, prepared = [], op._prepared

    def spy(call, hidden):
        seen.append((call.deterministic, torch.are_deterministic_algorithms_enabled()))
        return prepared(call, hidden)

    def both(q, k, v, offsets):
        out = compat.flash_attn_func(q, k, v, deterministic=True)
        lengths = offsets, offsets, 7, 7
        return compat.flash_attn_varlen_func(out[0], k[0], v[0], *lengths, deterministic=True)

    monkeypatch.setattr(op, "_prepared", spy)
    call = torch.compile(both, fullgraph=True, backend="aot_eager") if compiled else both
    call(*make((1, 7), (1, 7)), ints(0, 3, 7)).sum().backward()
    assert seen == [(True, False)] * 4


@pytest.mark.gpu
def test_deterministic_gradients_repeat_on_the_fastest_kernel():
    qkv = randn(2, 2048, 3, 8, 64, dtype=torch.bfloat16).requires_grad_()
    out = compat.flash_attn_qkvpacked_func(qkv, deterministic=True)
    first, *later = (torch.autograd.grad(out, qkv, out, retain_graph=True)[0] for _ in range(8))
    assert first.isfinite().all() and all(torch.equal(first, x) for x in later)


def turned(x, cos, sin, positions, interleaved):
    R, x = 2 * cos.shape[1], x.double().clone()
    a, b = (x[..., :R:2], x[..., 1:R:2]) if interleaved else x[..., :R].chunk(2, -1)
    z = torch.complex(a, b) * torch.complex(cos.double(), sin.double())[positions, None]
    a[:], b[:] = z.real, z.imag
    return x.to(DTYPE)


LAYOUTS = {
    "rows": lambda: {},
    "padded": lambda: {"cache_leftpad": ints(0, 6)},
    "indexed": lambda: {"cache_batch_idx": ints(4, 1)},
    "indexed and padded": lambda: {"cache_batch_idx": ints(4, 1), "cache_leftpad": ints(0, 6)},
    "pages": lambda: {"block_table": ints([3, -1], [4, 1])},
}
every_layout = pytest.mark.parametrize("layout", LAYOUTS)


def cached(layout, Tq, T, rotary=True):
    """A call's arguments. The caches are views of one pool."""
    call = LAYOUTS[layout]() | {"q": randn(2, Tq, HQ, D, dtype=DTYPE), "cache_seqlens": ints(0, 9)}
    pool = randn(5, 8 if layout == "pages" else 16, 2, HKV, D, dtype=DTYPE)
    call["k_cache"], call["v_cache"] = pool.unbind(2)
    if T:
        call["k"], call["v"] = randn(2, 2, T, HKV, D, dtype=DTYPE)
    if T and rotary:
        angles = 3 * randn(16, 4)
        call["rotary_cos"], call["rotary_sin"] = angles.cos().to(DTYPE), angles.sin().to(DTYPE)
    return call


def cached_exact(call, slopes, mask):
    """The output, the lse and the two caches."""
    caches, rows = [call["k_cache"].clone(), call["v_cache"].clone()], []
    pages = call.get("block_table", call.get("cache_batch_idx", ints(0, 1))[:, None]).tolist()
    size, starts = caches[0].shape[1], call.get("cache_leftpad", ints(0, 0)).tolist()
    for b, filled in enumerate(call["cache_seqlens"].tolist()):
        q, new = call["q"][b], [call[name][b] for name in "kv" if name in call]
        if "rotary_cos" in call:
            angles, style = (call["rotary_cos"], call["rotary_sin"]), call["rotary_interleaved"]
            q = turned(q, *angles, [filled + i * bool(mask) for i in range(len(q))], style)
            new[0] = turned(new[0], *angles, [filled + i for i in range(len(new[0]))], style)
        span = range(starts[b], filled + (len(new[0]) if new else 0))
        ids, slots = [pages[b][j // size] for j in span], [j % size for j in span]
        for cache, x in zip(caches, new, strict=False):
            cache[ids[-len(x) :], slots[-len(x) :]] = x
        rows.append(exact(q, *(x[ids, slots] for x in caches), slopes[b], **mask)[:2])
    return *map(torch.stack, zip(*rows, strict=True)), *caches


@every_layout
@with_alibi
@pytest.mark.parametrize(
    "Tq, T, rotary, mask",
    [
        (1, 1, "interleaved", "full"),
        (3, 3, "halves", "causal"),
        (3, 3, "interleaved", "full"),
        (3, 2, "halves", "window"),
        (3, 3, None, "right side"),
        (3, 0, None, "causal window"),
    ],
)
def test_cache(layout, alibi, Tq, T, rotary, mask):
    call = cached(layout, Tq, T, rotary) | {"rotary_interleaved": rotary == "interleaved"}
    call["alibi_slopes"], each = slopes_of(alibi, 2)
    *want, k_cache, v_cache = cached_exact(call, each, MASKS[mask])
    check(*compat.flash_attn_with_kvcache(**call, **MASKS[mask], return_softmax_lse=True), *want)
    assert_accurate(call["k_cache"], k_cache, DTYPE)
    assert torch.equal(call["v_cache"], v_cache) and call["cache_seqlens"].tolist() == [0, 9]


@pytest.mark.parametrize("filled", [None, 9])
def test_one_length_for_the_whole_cache(filled):
    q, k, v = make((2, 3), (5, 16))
    out = compat.flash_attn_with_kvcache(q, k, v, cache_seqlens=filled, causal=True)
    want = [exact(q[b], k[b, :filled], v[b, :filled], causal=True)[0] for b in range(2)]
    assert_accurate(out, torch.stack(want), DTYPE)
    assert not out.requires_grad


@every_layout
@with_alibi
def test_decoding_reads_no_value_on_the_host(layout, alibi):
    call = cached(layout, 1, 1) | {"alibi_slopes": slopes_of(alibi, 2)[0]}
    call = {name: x if x is None else x.to("meta") for name, x in call.items()}
    out, lse = compat.flash_attn_with_kvcache(**call, return_softmax_lse=True)
    assert out.shape == (2, 1, HQ, D) and lse.shape == (2, HQ, 1)


@pytest.mark.gpu
@every_layout
@with_alibi
def test_decoding_in_a_cuda_graph(layout, alibi):
    call = cached(layout, 1, 1) | {"rotary_interleaved": True}
    call["alibi_slopes"], each = slopes_of(alibi, 2)
    replay = replayed(lambda: compat.flash_attn_with_kvcache(**call, return_softmax_lse=True))
    call["cache_seqlens"] += 3
    want = cached_exact(call, each, {})[:2]
    check(*replay(), *want)


@pytest.mark.compiles
def test_compiles_whole():
    def model(call, qkv, offsets, slopes):
        step = compat.flash_attn_with_kvcache(**call, causal=True)
        return step, compat.flash_attn_varlen_qkvpacked_func(qkv, offsets, 9, alibi_slopes=slopes)

    call = {name: x.clone() for name, x in cached("rows", 1, 1).items()}
    rest = randn(14, 3, HQ, D, dtype=DTYPE), ints(0, 9, 14), randn(HQ).abs()
    want = model({name: x.clone() for name, x in call.items()}, *rest)
    results = torch.compile(model, backend="aot_eager", fullgraph=True)(call, *rest)
    assert all(map(torch.equal, results, want))


BAD_STEPS = [
    ("v is None", {"v": None}),
    ("cache_seqlens is None", {"cache_seqlens": None}),
    ("cache_seqlens is 16", {"cache_seqlens": 16}),
    ("rotary_sin is None", {"rotary_sin": None}),
    ("k is None; the rotation", {"k": None, "v": None}),
    ("at least the 16 positions", {"rotary_cos": randn(15, 4), "rotary_sin": randn(15, 4)}),
    ("cache_leftpad is given", {"block_table": ints([0], [1]), "cache_leftpad": ints(0, 0)}),
    ("cache_batch_idx is given", {"block_table": ints([0], [1]), "cache_batch_idx": ints(0, 1)}),
    ("window_size is 4", {"window_size": 4}),
    ("softcap is nan", {"softcap": torch.nan}),
    ("alibi_slopes has shape", {"alibi_slopes": randn(3, HQ)}),
    ("divides q's 3", {"q": randn(2, 1, 3, D, dtype=DTYPE)}),
    ("k_cache has 5 rows", {"q": randn(6, 1, HQ, D, dtype=DTYPE)}),
    ("k_cache has dtype", {"q": randn(2, 1, HQ, D, dtype=torch.bfloat16)}),
]
if DEVICE == "cpu":
    BAD_STEPS += [
        ("cache_seqlens is tensor", {"cache_seqlens": ints(3, 16)}),
        ("cache_batch_idx is tensor", {"cache_batch_idx": ints(0, 5)}),
    ]


@pytest.mark.parametrize("message, change", BAD_STEPS, ids=[x for x, _ in BAD_STEPS])
def test_a_bad_step_is_named_and_writes_nothing(message, change):
    call = cached("rows", 1, 1)
    before = call["v_cache"].clone()
    with pytest.raises(ValueError, match=message):
        compat.flash_attn_with_kvcache(**call | change)
    assert torch.equal(call["v_cache"], before)


def test_bad_sequences_are_named():
    q, k, v = make((22,), (22,))
    with pytest.raises(ValueError, match=r"qkv has shape .* \(T, 3, H, D\)"):
        compat.flash_attn_varlen_qkvpacked_func(torch.stack([k, v], 1), ints(0, 22), 22)
    with pytest.raises(ValueError, match="dropout_p is 1"):
        compat.flash_attn_func(q[None], k[None], v[None], 1)
    if DEVICE == "cpu":
        lengths = ints(*CU_Q), ints(*CU_K), 12, 10
        with pytest.raises(ValueError, match="max_seqlen_k"):
            compat.flash_attn_varlen_func(q, k, v, *lengths, alibi_slopes=randn(HQ))
