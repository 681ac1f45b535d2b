"""Packed sequences and state pools, in the scan, the convolution and the delta rule."""

import math
from itertools import pairwise

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.ops.recurrent.cases import LAYERS, SCAN, cut, offsets, run_ids
from tests.support import (
    BACKENDS,
    DEVICE,
    assert_accurate,
    check_against_reference,
    needs_triton,
    randn,
    replayed,
)

FINAL = {"return_final_states": True}
every_backend = pytest.mark.parametrize("backend", BACKENDS)
every_layer = pytest.mark.parametrize("layer", LAYERS)


def indices(*rows):
    return torch.tensor(rows, dtype=torch.int32, device=DEVICE)


@every_layer
@pytest.mark.parametrize("backend", [*BACKENDS, "reference"])
def test_packed_equals_separate_calls(layer, backend):
    inputs, cu_seqlens = layer.inputs(b=1, T=76, sequences=3), offsets(5, 70, 1)
    y, final = layer.call(**inputs, cu_seqlens=cu_seqlens, **FINAL, backend=backend)
    for i, (start, stop) in enumerate(pairwise(cu_seqlens.tolist())):
        alone = cut(inputs, slice(start, stop)) | {"initial_states": inputs["initial_states"][[i]]}
        expected = layer.call(**alone, **FINAL, backend="reference")
        assert_accurate(y[:, start:stop], expected[0], torch.float32)
        assert_accurate(final[[i]], expected[1], torch.float32)


