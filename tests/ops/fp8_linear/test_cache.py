import copy
import pickle
from unittest import mock

import pytest
import torch

from mixkern import Float8BlockQuantizer, Float8Cache, fp8_linear, moe_experts
from mixkern.ops.fp8_linear import op
from mixkern.ops.quant.cache import borrow
from mixkern.ops.quant.recipe import SQUARES
from tests.ops.fp8_linear.test_linear import BF16, each_backend, layer, outcome
from tests.ops.moe import cases as moe
from tests.support import randn, replayed, transposed


def copies_of(cache, weight, backend, power_of_2=False):
    recipe = SQUARES._replace(power_of_2=power_of_2)
    return borrow(cache, weight, weight.dtype, recipe, "fp8_linear", backend).copies


def assert_current(cache, weight, backend, power_of_2=False):
    quantizer = Float8BlockQuantizer(force_pow_2_scales=power_of_2, backend="torch")
    for (data, scales), w in zip(
        copies_of(cache, weight, backend, power_of_2), (weight, weight.T), strict=True
    ):
        expected = quantizer(w)
        assert torch.equal(data, expected.data) and torch.equal(scales, expected.scale_inv)


@each_backend
@pytest.mark.parametrize("dtype", [torch.float32, BF16])
@pytest.mark.parametrize("power_of_2", [False, True])
def test_the_copies_have_the_block_quantizers_bits(backend, dtype, power_of_2):
    weight = randn(130, 640, dtype=dtype).clamp(-1, 1)
    weight[:, 128:256] = 0
    weight[:, 256:384] *= 1e-38
    weight[0, 0], weight[0, 400], weight[0, 600] = 1.75, 1.7578125, 3e38
    assert_current(Float8Cache(), weight, backend, power_of_2)


def _fused_step(weight):
    weight.grad = torch.randn_like(weight)
    torch.optim.AdamW([weight], 0.1, fused=True).step()


WRITES = {
    "fused optimizer": _fused_step,
    "one element": lambda w: w.data[129, 130].add_(1),
    "every sign": lambda w: w.data.neg_(),
    "two rows swapped": lambda w: w.data[:2].copy_(w.data[:2].flip(0)),
    "two columns swapped": lambda w: w.data[:, :2].copy_(w.data[:, :2].flip(1)),
    "storage": lambda w: w.untyped_storage().fill_(0),
    "new data": lambda w: setattr(w, "data", 2 * w.data),
}


@each_backend
@pytest.mark.parametrize("dtype", [torch.float32, BF16])
def test_it_follows_every_kind_of_write(backend, dtype):
    weight, cache = randn(144, 160, dtype=dtype).requires_grad_(), Float8Cache()
    assert_current(cache, weight, backend)
    for write in WRITES.values():
        write(weight)
        assert_current(cache, weight, backend)


@each_backend
def test_an_unchanged_weight_is_not_quantized_again(backend):
    weight, cache = randn(144, 160), Float8Cache()
    for data, _ in copies_of(cache, weight, backend):
        data.fill_(7)
    assert all((data == 7).all() for data, _ in copies_of(cache, weight, backend))


@each_backend
def test_a_backward_pass_sees_its_own_weights_after_others_were_swapped_in(backend):
    tensors, cache = layer(5), Float8Cache()

    def interrupted(x, weight, bias):
        out = fp8_linear(x, weight, bias, cache=cache, backend=backend)
        weight.data.neg_()
        with torch.no_grad():
            assert not torch.equal(fp8_linear(x, weight, bias, cache=cache, backend=backend), out)
        weight.data.neg_()
        return out

    assert all(map(torch.equal, outcome(tensors, interrupted), outcome(tensors, backend=backend)))


def test_memory_goes_with_the_weight_and_into_no_copy():
    cache, (x, weight, _) = Float8Cache(share_inputs=True), layer(5, N=256, K=256).values()
    fp8_linear(x, weight, cache=cache)
    assert cache.nbytes == pytest.approx(2 * weight.numel(), rel=0.01)
    for other in copy.deepcopy(cache), pickle.loads(pickle.dumps(cache)):
        assert other.nbytes == 0 and other.share_inputs
    del weight
    assert cache.nbytes == 0


def test_copies_made_in_inference_mode_serve_training():
    tensors, cache = layer(5), Float8Cache(share_inputs=True)
    with torch.inference_mode():
        fp8_linear(tensors["x"] + 1, tensors["weight"], cache=cache)
    assert all(map(torch.equal, outcome(tensors, cache=cache), outcome(tensors)))


def test_an_input_is_quantized_once_for_several_weights_until_it_changes():
    cache, x = Float8Cache(share_inputs=True), randn(5, 32)
    q, k, v = (randn(16, 32) for _ in range(3))

    def quantizes(x, weight):
        expected = fp8_linear(x, weight)
        with mock.patch.object(op, "quantize_input", wraps=op.quantize_input) as spy:
            assert torch.equal(fp8_linear(x, weight, cache=cache), expected)
        return spy.called

    assert [quantizes(x, w) for w in (q, k, v)] == [True, False, False]
    x.data.mul_(2)
    assert quantizes(x, q)  # a new pass
    assert quantizes(x.add_(1), k)
    assert quantizes(x, v.requires_grad_())  # which needs the transpose too
    assert quantizes(x + 1, q)


@each_backend
@pytest.mark.parametrize("by_columns", [False, True])
def test_experts_give_the_same_bits_with_it(backend, by_columns):
    tensors, cache = moe.layer(T=6, E=2, D=136, inner=40), Float8Cache()
    if by_columns:
        tensors |= {name: tensors[name].mT.contiguous().mT for name in ("w_up", "w_down")}
    leaves = [x.requires_grad_() for x in tensors.values() if x.is_floating_point()]

    def results(**options):
        out = moe_experts(**tensors, fp8=True, backend=backend, **options)
        return out, *torch.autograd.grad(out, leaves, out.detach())

    results(cache=cache)
    tensors["w_down"].data[1] *= 3
    assert all(map(torch.equal, results(cache=cache), results()))
    assert cache.nbytes > 2 * (tensors["w_up"].numel() + tensors["w_down"].numel())


def test_experts_refuse_it_without_fp8():
    with pytest.raises(ValueError, match="cache is given; it needs fp8=True"):
        moe_experts(**moe.layer(), cache=Float8Cache())


@pytest.mark.compiles
def test_a_compiled_call_passes_it_by():
    tensors, cache = layer(5), Float8Cache(share_inputs=True)
    tensors["weight"] = transposed(tensors["weight"])
    compiled = torch.compile(fp8_linear, fullgraph=True, backend="aot_eager")
    assert all(map(torch.equal, outcome(tensors, compiled, cache=cache), outcome(tensors)))
    assert cache.nbytes == 0


@pytest.mark.gpu
def test_a_cuda_graph_follows_the_weight():
    tensors, cache = layer(2, 75), Float8Cache(share_inputs=True)
    replay = replayed(lambda: fp8_linear(**tensors, cache=cache))
    cache.clear()
    tensors["weight"].neg_()
    assert torch.equal(replay(), fp8_linear(**tensors))
