"""The expert layer's kernel for a few tokens on MXFP4 weights."""

import pytest
import torch

from mixkern import moe_experts
from tests.ops.moe.cases import check_layer, group, layer, uneven
from tests.support import DEVICE, misaligned, needs_triton, replayed, transposed

pytestmark = needs_triton


@pytest.fixture(autouse=True)
def _never_sorted(monkeypatch):
    monkeypatch.setattr("mixkern.ops.moe.kernels.route", None)


def tokens(*ids, D=32, inner=32, dtype=torch.bfloat16):
    call = layer(len(ids), len(ids[0]), E=2 * len(ids) * len(ids[0]), D=D, inner=inner, dtype=dtype)
    for name in "w_up", "w_down":
        call[name] = uneven(*call[name].shape) / call[name].shape[2] ** 0.5
    return call | {"expert_ids": torch.tensor(ids, device=DEVICE)}


def check(call, **options):
    return check_layer(call, "triton", "mxfp4", gradients=False, **options)


def test_gpt_oss():
    check(tokens([3, 0]), activation="gpt_oss", limit=1.0)


@pytest.mark.parametrize(("D", "inner"), [(1056, 32), (32, 1056)])
@pytest.mark.slow
def test_rows_of_more_than_one_step(D, inner):
    call = tokens([1], D=D, inner=inner, dtype=torch.float16)
    check(call | {"b_up": None, "b_down": None}, activation="gelu")


def test_three_tokens_with_skipped_slots_and_any_strides():
    call = tokens([2, -1, 2], [18, 2**32, -7], [17, 2, 5], D=64, dtype=torch.float32)
    call["expert_weights"][:, 1] = torch.nan
    call |= {name: transposed(call[name]) for name in ("expert_ids", "expert_weights", "b_up")}
    assert not check(call | {"hidden": misaligned(call["hidden"])})[1].any()


@pytest.mark.gpu
def test_a_plan_in_a_graph_follows_the_ids():
    call = tokens([3, 0])
    options = {"activation": "gpt_oss", "limit": 1.0}
    packed = call | {name: group(call[name], "mxfp4") for name in ("w_up", "w_down")} | options
    moe_experts(**packed)
    replay = replayed(lambda: moe_experts(**packed))
    call["expert_ids"][0, 0] = 1
    assert torch.equal(replay(), check(call, **options))
