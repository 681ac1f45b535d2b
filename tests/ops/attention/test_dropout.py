"""Dropout: its mask's statistics, its seeding, and every backend against the reference."""

import math
from functools import partial

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from mixkern import attention, attention_varlen
from mixkern.ops.attention import portable
from tests.calls import Call
from tests.ops.attention.cases import (
    BF16,
    check_dropout,
    inputs,
    ints,
    kept_weights,
    packed,
    seeded,
)
from tests.support import (
    BACKENDS,
    DEVICE,
    DTYPES,
    assert_accurate,
    check_plan,
    needs_triton,
    randn,
    replayed,
)
from tests.test_pytorch import ops_of

F32 = torch.float32
backends = pytest.mark.parametrize("backend", BACKENDS)


@backends
@pytest.mark.parametrize("dtype", DTYPES[:2])
def test_dense(backend, dtype):
    bounds = {"kv_start": ints(5, 0), "kv_end": ints(140, 97)}
    check_dropout(attention, inputs(Tq=40, Tk=140, dtype=dtype), backend, causal=True, **bounds)


@backends
@pytest.mark.parametrize("shape", [(2, 4, 37, 45), (45,)], ids=str)
def test_a_bias_a_window_and_a_softcap(backend, shape):
    tensors = inputs(Tq=37, Tk=45) | {"bias": randn(*shape)}
    check_dropout(attention, tensors, backend, window=(20, 3), softcap=3.0, dropout=0.5)


@backends
@pytest.mark.parametrize("hidden", [(), (3, 50)], ids=str)
def test_packed_rows_with_nan_padding(backend, hidden):
    tensors = packed([9, 0, 40, 5], [9, 4, 70, 0], padding=3)
    for name in "qkv":
        tensors[name][-3:] = torch.nan
    check_dropout(attention_varlen, tensors, backend, causal=True, hidden_keys=ints(*hidden))


def test_the_torch_backends_blocks_with_distant_windows(monkeypatch):
    monkeypatch.setattr(portable, "MAX_ROWS", 16)
    tensors = inputs(Tq=40, Tk=300, D=16, dtype=F32)
    check_dropout(attention, tensors, "torch", causal=True, window=9, kv_end=ints(300, 60))


@needs_triton
def test_a_decode_step():
    check_dropout(attention, inputs(B=1, Tq=1, Tk=1030), "triton", gradients=False)


@backends
@pytest.mark.parametrize("empty", ["B", "Tq", "Tk"])
def test_empty(backend, empty):
    check_dropout(attention, inputs(**{"Tq": 3, "Tk": 3, empty: 0}), backend)


@backends
def test_kept_weights_are_scaled_and_the_lse_is_untouched(backend):
    """With unit vectors for values, the output is the weights. This needs no reference."""
    tensors = inputs(Tq=40, Tk=64, dtype=F32)
    tensors["v"] = torch.eye(64, device=DEVICE)[None, :, None].expand(2, 64, 2, 64)
    call = partial(attention, **tensors, return_lse=True)
    (weights, lse), (plain, plain_lse) = call(dropout=0.25, backend=backend), call(backend="torch")
    assert_accurate(weights, plain * (weights != 0) / 0.75, F32)
    assert_accurate(lse, plain_lse, F32)
    assert (weights == 0).float().mean().item() == pytest.approx(0.25, abs=0.015)


def standardized(rate, **sizes):
    """A mask of (B, Hq, Tq, Tk), moved to a mean of 0 and a variance of 1 if its rate is right."""
    kept = kept_weights(attention, dropout=rate, backend="torch", **sizes)
    return (kept.float() - (1 - rate)) / math.sqrt(rate * (1 - rate))


def assert_centred(x, name):
    assert abs(x.double().mean()) * math.sqrt(x.numel()) < 5, name


@pytest.mark.parametrize("rate", [0.01, 0.1, 0.5, 0.9])
def test_the_mask_is_independent_along_every_axis_and_between_calls(rate):
    x, later = (standardized(rate, B=4, Hq=4, Tq=256, Tk=256) for _ in range(2))
    assert_centred(x, "rate")
    assert_centred(x * later, "calls")
    assert_centred((x * x.mT).triu(1), "transposed")
    for axis in range(4):
        for lag in 1, 2, 3, 8, 64:
            if (length := x.shape[axis] - lag) > 0:
                pairs = x.narrow(axis, 0, length) * x.narrow(axis, lag, length)
                assert_centred(pairs, f"axis {axis}, lag {lag}")
    # A mask made of a number for each row and one for each key would show first in rectangles.
    pairs = x[:, :, ::2] * x[:, :, 1::2]
    assert_centred(pairs[..., ::2] * pairs[..., 1::2], "rectangles")


