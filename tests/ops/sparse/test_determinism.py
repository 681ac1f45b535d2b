"""In deterministic mode, a sum over programs does not depend on their order.

The interpreter runs programs in order, so these tests reorder the tokens or heads that they take.
"""

import pytest
import torch

import mixkern
from tests.ops.sparse.inputs import attention_inputs, indexer_inputs, integers, windows
from tests.support import assert_accurate, deterministic, needs_triton, randn

pytestmark = needs_triton


def gradients(function, tensors, seed, names, backend):
    leaves = {name: tensors[name].detach().requires_grad_() for name in names}
    out = function(**tensors | leaves, backend=backend)
    return torch.autograd.grad(out, list(leaves.values()), seed.to(out.dtype))


def check(function, names, tensors, seed, reordered, reordered_seed):
    with deterministic():
        got = gradients(function, tensors, seed, names, "triton")
        again = gradients(function, tensors | reordered, reordered_seed, names, "triton")
    torch.testing.assert_close(got, again, rtol=0, atol=0)
    exact = {k: x.double() if x.is_floating_point() else x for k, x in tensors.items()}
    for grad, want in zip(got, gradients(function, exact, seed, names, "reference"), strict=True):
        assert_accurate(grad, want, tensors["q"].dtype, gradient=True)


def flipped(tensors, *names):
    return {name: tensors[name].flip(0) for name in names}


@pytest.mark.parametrize(
    ("tokens", "heads", "dim", "dtype"),
    [
        (6, 4, 24, torch.float32),
        pytest.param(300, 64, 512, torch.bfloat16, marks=pytest.mark.gpu),
    ],
    ids=str,
)
@pytest.mark.op("sparse_attention")
def test_attention(tokens, heads, dim, dtype):
    tensors = attention_inputs(tokens, 20, heads, dim, 16, dtype)
    seed = randn(tokens, heads, dim, dtype=dtype) * 1e-20
    reordered = flipped(tensors, "q", "indices", "ranges")
    check(mixkern.sparse_attention, ["kv"], tensors, seed, reordered, seed.flip(0))


@pytest.mark.filterwarnings("ignore::RuntimeWarning:triton")
@pytest.mark.op("sparse_attention")
def test_nan_reaches_only_the_rows_that_its_token_names():
    tensors, seed = attention_inputs(6, 20, 4, 24, 16), randn(6, 4, 24)
    tensors["indices"][0], tensors["ranges"][0], tensors["q"][0] = 7, 0, torch.nan
    with deterministic():
        (dkv,) = gradients(mixkern.sparse_attention, tensors, seed, ["kv"], "triton")
    assert (~dkv.isfinite()).any(1).nonzero().tolist() == [[7]]


@pytest.mark.op("indexer")
def test_the_indexers_loss():
    tensors = indexer_inputs(8, 10, 4, 24)
    tensors |= {"indices": integers(-1, 10, 8, 9), "target": randn(8, 9).exp()}
    reordered, seed = flipped(tensors, "q", "weights", "indices", "target"), randn()
    check(mixkern.indexer_loss, ["k"], tensors, seed, reordered, seed)


@pytest.mark.op("indexer")
def test_the_indexers_scores():
    tensors = indexer_inputs(3, 20, 64, 24) | windows(3, 20) | {"k_scale": randn(20).exp()}
    reordered = {name: tensors[name].roll(32, 1) for name in ("q", "weights")}  # 16 to a program
    seed = randn(3, 20)
    check(mixkern.indexer_scores, ["k", "k_scale"], tensors, seed, reordered, seed)
