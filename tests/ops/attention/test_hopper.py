"""Gluon has no interpreter, so these run only on a Hopper GPU."""

from contextlib import nullcontext
from unittest import mock

import pytest
import torch

from mixkern import attention, attention_varlen
from mixkern._core.cache import forget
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
from tests.support import assert_accurate, check_plan, deterministic, randn, replayed

pytestmark = ON_HOPPER


@pytest.fixture(autouse=True, params=["scheduled", "drawn"])
def _small_calls_reach_it(monkeypatch, request):
    """With few programs and a small cache, they also take many waves and sections."""
    from mixkern.ops.attention.kernels import configs, hopper_forward

    def crowded(choose):
        order = configs.Order(programs=5, drawn=request.param == "drawn", section_heads=3)
        return lambda *args: choose(*args)._replace(order=order)

    forget()
    monkeypatch.setattr(configs, "HOPPER_LOGITS", 0)
    if request.param == "scheduled":  # as in long rows
        monkeypatch.setattr(configs, "SHORT_KEYS", 0)
    for name in "hopper_tiles", "hopper_backward_tiles":
        monkeypatch.setattr(configs, name, crowded(getattr(configs, name)))
    with mock.patch.object(hopper_forward, "forward", wraps=hopper_forward.forward) as launch:
        yield
    forget()
    assert launch.called


@pytest.mark.parametrize(
    ("Hq", "D", "Dv", "dtype", "softcap"),
    [
        (16, 64, 64, BF16, None),
        (8, 128, 128, BF16, None),
        (4, 256, 256, BF16, 5.0),
        (6, 192, 128, torch.float16, None),
        (8, 136, 40, BF16, 5.0),
        (4, 40, 72, torch.float16, 5.0),
        (6, 80, 96, torch.float16, 5.0),
        (2, 40, 24, BF16, None),
    ],
    ids=str,
)
def test_lengths_and_masks(Hq, D, Dv, dtype, softcap):
    for Tq, Tk in (700, 700), (65, 1031), (333, 1), (512, 200):
        tensors = inputs(Tq=Tq, Tk=Tk, Hq=Hq, D=D, Dv=Dv, dtype=dtype)
        for options in (
            {},
            {"causal": True},
            {"causal": True, "window": 128},
            {"window": (600, 9)},
            {"causal": True, "kv_start": 37, "kv_end": 190, "q_offset": 11},
        ):
            gradients = D == 64 or options.get("window") != 128  # a narrow window's are Triton's
            check(tensors, "triton", gradients=gradients, softcap=softcap, **options)


@pytest.mark.parametrize(
    ("window", "Hq", "D"), [(None, 16, 64), (100, 16, 64), (None, 8, 128), (None, 2, 192)]
)
def test_nan_outside_each_rows_keys(window, Hq, D):
    tensors = inputs(B=5, Tq=200, Tk=700, Hq=Hq, D=D, Dv=min(D, 128))
    del tensors["sinks"]
    start, end = ints(0, 131, 300, 700, 90), ints(33, 700, 555, 800, 20)
    j = torch.arange(700, device="cuda")
    absent = (j < start[:, None]) | (j >= end[:, None])
    tensors["k"][absent] = tensors["v"][absent] = torch.nan
    check(tensors, "triton", causal=True, window=window, kv_start=start, kv_end=end)


def test_infinite_sinks():
    sinks = torch.tensor([-torch.inf, torch.inf, 1e4, -1e4] * 4, device="cuda")
    check(inputs(Tq=300, Tk=200, Hq=16) | {"sinks": sinks}, "triton", causal=True)


def test_strided_inputs():
    q = randn(2, 16, 300, 64, dtype=BF16).transpose(1, 2)
    k, v = randn(2, 300, 2, 2, 64, dtype=BF16).unbind(3)
    check({"q": q, "k": k, "v": v, "sinks": randn(16)}, "triton", causal=True)


