"""The layers that pass a state from piece to piece."""

import math
import random

import pytest
import torch

import mixkern
from mixkern._core.accuracy import BOUND_16, DELTA_RULE_BOUND_16
from mixkern.distributed import shard, unshard
from tests.distributed.support import bytes_received, check
from tests.ops.delta_rule.cases import stateless
from tests.ops.recurrent.cases import (
    EVERY_OPTION,
    SOFT,
    TIMED,
    conv_inputs,
    offsets,
    rule_inputs,
    run_ids,
    scan_inputs,
)
from tests.support import DEVICE, assert_accurate, needs_triton, randn

AXES = dict.fromkeys([*TIMED, "seq_idx"], 1)
OPTIONS = {"ssd": SOFT | {"dt_limit": (0.05, 0.3)}, "causal_conv1d": {"activation": "silu"}}
OPTIONS |= {"gdn": {"normalize_qk": True}, "kda": {"scale": 0.3}}
RULES = {"gdn": "delta_rule", "kda": "delta_rule"}
every_layer = pytest.mark.parametrize("name", OPTIONS)


def on_sizes(sizes, **fewer):
    """Every layer on these numbers of ranks, or some on fewer, to save time."""
    pairs = [(size, name) for name in OPTIONS for size in fewer.get(name, sizes)]
    return pytest.mark.parametrize(("size", "name"), pairs)


def make(name, **sizes):
    if name == "ssd":
        return scan_inputs(**sizes, extras=EVERY_OPTION)
    if name in RULES:
        return rule_inputs(**sizes, channels=name == "kda")
    return conv_inputs(**sizes)


def compare(group, name, inputs, **options):
    options |= OPTIONS[name] | {"bound_16": DELTA_RULE_BOUND_16 if name in RULES else BOUND_16}
    check(
        group, RULES.get(name, name), inputs, AXES, [1, None], return_final_states=True, **options
    )


def rows(group, name, lengths, dtype=torch.float32, **options):
    for T in lengths:
        compare(group, name, make(name, T=T, dtype=dtype), **options)


@on_sizes([1, 2, 3, 4], gdn=[1, 4], kda=[3])
def test_rows_of_any_length(on_ranks, size, name):
    on_ranks(size, rows, name, [0, 1, 2, 7, 8, 21, 150])


@every_layer
def test_bfloat16(on_ranks, name):
    on_ranks(4, rows, name, [150], torch.bfloat16)


@every_layer
@pytest.mark.parametrize("backend", ["torch", "reference"])
@pytest.mark.parametrize("only", ["x", "initial_states"])
def test_ranks_without_tokens_join_a_backward_pass_for_one_input(on_ranks, name, backend, only):
    only = "v" if only == "x" and name in RULES else only
    on_ranks(4, rows, name, [2], backend=backend, wrt=[only])


@pytest.mark.parametrize("only", ["q", "k", "g", "beta"])
def test_a_gradient_that_reaches_no_summary_or_both(on_ranks, only):
    on_ranks(4, rows, "gdn", [2, 21], wrt=[only])


@pytest.mark.slow
@every_layer
@needs_triton
def test_on_the_kernels(on_ranks, name):
    on_ranks(2, rows, name, [21], backend="triton")


def bare(group):
    check(group, "ssd", scan_inputs(), AXES, [1], **SOFT)
    check(group, "delta_rule", stateless(rule_inputs(Hk=2, Hv=4)), AXES, [1])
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


@on_sizes([2, 4], gdn=[2], kda=[2])
def test_packed_sequences(on_ranks, size, name):
    on_ranks(size, documents, name)


def call(group, name, inputs):
    parts = {k: shard(x, group=group) if k in AXES else x for k, x in inputs.items()}
    function = getattr(mixkern.distributed, RULES.get(name, name))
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


@every_layer
def test_nan_stays_in_its_sequence(on_ranks, name):
    on_ranks(4, poisoned, name)


def forgetful(group):
    inputs = make("ssd", b=1, T=16, sequences=2) | {"cu_seqlens": offsets(7, 9)}
    inputs["A"][0] = -math.inf
    compare(group, "ssd", inputs, wrt=["x"], backend="torch")


def test_a_head_that_forgets_at_once(on_ranks):
    on_ranks(2, forgetful)


def extreme_gates(group, name):
    """With nearly parallel keys, the first piece's state still decides most of the last one's."""
    inputs = make(name, b=1, T=200)
    inputs["k"] = (1 + randn(1, 200, 1, 16) / 20) / 4.2
    inputs["g"][:, :, 0], inputs["g"][:, [30, 149, 150], 1] = 0, -math.inf
    compare(group, name, inputs)


@pytest.mark.parametrize("name", RULES)
def test_a_head_that_never_forgets_beside_one_that_starts_afresh(on_ranks, name):
    on_ranks(4, extreme_gates, name)


def pooled(group, name):
    indices = torch.tensor([3, -1, 0], device=DEVICE)
    for b, packing in (3, {}), (1, {"cu_seqlens": offsets(5, 9, 6)}):
        inputs = make(name, b=b, T=23, sequences=5) | packing | {"state_indices": indices}
        alone = inputs | {"initial_states": inputs["initial_states"].clone()}
        results = call(group, name, inputs)
        expected = getattr(mixkern, RULES.get(name, name))(
            **alone, **OPTIONS[name], return_final_states=True
        )
        for out, want in zip(results, expected, strict=True):
            assert_accurate(out, want, torch.float32)
        assert_accurate(inputs["initial_states"], alone["initial_states"], torch.float32)


@every_layer
def test_a_pool_is_updated_on_every_rank(on_ranks, name):
    on_ranks(4, pooled, name)


def traffic(group, name, T):
    parts = {k: shard(x, group=group) if k in AXES else x for k, x in make(name, T=T).items()}
    return bytes_received(
        group, lambda: getattr(mixkern.distributed, RULES.get(name, name))(**parts, group=group)
    )


@pytest.mark.parametrize(
    ("name", "state"),
    [("ssd", 4 * 16 * 32 + 4), ("causal_conv1d", 3 * 48), ("kda", 2 * 16 * (32 + 16))],
)
@pytest.mark.parametrize("T", [16, 300])
def test_only_summaries_are_sent(on_ranks, name, state, T):
    other_pieces, b = 6, 2
    assert on_ranks(4, traffic, name, T) == [other_pieces * b * (4 * state + 1)] * 4
