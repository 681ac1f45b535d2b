"""The delta rule's values and gradients, against the float64 recurrence."""

import math

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

import mixkern
from mixkern._core.accuracy import DELTA_RULE_BOUND_16
from tests.ops.delta_rule.cases import EVERY_OPTION, both_gates, check, every_backend, stateless
from tests.ops.recurrent.cases import cut, offsets, rule_inputs, run_ids
from tests.support import BACKENDS, DEVICE, DTYPES, assert_accurate, misaligned, randn, transposed

FINAL = {"return_final_states": True}


def test_reference_on_a_case_small_enough_to_work_by_hand():
    q, k = (torch.tensor(x).double().view(1, 2, 1, 2) for x in ([1, 2, 3, 4], [1, 0, 1, 1]))
    v, beta = torch.tensor([6.0, 5.0]).double().view(1, 2, 1, 1), torch.tensor([[[0.5], [2.0]]])
    g = torch.tensor([1, 1, 1 / 3, 1 / 2], dtype=torch.float64).log().view(1, 2, 1, 2)
    o, final = mixkern.delta_rule(q, k, v, g, beta, scale=10, **FINAL, backend="reference")
    # S = (3, 0), which decays to (1, 0), and then gains (1, 1) · 2 · (5 − 1).
    assert o.flatten().tolist() == pytest.approx([10 * 3, 10 * (3 * 9 + 4 * 8)])
    assert final.flatten().tolist() == pytest.approx([9, 8])


@pytest.mark.parametrize("backend", ["auto", "reference"])
@pytest.mark.parametrize(
    ("model", "name"),
    [("qwen3_next", "torch_chunk_gated_delta_rule"), ("kimi_linear", "chunk_kimi_delta_attention")],
)
def test_agrees_with_transformers(model, name, backend):
    theirs = getattr(pytest.importorskip(f"transformers.models.{model}.modeling_{model}"), name)
    inputs = rule_inputs(Hk=2, Hv=4, channels=model == "kimi_linear")
    leaves = [x.requires_grad_() for x in inputs.values()]
    q, k, v, g, beta, state = (x.cpu() for x in leaves)
    q, k = (x.repeat_interleave(2, 2) for x in (q, k))
    options = {"initial_state": state, "output_final_state": True, "use_qk_l2norm_in_kernel": True}
    expected = [x.to(DEVICE) for x in theirs(q, k, v, g, beta, **options)]
    results = mixkern.delta_rule(**inputs, normalize_qk=True, **FINAL, backend=backend)
    seeds = [torch.randn_like(out) for out in results]
    for out, want in zip(results, expected, strict=True):
        assert_accurate(out, want, torch.float32)
    gradients = (torch.autograd.grad(outs, leaves, seeds) for outs in (results, expected))
    for key, got, want in zip(inputs, *gradients, strict=True):
        assert_accurate(got, want, torch.float32, gradient=True, name=key)


@pytest.mark.slow
@every_backend
@both_gates
@pytest.mark.parametrize("dtype", DTYPES)
def test_no_option(backend, channels, dtype):
    o = check(stateless(rule_inputs(dtype=dtype, channels=channels)), backend)
    assert o.dtype == dtype and o.is_contiguous()


@every_backend
@both_gates
@pytest.mark.parametrize(
    "dtype", [*DTYPES[:2], pytest.param(torch.float16, marks=pytest.mark.slow)]
)
def test_every_option(backend, channels, dtype):
    _, final = check(rule_inputs(1, 140, dtype=dtype, channels=channels), backend, **EVERY_OPTION)
    assert final.dtype == torch.float32


@both_gates
@pytest.mark.parametrize("Hv", [10, 16, 34])
def test_the_torch_backend_takes_three_chunks_at_once_or_two_or_one(channels, Hv):
    inputs = rule_inputs(2, 7 * 32 + 5, 2, Hv, 4, 8, channels=channels)
    check(inputs, "torch", **EVERY_OPTION)


@both_gates
def test_float64(channels):
    inputs = {name: x.double() for name, x in rule_inputs(channels=channels).items()}
    assert [out.dtype for out in check(inputs, "torch", **EVERY_OPTION)] == [torch.float64] * 2


