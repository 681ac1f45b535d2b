"""Which passes go to cuDNN. Without a GPU, PyTorch's CPU kernel stands in for it."""

import logging
import os
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint

pytest.importorskip("triton")

from mixkern import attention
from mixkern._device import gpu
from mixkern._versions.torch import cpu_attention, cpu_attention_backward
from mixkern.ops.attention import op, portable
from mixkern.ops.attention.kernels import configs, cudnn, launch
from tests.ops.attention.cases import HOPPER, ON_HOPPER, inputs, ints
from tests.support import (
    DEVICE,
    assert_accurate,
    check_against_reference,
    deterministic,
    misaligned,
    randn,
    replayed,
    replaying,
)

pytestmark = pytest.mark.skipif(DEVICE == "cuda" and not HOPPER, reason="needs Hopper, or no GPU")
H100, A100 = gpu.Gpu(90, 132, 232448), gpu.Gpu(80, 108, 166912)
SIZES = dict(configs.CUDNN_LENGTHS)


def stand_in(monkeypatch):
    def forward(q, k, v, causal, scale):
        return cpu_attention(q, k, v, 0.0, causal, scale=scale)

    def backward(given, lse, causal, scale):
        wide = cpu_attention_backward(*(x.float() for x in given), lse, 0.0, causal, scale=scale)
        return [x.to(given[0].dtype) for x in wide]

    def own_backward(dout, dlse, out, lse, *rest):
        dlse = torch.zeros_like(lse) if dlse is None else dlse
        return portable.backward(dout, dlse, out, lse, *rest[:6], False)

    monkeypatch.setattr(cudnn, "cudnn_attention", forward)
    monkeypatch.setattr(cudnn, "cudnn_attention_backward", backward)
    monkeypatch.setattr(launch, "forward", lambda *args: portable.forward(*args[:6]))
    monkeypatch.setattr(launch, "backward", own_backward)
    monkeypatch.setattr(launch, "gpu_of", lambda _: SimpleNamespace(hopper=True))
    monkeypatch.setattr(op, "_on_kernels", lambda _, backend: backend in ("auto", "triton"))
    monkeypatch.setattr(torch.backends.cudnn, "version", lambda: cudnn.OLDEST)
    switch = torch.backends.cuda.cudnn_sdp_enabled
    monkeypatch.setattr(torch.backends.cuda, "can_use_cudnn_attention", lambda _: switch())


@pytest.fixture
def passes(monkeypatch):
    """A function that counts cuDNN's forward and backward passes since it was last called."""
    if DEVICE == "cpu":
        stand_in(monkeypatch)
    monkeypatch.setattr(configs, "CUDNN_QUERIES", 1)
    monkeypatch.setattr(configs, "CUDNN_GROUPED", 0)
    monkeypatch.setattr(configs, "CUDNN_LENGTHS", dict.fromkeys(SIZES, (range(513),) * 2))
    spies = [mock.Mock(wraps=cudnn.forward), mock.Mock(wraps=cudnn.backward)]
    monkeypatch.setattr(cudnn, "forward", spies[0])
    monkeypatch.setattr(cudnn, "backward", spies[1])

    def counts():
        found = tuple(spy.call_count for spy in spies)
        for spy in spies:
            spy.reset_mock()
        return found

    return counts


def plain(T=256, **sizes):
    tensors = inputs(**{"B": 1, "Tq": T, "Tk": T, "Hq": 2, "Hkv": 1} | sizes)
    return {name: tensors[name] for name in "qkv"}


def check(tensors, backend="auto", **options):
    return check_against_reference(attention, tensors, backend, **{"causal": True} | options)


@pytest.mark.parametrize(
    "options", [{}, {"causal": False}, {"window": 256, "scale": -0.2}], ids=str
)
def test_plain_attention_goes_there_and_is_logged(passes, caplog, options):
    with caplog.at_level(logging.DEBUG, "mixkern"):
        out = check(plain(B=2, Hq=4, Hkv=2), **options)
    assert passes() == (1, 1) and out.is_contiguous()
    assert sum("Plain(" in line and line.endswith("True") for line in caplog.messages) == 2


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize(("D", "Dv"), [pytest.param(*x, marks=ON_HOPPER) for x in SIZES])
def test_every_head_size_as_slices_of_one_projection(passes, D, Dv, dtype):
    parts = randn(2, 512, 4 * D + 2 * D + 2 * Dv, dtype=dtype).split([4 * D, 2 * D, 2 * Dv], 2)
    check(
        {name: x.unflatten(2, (H, -1)) for name, x, H in zip("qkv", parts, (4, 2, 2), strict=True)}
    )
    assert passes() == (1, 1)


@pytest.mark.parametrize("longest", [(0, 512), (512, 0)], ids=str)
def test_either_backward_pass_takes_the_others_lse(passes, longest):
    configs.CUDNN_LENGTHS[64, 64] = [range(n + 1) for n in longest]
    check(plain())
    assert passes() == tuple(map(bool, longest))


def test_a_gradient_of_the_lse_stays_with_us(passes):
    check(plain(), return_lse=True)
    assert passes() == (1, 0)