@pytest.mark.slow
@every_layer
@every_backend
@settings(max_examples=3)
@given(data=st.data(), padding=st.sampled_from([1, 9]))
def test_any_offsets(layer, backend, data, padding):
    edges = [layer.piece + 3, 0, 1, 2, layer.piece // 2 - 1, layer.piece // 2, layer.piece]
    lengths = data.draw(st.lists(st.sampled_from(edges), min_size=2, max_size=4))
    torch.manual_seed(sum(lengths))
    inputs = layer.inputs(1, sum(lengths) + padding, dtype=torch.bfloat16, sequences=len(lengths))
    options = {"cu_seqlens": offsets(*lengths), **FINAL}
    layer.check(inputs, backend, **options)


@every_layer
@every_backend
def test_nan_stays_in_its_sequence_and_padding_has_no_effect(layer, backend):
    end = 2 * layer.piece + 9
    inputs = layer.inputs(1, end + 9, dtype=torch.bfloat16, sequences=5)
    options = {"cu_seqlens": offsets(3, 2, 0, end - 6, 1), **FINAL}
    for x in cut(inputs, slice(end, None), only=True).values():
        x.fill_(math.nan)
    y, _ = check_against_reference(layer.call, inputs, backend, bound_16=layer.bound_16, **options)
    assert not y[:, end:].any()

    for x in cut(inputs, slice(3, 5), only=True).values():
        x.fill_(math.nan)
    x, others = inputs["x"].requires_grad_(), [0, 1, 2, *range(5, end + 9)]
    spoiled, final = layer.call(**inputs, **options, backend=backend)
    assert torch.equal(spoiled[:, others], y[:, others]) and final[[0, 2, 3, 4]].isfinite().all()
    (dx,) = torch.autograd.grad((spoiled, final), x, (torch.randn_like(y), torch.randn_like(final)))
    assert dx[:, others].isfinite().all()


@every_layer
@every_backend
def test_seq_idx_restarts_at_every_change(layer, backend):
    seq_idx = run_ids((3, 1, layer.piece + 7, 2, 8), (layer.piece + 21,))
    inputs = layer.inputs(*seq_idx.shape, dtype=torch.bfloat16)
    layer.check(inputs, backend, seq_idx=seq_idx, **FINAL)


@every_layer
@every_backend
def test_no_sequences(layer, backend):
    inputs = layer.inputs(1, 5, sequences=0)
    y, final = layer.call(**inputs, cu_seqlens=offsets(), **FINAL, backend=backend)
    assert y.shape == inputs["x"].shape and not y.any() and len(final) == 0


@needs_triton
@pytest.mark.parametrize("packing", ["cu_seqlens", "seq_idx"])
@pytest.mark.op("ssd")
def test_long_packed_sequences_are_scanned_in_pieces(packing, short_spans):
    layer, lengths = SCAN, (7, 600, 93)
    cuts, count = (offsets(*lengths), 3) if packing == "cu_seqlens" else (run_ids(lengths), 1)
    inputs = layer.inputs(1, 700, H=1, G=1, dtype=torch.bfloat16, sequences=count)
    check_against_reference(
        layer.call, inputs, "triton", gradients=False, **{packing: cuts}, **FINAL
    )
    assert short_spans.called


@every_layer
@pytest.mark.parametrize("backend", [*BACKENDS, "reference"])
@pytest.mark.parametrize("packed", [False, True])
def test_pool_is_updated_in_place(layer, backend, packed):
    shape, cuts = ((1, 76), {"cu_seqlens": offsets(5, 2, 60, 1)}) if packed else ((4, 19), {})
    inputs = layer.inputs(*shape, sequences=6)
    pool, rows = inputs["initial_states"], indices(4, -1, 0, 6)
    alone = inputs | {"initial_states": pool[[4, 0, 0, 0]]}
    expected, final = layer.call(**alone, **cuts, **FINAL, backend="reference")
    if packed:
        expected[:, 5:7] = expected[:, 67:] = 0
    else:
        expected[[1, 3]] = 0
    after = pool.clone()
    after[[4, 0]] = final[[0, 2]]
    inputs["x"].requires_grad_()
    y = layer.call(**inputs, **cuts, state_indices=rows, backend=backend)
    assert not y.requires_grad and not pool.requires_grad
    assert_accurate(y, expected, torch.float32)
    assert_accurate(pool, after, torch.float32)
    assert torch.equal(pool[[1, 2, 3, 5]], after[[1, 2, 3, 5]])


@pytest.mark.skipif(DEVICE != "cpu", reason="only the CPU checks offsets")
@every_layer
@pytest.mark.parametrize("backend", [*BACKENDS, "reference"])
@pytest.mark.parametrize("values", [[1, 3, 5], [0, 4, 3], [0, 3, 6]], ids=str)
def test_invalid_offsets_raise_and_leave_the_pool(layer, backend, values):
    inputs = layer.inputs(1, 5, sequences=2) | {"cu_seqlens": torch.tensor(values)}
    before = inputs["initial_states"].clone()
    for pool in ({}, {"state_indices": indices(1, 0)}):
        with pytest.raises(ValueError, match=r"cu_seqlens is .* it needs to start at 0"):
            layer.call(**inputs, **pool, backend=backend)
    assert torch.equal(inputs["initial_states"], before)


@pytest.mark.gpu
@every_layer
def test_wild_offsets_stay_in_bounds(layer):
    inputs = layer.inputs(1, 330, dtype=torch.bfloat16, sequences=5)
    x, wild = inputs["x"].requires_grad_(), indices(-7, 2**31 - 1, 5, 329, -(2**31), 10**6)
    results = layer.call(**inputs, cu_seqlens=wild, **FINAL)
    torch.autograd.grad(results, x, [torch.randn_like(out) for out in results])
    layer.call(**inputs, cu_seqlens=wild, state_indices=indices(-1, 9, 0, 2**31 - 1, 1))
    # A fault would surface in the next call.
    layer.check(inputs, "auto", cu_seqlens=offsets(3, 2, 0, 300, 1), **FINAL)


@pytest.mark.gpu
@every_layer
@pytest.mark.parametrize("packing", ["cu_seqlens", "seq_idx"])
def test_a_graph_replays_with_other_sequences(layer, packing):
    make = offsets if packing == "cu_seqlens" else lambda *lengths: run_ids(lengths)
    inputs = layer.inputs(1, 150, dtype=torch.bfloat16, sequences=3 if make is offsets else 1)
    cuts, x, seed = {packing: make(50, 50, 50)}, inputs["x"], randn(*inputs["x"].shape)

    def train(backend="auto"):
        leaf = x.detach().requires_grad_()
        y, final = layer.call(**inputs | {"x": leaf}, **cuts, **FINAL, backend=backend)
        return y.detach(), *torch.autograd.grad((y * seed).sum() + final.square().sum(), leaf)

    replay = replayed(train)
    cuts[packing].copy_(make(1, 140, 9)), x.normal_()
    for out, want, gradient in zip(replay(), train("reference"), (False, True), strict=True):
        assert_accurate(out, want, torch.bfloat16, gradient=gradient, bound_16=layer.bound_16)