@pytest.mark.slow
@every_backend
@both_gates
@pytest.mark.parametrize(
    ("K", "V", "dtype"),
    [
        (128, 128, torch.bfloat16),
        (128, 128, torch.float16),
        (128, 128, torch.float32),
        (96, 192, torch.bfloat16),
        (64, 128, torch.bfloat16),
        (256, 256, torch.bfloat16),
        (200, 35, torch.float32),
        (2, 1, torch.float32),
    ],
    ids=str,
)
def test_head_sizes(backend, channels, K, V, dtype):
    check(rule_inputs(1, 140, K=K, V=V, dtype=dtype, channels=channels), backend, **EVERY_OPTION)


@pytest.mark.slow
@every_backend
@both_gates
@settings(max_examples=5)
@given(b=st.integers(1, 2), T=st.integers(1, 200), Hk=st.sampled_from([2, 1, 3, 6]))
def test_any_length_and_grouping(backend, channels, b, T, Hk):
    torch.manual_seed(T)
    inputs = rule_inputs(b, T, Hk, 6, dtype=torch.bfloat16, channels=channels)
    check(inputs, backend, **EVERY_OPTION)


@pytest.mark.slow
@every_backend
@both_gates
@pytest.mark.parametrize("view", [misaligned, transposed])
def test_any_strides(backend, channels, view):
    inputs = rule_inputs(dtype=torch.bfloat16, channels=channels)
    check({name: view(x) for name, x in inputs.items()}, backend, **EVERY_OPTION)


@pytest.mark.slow
@every_backend
@both_gates
def test_slices_of_one_projection_and_a_gradient_of_stride_zero(backend, channels):
    parts = stateless(rule_inputs(dtype=torch.bfloat16, channels=channels))
    fused = torch.cat([x.flatten(2).bfloat16() for x in parts.values()], -1)
    widths, found = [x[0, 0].numel() for x in parts.values()], []
    for source, name in ((fused, backend), (fused.double(), "reference")):
        slices = zip(source.requires_grad_().split(widths, -1), parts.values(), strict=True)
        o = mixkern.delta_rule(*(x.view(like.shape) for x, like in slices), backend=name)
        found.append(torch.autograd.grad(o.sum(), source)[0].split(widths, -1))
    for name, got, want in zip(parts, *found, strict=True):
        assert_accurate(got, want, torch.bfloat16, gradient=True, name=name)


@pytest.mark.slow
@every_backend
@both_gates
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64], ids=str)
def test_gates_and_states_of_another_dtype(backend, channels, dtype):
    inputs = rule_inputs(1, channels=channels)
    leaves = [inputs[name].to(dtype).requires_grad_() for name in ("g", "beta", "initial_states")]
    found = []
    for name, (g, beta, state) in ((backend, leaves), ("reference", [x.double() for x in leaves])):
        given = inputs | {"g": g, "beta": beta, "initial_states": state}
        o = mixkern.delta_rule(**given, backend=name)
        found.append((o, torch.autograd.grad(o.sin().sum(), leaves)))
    (o, got), (expected, wanted) = found
    assert_accurate(o, expected, torch.float32)
    coarser = torch.bfloat16 if dtype == torch.bfloat16 else torch.float32
    for gradient, want in zip(got, wanted, strict=True):
        assert gradient.dtype == dtype
        assert_accurate(gradient, want, coarser, gradient=True)


@pytest.mark.slow
@every_backend
@both_gates
@pytest.mark.parametrize("name", ["q", "k", "v", "g", "beta", "initial_states"])
def test_one_gradient_alone_and_only_through_the_final_state(backend, channels, name):
    inputs = rule_inputs(1, channels=channels)
    leaf, gradients = inputs[name].requires_grad_(), []
    for one in (backend, "reference"):
        o, final = mixkern.delta_rule(**inputs, **EVERY_OPTION, backend=one)
        gradients += torch.autograd.grad((o if name == "q" else final).square().sum(), leaf)
    assert_accurate(*gradients, torch.float32, gradient=True)


@pytest.mark.slow
@every_backend
@both_gates
@pytest.mark.parametrize("packing", ["cu_seqlens", "seq_idx"])
def test_packed_without_states(backend, channels, packing):
    lengths = (3, 64, 1, 70)
    cuts = offsets(*lengths) if packing == "cu_seqlens" else run_ids(lengths)
    check(stateless(rule_inputs(1, 138, channels=channels)), backend, **{packing: cuts})