@pytest.mark.parametrize(
    ("sizes", "options"),
    [
        ({"T": 272}, {}),
        ({"Tk": 512}, {}),
        ({}, {"backend": "triton"}),
        ({}, {"deterministic": True}),
        ({}, {"window": 255}),
        ({}, {"causal": False, "window": (-1, 254)}),
        ({}, {"softcap": 30.0}),
        ({}, {"smooth_softmax": True}),
        ({}, {"kv_start": 1}),
        ({}, {"q_offset": -1}),
        ({}, {"kv_end": ints(256)}),
    ],
    ids=str,
)
def test_other_calls_stay_with_us(passes, sizes, options):
    check(plain(**sizes), gradients=False, **options)
    assert passes() == (0, 0)


@pytest.mark.parametrize(
    "view", [misaligned, lambda x: x.transpose(1, 2).contiguous().transpose(1, 2)]
)
def test_other_layouts_stay_with_us(passes, view):
    tensors = plain()
    check(tensors | {"q": view(tensors["q"])}, gradients=False)
    assert passes() == (0, 0)


@pytest.mark.parametrize(
    "switch",
    [
        deterministic,
        lambda: sdpa_kernel(SDPBackend.FLASH_ATTENTION),
        lambda: torch.backends.cudnn.flags(enabled=False),
        lambda: mock.patch.dict(os.environ, {cudnn.RAGGED: "1"}),
        lambda: mock.patch("torch.backends.cudnn.version", side_effect=RuntimeError("too old")),
    ],
)
def test_pytorchs_switches_hold_in_a_replay(passes, switch):
    with replaying():
        for _ in range(7):
            check(plain())
        assert passes() == (7, 7)
        with mock.patch.object(op, "_suits_cudnn", side_effect=AssertionError("not replayed")):
            tensors = {name: x.requires_grad_() for name, x in plain().items()}
            out = attention(**tensors, causal=True, backend="auto")
            torch.autograd.grad(out, [*tensors.values()], torch.ones_like(out))
        assert passes() == (1, 1)
        with switch():
            check(plain())
        assert passes() == (0, 0)


@pytest.mark.skipif(DEVICE != "cpu", reason="a replayed call would skip the spy")
@pytest.mark.parametrize("asked", [False, True])
def test_deterministic_reaches_the_choice_of_kernel(monkeypatch, asked):
    def gradients(dout, dlse, out, lse, q, k, v, *rest):
        assert rest[-1] is asked
        return q, k, v, None, None

    monkeypatch.setattr(launch, "_partial_gradients", spy := mock.Mock(wraps=gradients))
    q, k, v = plain(T=8).values()
    out = attention(q.requires_grad_(), k, v, deterministic=asked)
    monkeypatch.setattr(op, "_on_kernels", lambda *_: True)
    out.sum().backward()
    assert spy.call_count == 1


@pytest.mark.gpu
def test_a_users_own_call_leaves_no_plan_for_other_strides(passes):
    """PyTorch's key for a plan leaves out the strides of the output's gradient."""
    tensors = plain(B=3, Hkv=2)
    leaves = [x.detach().transpose(1, 2).requires_grad_() for x in tensors.values()]
    with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
        out = torch.nn.functional.scaled_dot_product_attention(*leaves, is_causal=True)
    out.backward(randn(*out.shape, dtype=out.dtype))
    check(tensors)
    assert passes() == (1, 1)


def test_a_checkpointed_pass_repeats(passes):
    outputs, (q, k, v) = [], plain().values()

    def layer(q):
        outputs.append(attention(q, k, v, causal=True))
        return outputs[-1].square()

    checkpoint(layer, q.requires_grad_(), use_reentrant=False).sum().backward()
    assert passes() == (2, 1) and torch.equal(*outputs)


@pytest.mark.compiles
def test_it_compiles_whole(passes):
    whole = torch.compile(attention, fullgraph=True, backend="aot_eager")

    def either(backend, **arguments):
        return (whole if backend == "auto" else attention)(**arguments, backend=backend)

    check_against_reference(either, plain(), "auto", causal=True)
    assert passes() == (1, 1)


@pytest.mark.gpu
def test_a_cuda_graph_holds_both_passes(passes):
    tensors, seed = [*plain().values()], plain()["q"]

    def call(backend="auto"):
        leaves = [x.detach().requires_grad_() for x in tensors]
        out = attention(*leaves, causal=True, backend=backend)
        return out.detach(), *torch.autograd.grad(out, leaves, seed)

    replay = replayed(call)
    assert passes() == (2, 2)
    tensors[0].normal_()
    for got, want in zip(replay(), call("reference"), strict=True):
        assert_accurate(got, want, seed.dtype, gradient=True)


@pytest.mark.parametrize(
    ("card", "changes", "wanted"),
    [
        (H100, {}, True),
        (A100, {}, False),
        (H100, {"element_bytes": 4}, False),
        (H100, {"batch": 32, "length": 256}, False),
        (H100, {"heads": 8}, False),
        (H100, {"dim": 512, "v_dim": 512}, False),
        (H100, {"dim": 64, "v_dim": 64, "length": 32768}, False),
    ],
    ids=str,
)
def test_the_choice_goes_by_kind(monkeypatch, card, changes, wanted):
    monkeypatch.setattr(gpu, "INTERPRETED", False)
    problem = configs.Plain(1, 8192, 32, 1, 192, 128, 2, True)._replace(**changes)
    assert configs.prefer_cudnn(problem, card, True) == wanted
