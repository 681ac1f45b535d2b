"""The kernel that takes a few sequences' single queries in one launch."""

import pytest
import torch

from mixkern import attention_paged
from mixkern._device.gpu import Gpu
from tests.ops.attention.paged.cases import FP8, check, paged
from tests.support import needs_triton, randn, replayed

pytestmark = needs_triton


@pytest.fixture(autouse=True)
def short(monkeypatch):
    """Every call here has to run on that kernel."""
    from mixkern.ops.attention.paged.kernels import configs, decode, short

    monkeypatch.setattr(decode, "gpu_of", lambda _: Gpu(90, 32, 101376))
    monkeypatch.setattr(decode, "decode_kernel", None)
    monkeypatch.setattr(configs, "hopper_step", lambda *_: None)
    return short


@pytest.mark.parametrize("window", [None, 70])
def test_ragged_lengths_and_an_idle_row(window):
    check(paged([577, 0, 1, 64], D=128), "triton", window=window)


def test_odd_sizes_a_softcap_and_no_sinks():
    call = paged([200, 0], page=5, Hq=9, Hkv=3, D=40, Dv=24, dtype=torch.float16)
    check(call | {"sinks": None}, "triton", softcap=2.0)


def test_an_fp8_cache():
    check(paged([300], Hq=2, stored=FP8), "triton", k_scale=randn(2).exp(), v_scale=0.5)


@pytest.mark.parametrize("junk", [0, -1, 3])
def test_the_counters_may_start_as_anything_and_end_wiped(monkeypatch, short, junk):
    buffers = []

    def allocate(like, *shape, dtype=None):
        buffers.append(like.new_full(shape, junk, dtype=dtype))
        return buffers[-1]

    monkeypatch.setattr(short, "allocate", allocate)
    check(paged([577, 0, 1, 64], D=128), "triton")
    assert not buffers[-1].any()


@pytest.mark.parametrize(
    ("B", "Hkv", "keys", "taken"),
    [(1, 8, 2**13, True), (1, 8, 2**17, False), (4, 8, 2048, True), (4, 8, 2**17, False)],
)
def test_a_long_sequence_is_not_left_to_a_few_programs(B, Hkv, keys, taken):
    from mixkern.ops.attention.paged.kernels.configs import Problem, ShortTiles, choose

    problem = Problem(B, 1, False, keys, Hkv, 4, 128, 128, 2, True, 16)
    assert isinstance(choose(problem, Gpu(90, 132, 232448)), ShortTiles) == taken


@pytest.mark.gpu
def test_many_replays_merge_only_their_own_parts():
    call = paged([577, 0, 1, 64], D=128)
    queries = [torch.randn_like(call["q"]) for _ in range(8)]
    expected = torch.stack([check(call | {"q": q}, "triton")[0] for q in queries])
    replay = replayed(lambda: torch.stack([attention_paged(**call | {"q": q}) for q in queries]))
    assert all(torch.equal(replay(), expected) for _ in range(200))