def test_cuda_graph_follows_new_bounds():
    q, k, v, _ = inputs(Tq=200, Tk=700, Hq=16).values()
    options = {"causal": True, "kv_start": ints(0, 0), "kv_end": ints(700, 700)}
    replay = replayed(lambda: attention(q, k, v, **options))
    options["kv_end"].copy_(ints(75, 412))
    assert_accurate(replay(), attention(q, k, v, **options, backend="reference"), BF16)


def test_rows_past_two_to_the_31():
    """The pool's aligned view takes the Hopper kernel, and its unaligned view the Triton one."""
    pool = torch.zeros(1, 300, 2**23, dtype=BF16, device="cuda")
    for first in 0, 1:
        fused = pool[..., first : first + 20 * 64].unflatten(2, (20, 64))
        q, k, v = fused.copy_(randn(1, 300, 20, 64)).split([16, 2, 2], 2)
        check({"q": q, "k": k, "v": v, "sinks": randn(16)}, "triton", causal=True)


def test_planned_calls():
    check_plan(attention, lambda: inputs(Tq=300, Tk=300, Hq=16), causal=True)


def test_whole_groups_in_one_program(monkeypatch):
    monkeypatch.setattr("mixkern.ops.attention.kernels.configs.head_splits", lambda *_: 1)
    check(inputs(Tq=700, Tk=700, Hq=16), "triton", causal=True)


@pytest.mark.parametrize(("Hq", "D"), [(16, 64), (8, 128), (2, 192)])
def test_packed_rows_with_nan_padding(Hq, D):
    lengths = [5, 700, 0, 1, 256, 130, 90], [5, 700, 7, 333, 200, 0, 90]
    tensors = packed(*lengths, padding=70, Hq=Hq, D=D, Dv=min(D, 128))
    for name in "kv":
        tensors[name][-70:] = torch.nan
    for options in {}, {"causal": True}, {"causal": True, "window": 600}:
        check_packed(tensors, "triton", **options)


@pytest.mark.parametrize(("Hq", "D"), [(16, 64), (8, 128), (2, 192)])
def test_deterministic_gradients(Hq, D):
    tensors = inputs(Tq=700, Tk=700, Hq=Hq, D=D, Dv=min(D, 128))
    with deterministic():
        check(tensors, "triton", causal=True)
    check_repeats(tensors, causal=True)


@pytest.mark.parametrize("D", [64, 128])
def test_peaks_that_keep_rising(D):
    """Keys are walked from the last, and a row's sums are rescaled only after a large rise."""
    tensors = inputs(Tq=200, Tk=1500, Hq=8, D=D, Dv=D, dtype=torch.float16)
    tensors["q"][..., 0] = torch.linspace(0, 4, 200, device="cuda")[:, None]
    tensors["k"][..., 0] = torch.linspace(150, -150, 1500, device="cuda")[:, None]
    check(tensors, "triton", gradients=False)


@pytest.mark.parametrize(("Hq", "D", "Dv"), [(16, 64, 64), (2, 192, 128), (4, 256, 256)])
def test_dropout(Hq, D, Dv):
    tensors = inputs(Tq=333, Tk=700, Hq=Hq, D=D, Dv=Dv)
    for options in {}, {"causal": True, "kv_start": 37, "kv_end": 590, "q_offset": 111}:
        check_dropout(attention, tensors, "triton", **options)


@pytest.mark.parametrize("mode", [nullcontext, deterministic])
def test_dropout_in_packed_rows_with_whole_groups_in_one_program(monkeypatch, mode):
    monkeypatch.setattr("mixkern.ops.attention.kernels.configs.head_splits", lambda *_: 1)
    tensors = packed([5, 700, 0, 130], [5, 700, 7, 333], padding=70, Hq=8, D=128)
    with mode():
        check_dropout(attention_varlen, tensors, "triton", causal=True)


def test_nan_in_padded_queries():
    check_padded_queries("triton", 1100)
    with deterministic():  # the queries' gradient then has a pass of its own
        check_padded_queries("triton", 1100)
