import math
import random

import pytest
import torch

import mixkern
from mixkern.distributed import shard, unshard
from tests.distributed.support import bytes_received, check
from tests.ops.recurrent.cases import EVERY_OPTION, SOFT, conv_inputs, offsets, run_ids, scan_inputs
from tests.support import DEVICE, assert_accurate, needs_triton

AXES = dict.fromkeys(["x", "dt", "B", "C", "z", "seq_idx"], 1)
OPTIONS = {"ssd": SOFT | {"dt_limit": (0.05, 0.3)}, "causal_conv1d": {"activation": "silu"}}
both = pytest.mark.parametrize("name", OPTIONS)
sizes = pytest.mark.parametrize("size", [2, 4])


def make(name, **sizes):
    if name == "ssd":
        return scan_inputs(**sizes, extras=EVERY_OPTION)
    return conv_inputs(**sizes)


def compare(group, name, inputs, **options):
    check(
        group, name, inputs, AXES, [1, None], return_final_states=True, **OPTIONS[name], **options
    )


def rows(group, name, lengths, dtype=torch.float32, **options):
    for T in lengths:
        compare(group, name, make(name, T=T, dtype=dtype), **options)


@both
@pytest.mark.parametrize("size", [1, 2, 3, 4])
def test_rows_of_any_length(on_ranks, size, name):
    on_ranks(size, rows, name, [0, 1, 2, 7, 8, 21, 150])


@both
def test_bfloat16(on_ranks, name):
    on_ranks(4, rows, name, [150], torch.bfloat16)


@both
@pytest.mark.parametrize("backend", ["torch", "reference"])
@pytest.mark.parametrize("only", ["x", "initial_states"])
def test_ranks_without_tokens_join_a_backward_pass_for_one_input(on_ranks, name, backend, only):
    on_ranks(4, rows, name, [2], backend=backend, wrt=[only])


@pytest.mark.slow
@both
@needs_triton
def test_on_the_kernels(on_ranks, name):
    on_ranks(2, rows, name, [21], backend="triton")


def bare(group):
    check(group, "ssd", scan_inputs(), AXES, [1], **SOFT)
    for W in 1, 2, 8:
        inputs = conv_inputs(T=19, W=W)
        check(group, "causal_conv1d", {k: inputs[k] for k in ("x", "weight")}, AXES, [1])


def test_no_options(on_ranks):
    on_ranks(4, bare)


def documents(group, name):
    draw = random.Random(0)
    fixed = [[], [0], [0, 0, 4, 0, 4, 0, 8, 0], [16], [1] * 16, [3, 29]]
    drawn = [[draw.choice([0, 1, 2, 3, 9, 20]) for _ in range(5)] for _ in range(6)]
    for lengths in fixed + drawn:
        padding = draw.choice([0, 0, 1, 16])
        inputs = make(name, b=1, T=sum(lengths) + padding, sequences=len(lengths))
        for key in AXES.keys() & inputs.keys():
            inputs[key][:, sum(lengths) :] = math.nan
        compare(group, name, inputs | {"cu_seqlens": offsets(*lengths)})
    for runs in [[8, 8], [16]], [[1] * 16, [2, 13, 1]], [[1, 1], [2]], [[5, 30, 6], [40, 1]]:
        compare(group, name, make(name, T=sum(runs[0])) | {"seq_idx": run_ids(*runs)})


@both
@sizes
def test_packed_sequences(on_ranks, size, name):
    on_ranks(size, documents, name)


def call(group, name, inputs):
    parts = {k: shard(x, group=group) if k in AXES else x for k, x in inputs.items()}
    function = getattr(mixkern.distributed, name)
    y, final = function(**parts, **OPTIONS[name], return_final_states=True, group=group)
    return unshard(y, group=group), final


def poisoned(group, name):
    for packing in {"cu_seqlens": offsets(13, 19)}, {"seq_idx": run_ids([13, 19])}:
        inputs = make(name, b=1, T=32, sequences=1 + ("cu_seqlens" in packing))
        timed = [inputs[k] for k in AXES if k in inputs]
        for x in timed:
            x[:, :13] = math.nan
            x.requires_grad_()
        y, final = call(group, name, inputs | packing)
        grads = torch.autograd.grad(y[:, 13:].sum(), timed)
        assert final[-1].isfinite().all() and all(x[:, 13:].isfinite().all() for x in (y, *grads))


@both
def test_nan_stays_in_its_sequence(on_ranks, name):
    on_ranks(4, poisoned, name)


def forgetful(group):
    inputs = make("ssd", b=1, T=16, sequences=2) | {"cu_seqlens": offsets(7, 9)}
    inputs["A"][0] = -math.inf
    compare(group, "ssd", inputs, wrt=["x"], backend="torch")


def test_a_head_that_forgets_at_once(on_ranks):
    on_ranks(2, forgetful)


def pooled(group, name):
    indices = torch.tensor([3, -1, 0], device=DEVICE)
    for b, packing in (3, {}), (1, {"cu_seqlens": offsets(5, 9, 6)}):
        inputs = make(name, b=b, T=23, sequences=5) | packing | {"state_indices": indices}
        alone = inputs | {"initial_states": inputs["initial_states"].clone()}
        results = call(group, name, inputs)
        expected = getattr(mixkern, name)(**alone, **OPTIONS[name], return_final_states=True)
        for out, want in zip(results, expected, strict=True):
            assert_accurate(out, want, torch.float32)
        assert_accurate(inputs["initial_states"], alone["initial_states"], torch.float32)


@both
def test_a_pool_is_updated_on_every_rank(on_ranks, name):
    on_ranks(4, pooled, name)


def traffic(group, name, T):
    parts = {k: shard(x, group=group) if k in AXES else x for k, x in make(name, T=T).items()}
    return bytes_received(group, lambda: getattr(mixkern.distributed, name)(**parts, group=group))


@pytest.mark.parametrize(("name", "state"), [("ssd", 4 * 16 * 32 + 4), ("causal_conv1d", 3 * 48)])
@pytest.mark.parametrize("T", [16, 300])
def test_only_summaries_are_sent(on_ranks, name, state, T):
    other_pieces, b = 6, 2
    assert on_ranks(4, traffic, name, T) == [other_pieces * b * (4 * state + 1)] * 4
