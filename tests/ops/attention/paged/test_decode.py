"""How the decode kernel deals out its work, and dense calls that take it."""

from unittest import mock

import pytest
import torch

from mixkern import append_paged, attention, attention_paged
from mixkern.ops.attention.paged import op
from tests.ops.attention import cases
from tests.ops.attention.cases import BF16, ints
from tests.ops.attention.paged.cases import bits, check, exact, paged
from tests.support import BACKENDS, DEVICE, assert_accurate, check_plan, randn, replays_only

pytest.importorskip("triton")

from mixkern.ops.attention.paged.kernels import configs as decode_configs
from mixkern.ops.attention.paged.kernels import decode

MOST = 2**31 - 1


def in_parts(count):
    others = dict.fromkeys(["short_tiles", "hopper_step"], lambda *_: None)
    return mock.patch.multiple(decode_configs, parts=lambda *_: count, **others)


@pytest.mark.parametrize(("parts", "window"), [(0, 16), (8, 16), (8, None)])
def test_the_sink_counts_once(parts, window):
    call = paged([4096], Hq=4, Hkv=1) | {"sinks": torch.full((4,), 5.0, device=DEVICE)}
    with in_parts(parts):
        check(call, "triton", window=window)


@pytest.mark.parametrize(
    ("lens", "counts", "parts"),
    [
        ([2600, 5, 800], 1, 16),  # more parts of one tile than the merge reads in a step
        ([600, 70], 17, 6),  # several split tiles in a sequence
        ([600, 70, 800], [1, 35, 17], 12),
        ([1281], 1, 5),  # the last part of 21 steps has just one key
        ([1541], 1, 6),  # and that of 25 has none
    ],
)
def test_split_keys(lens, counts, parts):
    with in_parts(parts):
        check(paged(lens, counts, Hq=4, Hkv=1), "triton")


@pytest.mark.parametrize("B", [127, 140])
def test_more_sequences_than_the_plan_reads_at_once(B):
    lens, counts = [0] * B, [0] * B
    for b, length in (1, 520), (100, 9), (B - 2, 600), (B - 1, 30):
        lens[b], counts[b] = length, 2
    with in_parts(5):
        check(paged(lens, counts, Hq=4, Hkv=1, pad=1), "triton")


def test_many_sequences_are_not_split():
    with mock.patch.object(decode_configs, "AMPLE_WAVES", 0):
        check(paged([520, 20], 17, Hq=4, Hkv=1), "triton")


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(
    ("page", "lens", "offsets"),
    [(-1, (40, MOST), (4, MOST)), (MOST, (40, -MOST - 1), (1000, 5)), (1000, (MOST, 40), (4, 6))],
)
def test_wild_indices_stay_in_bounds(backend, page, lens, offsets):
    """A GPU call cannot check them. Sequence 0 is sound, and has to come out right."""
    call = paged([520, 40, 40], [2, 2, 2])
    expected = exact(call)[0][:2]
    call["page_table"][1:] = page
    call["kv_lens"][1:], call["cu_seqlens_q"][2:] = ints(*lens), ints(*offsets)
    fenced = torch.zeros(2, len(call["k_cache"]) + 2, 16, 2, 64, dtype=BF16, device=DEVICE)
    cache = {name: call[name] for name in ("page_table", "kv_lens", "cu_seqlens_q")}
    with mock.patch.object(op, "check_contents"):
        out = attention_paged(**call, backend=backend)
        append_paged(*randn(2, 6, 2, 64, dtype=BF16), *fenced[:, 1:-1], **cache, backend=backend)
    assert not fenced[:, [0, -1]].any() and fenced.flatten(3).any(3).sum() <= 4
    assert_accurate(out[:2], expected, BF16)


@pytest.mark.gpu
def test_results_repeat_bit_for_bit():
    call = paged([40000, 600])
    first, *later = (attention_paged(**call, backend="triton") for _ in range(4))
    assert all(torch.equal(bits(first), bits(out)) for out in later)
    assert_accurate(first, exact(call)[0], BF16)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("Tq", "options"),
    [
        (1, {}),
        (4, {"causal": True, "kv_start": 70, "kv_end": 1090}),
        (4, {"causal": True, "q_offset": -2}),
        (4, {"window": (1024, 3), "q_offset": 1030, "scale": -0.1}),
        (20, {"causal": True, "softcap": 3.0, "kv_start": (0, 1060), "kv_end": (1050, 2000)}),
    ],
    ids=str,
)
def test_dense_calls_with_few_queries(Tq, options):
    tensors = cases.inputs(Tq=Tq, Tk=1100, Hq=8)
    options = options | {k: ints(*x) for k, x in options.items() if k[:2] == "kv" and Tq == 20}
    j = torch.arange(1100, device=DEVICE).expand(2, -1).T
    absent = ((j < options.get("kv_start", 0)) | (j >= options.get("kv_end", 1100))).T
    tensors["k"][absent] = tensors["v"][absent] = torch.nan
    with mock.patch.object(decode, "attend", wraps=decode.attend) as spy, in_parts(8):
        cases.check(tensors, "triton", gradients=False, **options)
    spy.assert_called_once()


@pytest.mark.gpu
def test_planned_calls():
    check_plan(attention, lambda: cases.inputs(Tq=1, Tk=1100, Hq=8), gradients=False)

    def step():
        call, (k, v) = paged([700, 20]), randn(2, 2, 1, 2, 64, dtype=BF16)
        append_paged(k, v, *list(call.values())[:4])
        assert torch.equal(call["v_cache"][int(call["page_table"][1, 1]), 3], v[1, 0])
        check(call, "triton")

    step(), step()
    with replays_only():
        step()
