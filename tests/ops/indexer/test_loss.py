import pytest
import torch

from mixkern import indexer_loss, indexer_scores
from tests.ops.sparse.inputs import indexer_inputs, integers
from tests.support import BACKENDS, DEVICE, assert_accurate, check_against_reference, randn

backends = pytest.mark.parametrize("backend", BACKENDS)


def loss_inputs(tokens, keys, count, heads=16, dim=32, dtype=torch.float16):
    indices, target = integers(-3, keys + 3, tokens, count), randn(tokens, count).exp()
    return indexer_inputs(tokens, keys, heads, dim, dtype) | {"indices": indices}, target


@backends
@pytest.mark.parametrize(
    ("heads", "dim", "dtype"),
    [(64, 128, torch.bfloat16), (16, 32, torch.float16), (20, 24, torch.float32)],
    ids=str,
)
def test_against_the_reference(backend, heads, dim, dtype):
    tensors, target = loss_inputs(5, 90, 70, heads, dim, dtype)
    tensors["indices"][1], target[2], target[3, ::2] = -1, 0, 0
    loss = check_against_reference(indexer_loss, tensors, backend, target=target)
    assert (loss.shape, loss.dtype) == ((), torch.float32)


@pytest.mark.parametrize("backend", [*BACKENDS, "reference"])
def test_it_is_pytorchs_kl_divergence(backend):
    tensors, target = loss_inputs(4, 30, 12)
    indices = tensors.pop("indices").clamp(0, 29)
    log_p = indexer_scores(**tensors, backend="reference").gather(1, indices.long()).log_softmax(1)
    p = target / target.sum(1, keepdim=True)
    expected = torch.nn.functional.kl_div(log_p, p, reduction="batchmean")
    target.requires_grad_()
    loss = indexer_loss(**tensors, indices=indices, target=target, backend=backend)
    assert_accurate(loss, expected, torch.float32)
    assert not loss.requires_grad


@backends
def test_skipped_keys_and_their_targets_may_be_nan(backend):
    tensors, target = loss_inputs(4, 30, 12)
    tensors["k"][0] = torch.nan
    skipped = (tensors["indices"] < 1) | (tensors["indices"] >= 30)
    tensors["indices"][skipped], target[skipped] = -1, torch.nan
    assert check_against_reference(indexer_loss, tensors, backend, target=target).isfinite()


@backends
@pytest.mark.parametrize(("tokens", "keys", "count"), [(0, 5, 3), (5, 0, 3), (5, 5, 0)])
def test_empty(backend, tokens, keys, count):
    tensors, target = loss_inputs(tokens, keys, count)
    assert check_against_reference(indexer_loss, tensors, backend, target=target) == 0


def test_float64_over_several_blocks():
    tensors, target = loss_inputs(50, 300, 1100, dtype=torch.float64)
    check_against_reference(indexer_loss, tensors, "torch", target=target.to(DEVICE))
