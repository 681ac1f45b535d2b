"""The Gluon kernel for heads above 256. It runs only on a Hopper GPU."""

from unittest import mock

import pytest
import torch

from mixkern import attention, attention_varlen
from tests.ops.attention.cases import (
    BF16,
    ON_HOPPER,
    check,
    check_dropout,
    check_packed,
    check_padded_queries,
    check_repeats,
    inputs,
    ints,
    packed,
)
from tests.support import DEVICE, assert_accurate, check_plan, randn, replayed

pytestmark = ON_HOPPER


@pytest.fixture(autouse=True)
def _small_calls_reach_it(monkeypatch):
    """With few programs and a small cache, they also take many waves and sections."""
    from mixkern.ops.attention.kernels import configs, hopper_wide

    choose = configs.wide_tiles
    monkeypatch.setattr(configs, "HOPPER_LOGITS", 0)
    monkeypatch.setattr(
        configs, "wide_tiles", lambda *args: choose(*args)._replace(programs=5, section_heads=3)
    )
    with mock.patch.object(hopper_wide, "forward", wraps=hopper_wide.forward) as launch:
        yield
    assert launch.called


@pytest.mark.parametrize(
    ("Hq", "D", "Dv", "dtype", "softcap"),
    [(4, 512, 512, BF16, None), (6, 328, 72, torch.float16, 5.0), (2, 40, 392, BF16, None)],
    ids=str,
)
def test_lengths_and_masks(Hq, D, Dv, dtype, softcap):
    for Tq, Tk in (333, 333), (65, 531), (133, 1), (256, 200):
        tensors = inputs(Tq=Tq, Tk=Tk, Hq=Hq, D=D, Dv=Dv, dtype=dtype)
        for options in (
            {},
            {"causal": True},
            {"window": (100, 9)},
            {"causal": True, "kv_start": 37, "kv_end": 190, "q_offset": 11},
        ):
            check(tensors, "triton", softcap=softcap, **options)


def test_nan_outside_each_rows_keys():
    tensors = inputs(B=5, Tq=100, Tk=400, D=512)
    del tensors["sinks"]
    start, end = ints(0, 131, 200, 400, 90), ints(33, 400, 355, 500, 20)
    j = torch.arange(400, device=DEVICE)
    absent = (j < start[:, None]) | (j >= end[:, None])
    tensors["k"][absent] = tensors["v"][absent] = torch.nan
    check(tensors, "triton", causal=True, kv_start=start, kv_end=end)


def test_nan_in_padded_queries():
    check_padded_queries("triton", 300, D=512)


def test_infinite_sinks():
    sinks = torch.tensor([-torch.inf, torch.inf, 1e4, -1e4], device=DEVICE)
    check(inputs(Tq=300, Tk=200, D=512) | {"sinks": sinks}, "triton", causal=True)


def test_strided_inputs():
    q = randn(2, 4, 200, 512, dtype=BF16).transpose(1, 2)
    k, v = randn(2, 200, 2, 2, 512, dtype=BF16).unbind(3)
    check({"q": q, "k": k, "v": v, "sinks": randn(4)}, "triton", causal=True)


def test_peaks_that_keep_rising():
    """Keys are walked from the last, and a row's sums are rescaled only after a large rise."""
    tensors = inputs(Tq=200, Tk=900, D=512, dtype=torch.float16)
    tensors["q"][..., 0] = torch.linspace(0, 8, 200, device=DEVICE)[:, None]
    tensors["k"][..., 0] = torch.linspace(150, -150, 900, device=DEVICE)[:, None]
    check(tensors, "triton", gradients=False)


@pytest.mark.parametrize("splits", [1, 2])
def test_packed_rows_with_several_heads_in_a_program(monkeypatch, splits):
    monkeypatch.setattr("mixkern.ops.attention.kernels.configs.head_splits", lambda *_: splits)
    tensors = packed([5, 300, 0, 1, 128, 90], [5, 300, 7, 133, 100, 0], padding=70, Hq=8, D=512)
    for name in "kv":
        tensors[name][-70:] = torch.nan
    check_packed(tensors, "triton")
    check_dropout(attention_varlen, tensors, "triton", causal=True)


def test_dropout():
    options = {"causal": True, "kv_start": 37, "kv_end": 290, "q_offset": 111}
    check_dropout(attention, inputs(Tq=133, Tk=300, D=512), "triton", **options)


def test_gradients_repeat():
    check_repeats(inputs(Tq=300, Tk=300, D=512), causal=True)


def test_planned_calls():
    check_plan(attention, lambda: inputs(Tq=200, Tk=200, D=512), causal=True)


def test_cuda_graph_follows_new_bounds():
    q, k, v, _ = inputs(Tq=200, Tk=700, D=512).values()
    options = {"causal": True, "kv_start": ints(0, 0), "kv_end": ints(700, 700)}
    replay = replayed(lambda: attention(q, k, v, **options))
    options["kv_end"].copy_(ints(75, 412))
    assert_accurate(replay(), attention(q, k, v, **options, backend="reference"), BF16)
