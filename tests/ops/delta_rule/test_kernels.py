"""Which kernels a call takes, and the paths that small inputs would not reach by themselves."""

import pytest
import torch

import mixkern
from tests.ops.delta_rule.cases import EVERY_OPTION, both_gates, check, stateless
from tests.ops.recurrent.cases import offsets, rule_inputs, run_ids
from tests.support import DEVICE, randn

configs = pytest.importorskip("mixkern.ops.delta_rule.kernels.configs")
BF16 = torch.bfloat16


def chosen(pass_, sequences, capability=90, **changes):
    from mixkern._device.gpu import Gpu

    class Card(Gpu):
        hopper = capability == 90

    problem = configs.Problem(sequences, 32, 2, 128, 128, BF16, False, True)._replace(**changes)
    return configs.choose(pass_, problem, Card(capability, 132, 232448))


def test_the_scan_prepares_its_own_chunks_only_when_its_programs_fill_the_chip():
    assert chosen("forward", 4).fused and chosen("backward", 2).fused
    assert not chosen("forward", 1).fused and not chosen("forward", 4, by_channel=True).fused


@pytest.mark.parametrize(
    "change",
    [{"capability": 100}, {"K": 136}, {"dtype": torch.float32}, {"tma_ready": False}],
    ids=str,
)
def test_other_calls_take_the_triton_kernels(change):
    assert isinstance(chosen("forward", 4, **change), configs.Chunked)


@pytest.mark.parametrize(("K", "V", "name"), [(257, 8, "K"), (8, 257, "V")])
def test_the_kernels_refuse_a_head_past_their_limit(K, V, name):
    with pytest.raises(ValueError, match=f"{name} is 257; the kernels take at most 256"):
        mixkern.delta_rule(**rule_inputs(1, 2, K=K, V=V), backend="triton")


def test_sequences_are_taken_longest_first(monkeypatch):
    from mixkern._device.pieces import RaggedBatch
    from mixkern.ops.delta_rule.kernels import schedule

    monkeypatch.setattr(schedule, "NEIGHBOURS", 4)
    batch = RaggedBatch(torch.empty(1, 40, device=DEVICE), offsets(3, 9, 0, 9, 0, 5, 0), None)
    assert schedule.schedule_of(batch).order[:7].tolist() == [1, 3, 0, 2, 5, 4, 6]


@pytest.mark.slow
@both_gates
@pytest.mark.parametrize(("values", "gradient"), [(1e9, 1e-12), (1e-9, 1e9)])
def test_bfloat16_keeps_its_range(channels, values, gradient):
    def scaled(*args, **kwargs):
        return tuple(out * gradient for out in rule(*args, **kwargs))

    inputs, rule = rule_inputs(1, 140, dtype=BF16, channels=channels), mixkern.delta_rule
    inputs["v"] *= values
    inputs["initial_states"] *= values
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(mixkern, "delta_rule", scaled)
        check(inputs, "triton", **EVERY_OPTION)


@pytest.mark.slow
@both_gates
def test_a_strong_first_gate_leaves_the_initial_state_its_gradient(channels):
    inputs = rule_inputs(1, 140, dtype=BF16, channels=channels)
    inputs["g"].fill_(-20)
    check(inputs, "triton", **EVERY_OPTION)


@pytest.fixture(params=["fused", "by head", "by channel"])
def scan(request, monkeypatch):
    """Each of Hopper's three scans, with two programs to share the sequences."""
    choose, fused = configs.pipelined, request.param == "fused"
    monkeypatch.setattr(configs, "fills_the_chip", lambda *_: fused)
    monkeypatch.setattr(configs, "pipelined", lambda *args: choose(*args)._replace(lanes=2))
    return {"channels": request.param == "by channel", "dtype": BF16}


@pytest.mark.gpu
def test_programs_that_take_many_sequences(scan):
    lengths = 5, 0, 300, 64, 1, 129, 0, 640, 63
    inputs = rule_inputs(1, sum(lengths) + 30, 2, 4, 128, 128, **scan, sequences=len(lengths))
    for name in "q", "k", "v":
        inputs[name][:, -30:] = torch.nan
    check(inputs, "triton", cu_seqlens=offsets(*lengths), **EVERY_OPTION)


@pytest.mark.gpu
def test_nearly_parallel_keys_in_a_long_sequence(scan):
    inputs = rule_inputs(1, 512, 2, 4, 128, 128, **scan)
    inputs["k"] = (randn(128) + 0.03 * randn(1, 512, 2, 128)).to(BF16)
    inputs["beta"].fill_(1.98)
    check(inputs, "triton", cu_seqlens=offsets(512), **EVERY_OPTION)


@pytest.mark.gpu
@pytest.mark.parametrize("K", [40, 96])
def test_heads_that_do_not_fill_their_tiles(scan, K):
    inputs = stateless(rule_inputs(2, 200, 1, 3, K, 136, **scan))
    check(inputs, "triton", seq_idx=run_ids([70, 1, 129], [200]))


@pytest.mark.gpu
def test_rows_with_a_gap_between_them():
    inputs = rule_inputs(2, 100, 2, 4, 128, 128, dtype=BF16)
    inputs["v"] = randn(2, 107, 4, 128, dtype=BF16)[:, 7:]
    check(inputs, "triton", **EVERY_OPTION)


@pytest.mark.gpu
@pytest.mark.parametrize("at_start", [True, False])
def test_clipped_blocks_of_inputs_beside_unmapped_memory(scan, at_start):
    inputs = stateless(rule_inputs(2, 200, 1, 3, 96, 136, **scan))
    torch.cuda.empty_cache()
    # The allocator maps each of these by itself, and unmaps those that are dropped.
    rooms = [torch.empty(32 << 20, dtype=BF16, device=DEVICE) for _ in range(7)][1::2]
    torch.cuda.empty_cache()
    for name, room in zip("qkv", rooms, strict=True):
        x = inputs[name]
        edge = room[: x.numel()] if at_start else room[-x.numel() :]
        inputs[name] = edge.view_as(x).copy_(x)
    check(inputs, "triton", seq_idx=run_ids([70, 1, 129], [200]))
