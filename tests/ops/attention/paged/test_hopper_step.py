"""Hopper's kernel for single queries. Gluon has no interpreter, so it runs only on that GPU."""

import random

import pytest
import torch

from mixkern import attention_paged
from tests.ops.attention.cases import BF16, ON_HOPPER, ints
from tests.ops.attention.paged.cases import NO_PAGE, check, exact, paged
from tests.support import assert_accurate, randn, replayed

pytestmark = ON_HOPPER


@pytest.fixture(autouse=True)
def step(monkeypatch):
    """Every call here has to run on that kernel."""
    from mixkern.ops.attention.paged.kernels import decode, hopper_step, short

    monkeypatch.setattr(decode, "decode_kernel", None)
    monkeypatch.setattr(short, "short_kernel", None)
    return hopper_step


@pytest.mark.parametrize(
    ("Hq", "Hkv", "D", "Dv"),
    [
        (64, 8, 64, 64),
        (12, 12, 64, 64),
        (32, 32, 96, 96),
        (28, 4, 128, 128),
        (16, 1, 192, 128),
        (16, 2, 256, 256),
        (27, 3, 16, 48),
    ],
)
def test_heads_and_lengths(Hq, Hkv, D, Dv):
    for lens in [9001], [0], [17], [5000, 0, 1, 64, 777], [250, 16, 0] * 11:
        call = paged(lens, Hq=Hq, Hkv=Hkv, D=D, Dv=Dv)
        for window in None, 1, 70, 1500:
            check(call, "triton", window=window)


def test_random_batches():
    draw = random.Random(0)
    for B in 2, 31, 127, 128:
        lens = [int(2 ** draw.uniform(-1, 12)) for _ in range(B)]
        check(paged(lens), "triton")


@pytest.mark.parametrize("lens", [[0, 70_000, 0], [140_000]], ids=str)
def test_one_long_sequence(lens):
    check(paged(lens, Hq=4, Hkv=1), "triton")


def test_many_short_sequences():
    check(paged([3, 40, 0] * 100), "triton")


def test_large_pages_scales_a_softcap_and_no_sinks():
    call = paged([2000, 0, 49], page=48, dtype=torch.float16) | {"sinks": None}
    check(call, "triton", softcap=2.0, window=900, k_scale=randn(2).exp(), v_scale=randn(2).exp())


def test_nothing_before_the_window_is_read():
    call = paged([1000])
    expected = exact(call, window=101)[0]
    for name in "k_cache", "v_cache":
        call[name][call["page_table"][0, 56], :3] = torch.nan
    call["page_table"][0, :56] = NO_PAGE
    assert_accurate(attention_paged(**call, window=101), expected, BF16)


@pytest.mark.parametrize("page", [-1, NO_PAGE, 1000])
def test_wild_indices_stay_in_bounds(page):
    call = paged([1520, 40, 40])
    expected = exact(call)[0][0]
    call["page_table"][1:], call["kv_lens"][1:] = page, ints(2**31 - 1, -(2**31))
    assert_accurate(attention_paged(**call)[0], expected, BF16)


@pytest.mark.parametrize("junk", [0, -1, 3])
def test_the_counters_may_start_as_anything(monkeypatch, step, junk):
    def allocate(like, *shape, dtype=None):
        return like.new_full(shape, junk, dtype=dtype)

    monkeypatch.setattr(step, "allocate", allocate)
    check(paged([5770, 0, 1, 640]), "triton")


def test_replays_follow_new_lengths_and_merge_only_their_own_parts():
    call = paged([5770, 900, 1, 640])
    queries = [torch.randn_like(call["q"]) for _ in range(8)]
    replay = replayed(lambda: torch.stack([attention_paged(**call | {"q": q}) for q in queries]))
    for lens in (5770, 900, 1, 640), (3, 899, 0, 100):
        call["kv_lens"].copy_(ints(*lens))
        expected = torch.stack([check(call | {"q": q}, "triton")[0] for q in queries])
        assert all(torch.equal(replay(), expected) for _ in range(100))