@pytest.mark.slow
@every_backend
@both_gates
def test_inputs_are_unchanged_and_gradients_repeat_bit_for_bit(backend, channels):
    inputs = rule_inputs(dtype=torch.bfloat16, channels=channels)
    leaves = [x.requires_grad_() for x in inputs.values()]
    copies = [x.detach().clone() for x in leaves]
    results = mixkern.delta_rule(**inputs, **EVERY_OPTION, backend=backend)
    seeds = [torch.randn_like(out) for out in results]
    copies += [seed.clone() for seed in seeds]
    first, second = (torch.autograd.grad(results, leaves, seeds, retain_graph=True) for _ in "12")
    assert all(map(torch.equal, first, second))
    assert all(map(torch.equal, leaves + seeds, copies))


@pytest.mark.parametrize("backend", [*BACKENDS, "reference"])
@both_gates
@pytest.mark.parametrize("sizes", [{"b": 0}, {"T": 0}, {"K": 0}, {"V": 0}, {"Hv": 0}], ids=str)
def test_empty(backend, channels, sizes):
    check(rule_inputs(**{"T": 3} | sizes, channels=channels), backend, **EVERY_OPTION)


@every_backend
@both_gates
@pytest.mark.parametrize(("K", "V"), [(128, 128), (96, 192), (19, 5)])
def test_a_step_at_any_head_size(backend, channels, K, V):
    inputs = rule_inputs(1, 1, 2, 4, K, V, channels=channels)
    expected, final = mixkern.delta_rule(**inputs, scale=0.3, **FINAL, backend="reference")
    state = inputs.pop("initial_states")
    o = mixkern.delta_rule_step(state, **cut(inputs, 0), scale=0.3, backend=backend)
    assert_accurate(o, expected[:, 0], torch.float32)
    assert_accurate(state, final, torch.float32)


@every_backend
def test_a_step_on_a_bfloat16_state(backend):
    inputs = rule_inputs(T=1, dtype=torch.bfloat16)
    state = inputs.pop("initial_states").bfloat16()
    expected = mixkern.delta_rule(**inputs, initial_states=state, **FINAL, backend="reference")
    o = mixkern.delta_rule_step(state, **cut(inputs, 0), backend=backend)
    assert_accurate(o, expected[0][:, 0], torch.bfloat16)
    assert_accurate(state, expected[1], torch.bfloat16)


def test_heads_too_wide_for_the_kernels():
    check(rule_inputs(1, 5, K=257, V=300), "torch", **EVERY_OPTION)


@pytest.mark.gpu
@both_gates
@pytest.mark.parametrize("lengths", [None, (1, 2900, 0, 63, 1100)], ids=["whole", "packed"])
def test_a_model_sized_row(channels, lengths):
    sequences, cuts = (len(lengths), offsets(*lengths)) if lengths else (1, None)
    inputs = rule_inputs(1, 4100, 2, 4, 128, 128, torch.bfloat16, channels, sequences)
    inputs["g"][:, :, 0] = 0
    check(inputs, "auto", cu_seqlens=cuts, **EVERY_OPTION)


@pytest.mark.gpu
@both_gates
def test_a_view_that_ends_past_two_billion_elements(channels):
    T, tail, dtype = 210_000, slice(-100, None), torch.bfloat16
    fused = torch.empty(1, T, 10_576, dtype=dtype, device=DEVICE)
    q, k, v = fused[..., :384].normal_().view(1, T, 3, 1, 128).unbind(2)
    g = -F.softplus(randn(1, T, 1, *[128] * channels)) - math.log(1.2)
    inputs = {"q": q, "k": k, "v": v, "g": g, "beta": randn(1, T, 1).sigmoid()}
    leaves = [x.requires_grad_() for x in inputs.values()]
    # The head forgets within a few tokens, so the last 300 decide the last 100.
    short = [x[:, -300:].detach().double().requires_grad_() for x in leaves]
    o = mixkern.delta_rule(*leaves, normalize_qk=True)
    expected = mixkern.delta_rule(*short, normalize_qk=True, backend="reference")
    assert_accurate(o[:, tail], expected[:, tail], dtype, bound_16=DELTA_RULE_BOUND_16)
    seed = torch.randn_like(o)
    ours = torch.autograd.grad(o, leaves, seed)
    exact = torch.autograd.grad(expected, short, seed[:, -300:].double())
    for name, got, want in zip(inputs, ours, exact, strict=True):
        assert_accurate(got[:, tail], want[:, tail], dtype, gradient=True, name=name)
