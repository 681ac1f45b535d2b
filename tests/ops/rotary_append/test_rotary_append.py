import pytest
import torch

import mixkern
from tests.ops.attention.paged.cases import FP8, bits, paged
from tests.support import (
    BACKENDS,
    DTYPES,
    assert_accurate,
    misaligned,
    needs_triton,
    randn,
    replayed,
    replays_only,
    transposed,
)

BF16, CACHES = torch.bfloat16, ("k_cache", "v_cache")
every_backend = pytest.mark.parametrize("backend", BACKENDS)


def step(lens, T=1, *, D=32, Dv=None, half=None, norms=True, dtype=BF16, stored=None):
    """q, k and v are views of one projection, as `linear_step` gives them."""
    B, Dv = len(lens), Dv or D
    call = paged(lens, page=4, D=D, Dv=Dv, dtype=dtype, stored=stored)
    del call["sinks"]
    q, k, v = randn(B, T, 5 * D + 2 * Dv, dtype=dtype).split([3 * D, 2 * D, 2 * Dv], -1)
    call |= {"q": q.view(B, T, 3, D), "k": k.view(B, T, 2, D), "v": v.view(B, T, 2, Dv)}
    angles = 3 * randn(B, T, D // 2 if half is None else half)
    call |= {"cos": angles.cos(), "sin": angles.sin()}
    return call | ({"q_weight": randn(D), "k_weight": randn(D)} if norms else {})


def run(call, backend):
    """q and the caches, which are copies."""
    caches = {name: call[name].clone() for name in CACHES}
    return mixkern.rotary_append(**call | caches, backend=backend), *caches.values()


def check(call, backend):
    (q, k, v), expected = run(call, backend), run(call, "reference")
    assert q.dtype == call["q"].dtype
    assert_accurate(q, expected[0], q.dtype)
    assert torch.equal(bits(v), bits(expected[2]))
    written = (bits(expected[1]) != bits(call["k_cache"])).any(-1)
    assert torch.equal(bits(k)[~written], bits(call["k_cache"])[~written])
    if k.dtype == FP8:  # a key that rounds differently to 16 bits may get the next code
        assert (bits(k).int() - bits(expected[1]).int()).abs().max() <= 1
    else:
        assert_accurate(k[written], expected[1][written], q.dtype)
    return written


@every_backend
@pytest.mark.parametrize("dtype", DTYPES)
def test_a_step_with_an_idle_row(backend, dtype):
    assert check(step([9, 0, 4, 1], dtype=dtype), backend).sum() == 3 * 2


@every_backend
@pytest.mark.parametrize("interleaved", [False, True])
def test_several_tokens_and_heads_that_are_partly_turned(backend, interleaved):
    call = step([6, 2], T=3, D=24, Dv=40, half=5) | {"interleaved": interleaved}
    assert check(call | {"eps": 0.5, "offset": 1.0}, backend).sum() == 5 * 2


@every_backend
@pytest.mark.parametrize("rows", [0, slice(1)], ids=["2d", "3d"])
def test_shared_angles_and_no_norms(backend, rows):
    call = step([5, 3], T=2, norms=False)
    check(call | {"cos": call["cos"][rows], "sin": call["sin"][rows]}, backend)


@every_backend
def test_no_channel_is_turned(backend):
    check(step([5], half=0), backend)


@every_backend
def test_an_fp8_cache_with_scales_saturates(backend):
    call = step([9, 4], stored=FP8) | {"k_scale": randn(2).exp(), "v_scale": 2.0**-9}
    check(call, backend)
    assert run(call, backend)[2].float().nan_to_num().abs().max() == 448


@every_backend
def test_any_strides(backend):
    call = step([9, 4], T=2)
    call |= {name: misaligned(call[name]) for name in ("q", "cos", "k_weight")}
    call |= {name: transposed(call[name]) for name in ("k", "v", "sin", *CACHES)}
    call["kv_lens"] = call["kv_lens"].long().repeat_interleave(2)[::2]
    check(call | {"page_table": transposed(call["page_table"].long())}, backend)


@every_backend
def test_it_is_rotary_and_then_append_paged(backend):
    call = step([9, 0, 4, 1], dtype=torch.float32)
    got = run(call, backend)
    norms = {name: call[name] for name in ("q_weight", "k_weight")}
    q, k = mixkern.rotary(*(call[x] for x in ("q", "k", "cos", "sin")), **norms, backend="torch")
    rest = (call[name] for name in ("v", *CACHES, "page_table", "kv_lens"))
    mixkern.append_paged(k, *rest, backend="torch")
    torch.testing.assert_close(got, (q, call["k_cache"], call["v_cache"]), equal_nan=True)


@every_backend
def test_an_empty_batch(backend):
    assert run(step([]), backend)[0].shape == (0, 1, 3, 32)


@needs_triton
def test_the_kernel_writes_nothing_for_wrong_lengths_and_pages(monkeypatch):
    monkeypatch.setattr("mixkern.ops.rotary_append.op.check_contents", lambda *_: None)
    call = step([9, 0, 4, 1])
    call["kv_lens"][:2] = call["kv_lens"].new_tensor([17, -5])
    call["page_table"][2:, 0] = call["page_table"].new_tensor([-1, len(call["k_cache"])])
    for name, cache in zip(CACHES, run(call, "triton")[1:], strict=True):
        assert torch.equal(bits(cache), bits(call[name]))


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("k", lambda x: x[:1], "k has shape"),
        ("v", lambda x: x.float(), "v has dtype"),
        ("cos", lambda x: x.repeat(1, 1, 2), "cos has shape"),
        ("k_weight", lambda x: x[1:], "k_weight has shape"),
        ("k_cache", lambda x: x[:1].expand_as(x), "memory for every element"),
        ("kv_lens", lambda x: x[1:], "kv_lens has shape"),
    ],
)
def test_bad_arguments(name, change, message):
    call = step([5, 3])
    with pytest.raises(ValueError, match=message):
        mixkern.rotary_append(**call | {name: change(call[name])})


@pytest.mark.gpu
def test_a_plan_in_a_graph_follows_the_lengths():
    call = step([9, 0, 4, 1])
    for _ in range(2):
        run(call, "triton")
    with replays_only():
        replay = replayed(lambda: mixkern.rotary_append(**call))
    call["kv_lens"][0] += 1
    expected = run(call, "triton")
    got = replay(), call["k_cache"], call["v_cache"]
    torch.testing.assert_close(got, expected, rtol=0, atol=0, equal_nan=True)