def test_no_two_rows_or_keys_are_related():
    x = standardized(0.5, B=1, Hq=1, Tq=1024, Tk=1024)[0, 0]
    for lines in x, x.T:
        sums, products = lines.sum(1) / 32, (lines @ lines.T).triu(1) / 32
        assert sums.var().item() == pytest.approx(1, abs=0.2)
        assert products.square().sum().item() / math.comb(1024, 2) == pytest.approx(1, abs=0.02)
        assert products.abs().max() < 6.5


def generator_state():
    return torch.cuda.get_rng_state() if DEVICE == "cuda" else torch.get_rng_state()


@pytest.mark.parametrize("rate", [0, 0.0])
def test_a_rate_of_zero_draws_nothing(rate):
    tensors, before = inputs(), generator_state()
    assert torch.equal(attention(**tensors, dropout=rate), attention(**tensors))
    assert torch.equal(generator_state(), before)


def outcome(function, tensors, seed=1):
    leaves = {name: x.detach().requires_grad_() for name, x in tensors.items()}
    torch.manual_seed(seed)
    out = function(*leaves.values())
    out.sin().sum().backward()
    return out, *(x.grad for x in leaves.values())


def layer(q, k, v, sinks):
    return attention(q, k, v, sinks=sinks, causal=True, dropout=0.3)


@pytest.mark.parametrize("reentrant", [False, True])
def test_manual_seed_and_checkpointing_repeat_the_mask(reentrant):
    tensors = inputs()
    expected = outcome(layer, tensors)
    got = outcome(partial(checkpoint, layer, use_reentrant=reentrant), tensors)
    torch.testing.assert_close(got, expected, rtol=0, atol=0)
    assert not torch.equal(outcome(layer, tensors, seed=2)[0], expected[0])


def test_the_backward_pass_keeps_no_mask():
    tensors, sizes = inputs(Tq=200, Tk=200, D=16), []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: sizes.append(x.numel()), id):
        layer(*(x.requires_grad_() for x in tensors.values()))
    assert max(sizes) == tensors["q"].numel()


@pytest.mark.compiles
def test_opcheck():
    call = Call(partial(attention, dropout=0.3), lambda T: inputs(Tq=T, dtype=F32))
    for op, args in ops_of(call).items():
        assert set(torch.library.opcheck(op, args).values()) == {"SUCCESS"}


@pytest.mark.compiles
@pytest.mark.parametrize("compiler", ["aot_eager", pytest.param("inductor", marks=pytest.mark.gpu)])
def test_a_compiled_call_draws_anew_and_its_gradient_has_the_same_mask(compiler):
    def twice(q, k, v):
        return torch.stack([attention(q, k, v, dropout=0.3) for _ in range(2)])

    compiled = torch.compile(twice, fullgraph=True, dynamic=True, backend=compiler)
    for T, stance in (21, "default"), (45, "fail_on_recompile"):
        q, k, v = (x.requires_grad_() for x in list(inputs(Tq=T, dtype=F32).values())[:3])
        with torch.compiler.set_stance(stance):
            out, again, later = (
                seeded(compiled)(q, k, v),
                seeded(compiled)(q, k, v),
                compiled(q, k, v),
            )
        assert torch.equal(out, again)
        assert not torch.equal(out, later) and not torch.equal(*out)
        # The output is linear in v, so this holds only if both passes drop the same weights.
        (dv,) = torch.autograd.grad(out, v, out)
        assert_accurate((dv * v).sum(), out.square().sum(), F32, gradient=True)


@pytest.mark.gpu
def test_a_cuda_graph_draws_anew():
    tensors = inputs()
    replay = replayed(lambda: layer(**tensors))
    first = seeded(replay)().clone()
    assert not torch.equal(replay(), first)
    assert_accurate(first, seeded(layer)(**tensors), BF16)


@pytest.mark.gpu
def test_a_plan_reads_the_new_seed():
    seeds = iter([1, 1, 2, 2, 3, 3])  # each is for the kernels and then for the reference
    check_plan(lambda **call: seeded(attention, next(seeds))(**call), inputs, dropout=0.3)
