"""The loss's values, gradients and memory."""

from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

import mixkern
from mixkern._core.accuracy import relative_error
from mixkern._versions.torch import cpu_allocations
from mixkern.ops.cross_entropy import op, portable
from tests.ops.cross_entropy.cases import head, loss
from tests.support import (
    BACKENDS,
    DEVICE,
    DTYPES,
    assert_accurate,
    check_against_reference,
    misaligned,
    needs_triton,
    transposed,
)

BF16, F16 = torch.bfloat16, torch.float16
OPTIONS = {"scale": 0.7, "softcap": 3.0, "label_smoothing": 0.1}
every_backend = pytest.mark.parametrize("backend", BACKENDS)
with_reference = pytest.mark.parametrize("backend", [*BACKENDS, "reference"])
every_reduction = pytest.mark.parametrize("reduction", ["mean", "sum", "none"])


@pytest.fixture
def chunks_of(monkeypatch):
    def choose(tokens, V=80, element_size=2):
        monkeypatch.setattr(portable, "LOGITS", tokens * V)
        size = tokens * -(-V // 64) * 64 * element_size
        monkeypatch.setattr("mixkern.ops.cross_entropy.kernels.configs.LOGIT_BYTES", size)

    return choose


def leaves(tensors):
    return [x.requires_grad_() for x in tensors.values() if x.is_floating_point()]


def exact_gradients(tensors, factor=1.0, **options):
    wide = {k: x.detach().double() if x.is_floating_point() else x for k, x in tensors.items()}
    inputs = leaves(wide)
    return torch.autograd.grad(loss(**wide, **options, backend="reference") * factor, inputs)


def assert_gradients(got, expected, dtype):
    for grad, want in zip(got, expected, strict=True):
        assert_accurate(grad, want, dtype, gradient=True)


@every_reduction
def test_reference_agrees_with_pytorch(reduction):
    tensors = head(9, dtype=torch.float64, bias=True, rank=4)
    hidden, weight, labels, bias, low, up = tensors.values()
    logits = 3.0 * torch.tanh(0.7 * (F.linear(hidden, weight, bias.double()) + low @ up.T) / 3.0)
    expected = F.cross_entropy(logits, labels, reduction=reduction, label_smoothing=0.1)
    got = loss(**tensors, **OPTIONS, reduction=reduction, backend="reference")
    assert_accurate(got, expected, torch.float64)


@every_backend
@every_reduction
@pytest.mark.parametrize("dtype", DTYPES)
def test_values_and_gradients(backend, reduction, dtype):
    """With "none", each token's loss gets an incoming gradient of its own."""
    got = check_against_reference(loss, head(2, 4, dtype=dtype), backend, reduction=reduction)
    assert got.dtype == torch.float32 and got.shape == ((2, 4) if reduction == "none" else ())


@every_backend
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("chunk", [2, 5])
def test_every_option_in_chunks_at_an_odd_vocabulary(backend, dtype, chunk, chunks_of):
    chunks_of(chunk, 2101, dtype.itemsize)
    tensors = head(11, V=2101, dtype=dtype, bias=True, rank=4)
    check_against_reference(loss, tensors, backend, **OPTIONS)


@every_backend
@pytest.mark.parametrize("V", [1, 50257, 151936])
def test_vocabularies(backend, V):
    tensors = head(3, D=8, V=V, dtype=BF16)
    tensors["labels"] = torch.tensor([V - 1, -100, 0], device=DEVICE)
    check_against_reference(loss, tensors, backend)


@every_backend
def test_the_probabilities_of_a_long_row(backend):
    """The label's own term would hide a fault in the others."""
    tensors = head(1, D=8, V=151936, dtype=BF16) | {"labels": torch.tensor([0], device=DEVICE)}
    weight = leaves(tensors)[1]
    (grad,) = torch.autograd.grad(loss(**tensors, backend=backend), weight)
    assert_accurate(grad[1:], exact_gradients(tensors)[1][1:], BF16, gradient=True)


@every_backend
@pytest.mark.parametrize("view", [misaligned, transposed])
def test_any_strides(backend, view):
    tensors = head(6, bias=True, rank=4)
    labels = tensors.pop("labels").int().repeat_interleave(2)[::2]
    tensors = {name: view(x) for name, x in tensors.items()}
    tensors["bias"] = tensors["bias"].repeat_interleave(2)[::2]
    check_against_reference(loss, tensors, backend, labels=labels, **OPTIONS)


@with_reference
@every_reduction
@pytest.mark.parametrize("tokens, D", [((0,), 24), ((2, 0), 24), ((3,), 0), ((), 24)], ids=str)
def test_empty_inputs_and_one_token(backend, reduction, tokens, D):
    check_against_reference(loss, head(*tokens, D=D), backend, reduction=reduction)


@with_reference
@every_reduction
@pytest.mark.parametrize("dtype", [torch.float32, F16], ids=str)
def test_every_label_ignored(backend, reduction, dtype):
    tensors = head(3, dtype=dtype) | {"labels": torch.full((3,), 7, device=DEVICE)}
    inputs = leaves(tensors)
    got = loss(**tensors, ignore_index=7, reduction=reduction, backend=backend)
    assert not any(x.any() for x in (got, *torch.autograd.grad(got.sum(), inputs)))


@every_backend
def test_nan_in_ignored_tokens_goes_nowhere(backend):
    tensors = head(6)
    tensors["labels"][2], tensors["hidden"][2] = -100, torch.nan
    assert check_against_reference(loss, tensors, backend).isfinite()
    assert all(grad.isfinite().all() for grad in exact_gradients(tensors))


@every_backend
def test_large_logits_and_words_that_a_bias_rules_out(backend):
    tensors = head(6, V=2101, bias=True, rank=4)
    tensors["bias"] += 90
    tensors["bias"][:2060], tensors["labels"][:] = -torch.inf, 2070
    assert check_against_reference(loss, tensors, backend).isfinite()


@with_reference
@pytest.mark.parametrize("label", [-1, 80, 2**40])
def test_a_label_outside_the_vocabulary(backend, label):
    tensors = head(4)
    tensors["labels"][1] = label
    if DEVICE == "cpu":
        with pytest.raises(
            ValueError, match=f"labels holds {label}; each needs to be from 0 to 79"
        ):
            loss(**tensors, backend=backend)
    with mock.patch.object(op, "check_labels"):  # as on a GPU
        losses = check_against_reference(loss, tensors, backend, reduction="none")
        assert losses.isnan().tolist() == [False, True, False, False]
        assert loss(**tensors, backend=backend).isnan()


@every_backend
def test_a_second_backward_pass_and_any_incoming_gradient(backend):
    tensors = head(6, dtype=BF16)
    inputs, before = leaves(tensors), [x.clone() for x in tensors.values()]
    result, factors = loss(**tensors, backend=backend), [-3.0, 1.0, 0.25]
    incoming = [torch.tensor(factor, device=DEVICE) for factor in factors]
    passes = [torch.autograd.grad(result, inputs, x, retain_graph=True) for x in incoming]
    for grads, factor in zip(passes, factors, strict=True):
        assert_gradients(grads, exact_gradients(tensors, factor), BF16)
    assert [x.item() for x in incoming] == factors
    assert all(map(torch.equal, tensors.values(), before))


def test_the_weight_takes_the_formed_gradient_without_a_copy():
    tensors = head(6)
    leaves(tensors)
    addresses = []
    with mock.patch.object(op, "_rescale", lambda grad, *_: addresses.append(grad.data_ptr())):
        loss(**tensors).backward()
    assert tensors["weight"].grad.data_ptr() in addresses


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_and_a_loss_that_is_added_to_in_place(reentrant):
    tensors = head(6)
    inputs = leaves(tensors)
    result = checkpoint(mixkern.linear_cross_entropy, *tensors.values(), use_reentrant=reentrant)
    result += 1
    result.backward()
    assert_gradients([x.grad for x in inputs], exact_gradients(tensors), torch.float32)


def test_second_derivatives_raise():
    tensors = head(6)
    inputs = leaves(tensors)
    grads = torch.autograd.grad(loss(**tensors), inputs, create_graph=True)
    with pytest.raises(RuntimeError, match="second derivatives"):
        grads[0].sum().backward()


@every_backend
@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_float16_under_a_loss_scale_does_not_underflow(backend, reduction):
    tensors = head(8, V=2101, dtype=F16)
    tensors["hidden"] /= 1024
    inputs = leaves(tensors)
    result = loss(**tensors, reduction=reduction, backend=backend)
    counted = tensors["labels"] != -100
    result = result.sum() / counted.sum() if reduction == "none" else result
    got, expected = torch.autograd.grad(result * 65536, inputs), exact_gradients(tensors, 65536)
    assert_gradients(got, expected, F16)
    unnamed = torch.ones(2101, dtype=torch.bool, device=DEVICE)
    unnamed[tensors["labels"][counted]] = False  # unscaled, these rows are below 1e-7
    assert_accurate(got[1][unnamed], expected[1][unnamed], F16)


@every_backend
def test_the_error_does_not_grow_with_the_chunks(backend, chunks_of):
    tensors, errors = head(64, dtype=BF16), []
    weight, expected = leaves(tensors)[1], exact_gradients(tensors)[1]
    for chunk in 64, 1:
        chunks_of(chunk)
        (grad,) = torch.autograd.grad(loss(**tensors, backend=backend), weight)
        errors.append(relative_error(grad, expected))
    assert errors[1] < 1.05 * errors[0]


@every_backend
@pytest.mark.parametrize(
    "trained, reduction, products",
    [
        ((), "mean", 1),
        (["hidden"], "mean", 2),
        (["weight"], "sum", 2),
        (["hidden", "weight"], "mean", 3),
        (["hidden", "weight"], "none", 4),
    ],
)
def test_only_the_needed_products_run(backend, trained, reduction, products):
    tensors = head(4)
    inputs = [tensors[name].requires_grad_() for name in trained]
    with torch.autograd.profiler.profile() as profile:
        result = loss(**tensors, reduction=reduction, backend=backend).sum()
        grads = torch.autograd.grad(result, inputs) if inputs else ()
    assert sum(x.name in ("aten::mm", "aten::addmm_") for x in profile.function_events) == products
    expected = exact_gradients(tensors, reduction="mean" if reduction == "mean" else "sum")
    expected = dict(zip(["hidden", "weight"], expected, strict=True))
    assert_gradients(grads, [expected[name] for name in trained], torch.float32)


def test_the_cpu_forms_logits_only_for_a_chunk_of_counted_tokens(chunks_of):
    tensors = {name: x.cpu() for name, x in head(512, D=2, V=4096).items()}
    leaves(tensors)
    chunks_of(16, 4096)
    assert max(cpu_allocations(lambda: loss(**tensors).backward())) == 16 * 4096 * 4
    tensors["labels"][:], tensors["labels"][:5] = -100, 0
    assert max(cpu_allocations(lambda: loss(**tensors).backward())) == 5 * 4096 * 4


@needs_triton
@pytest.mark.parametrize("tokens", [1, 4097, 8192, 10**6])
@pytest.mark.parametrize("V", [50257, 151936, 262144, 10**7])
def test_a_chunks_logits_fit_their_budget(tokens, V):
    from mixkern._device.gpu import INTERPRETER
    from mixkern.ops.cross_entropy.kernels import configs

    for size in 2, 4:
        tiles = configs.choose(tokens, V, size, True, INTERPRETER)
        assert 0 < tiles.chunk * tiles.pitch * size <= 1.25 * 2**30


def test_autocast():
    tensors = head(6, bias=True)
    inputs = leaves(tensors)
    with torch.autocast(DEVICE, BF16):
        result = loss(**tensors)
    rounded = tensors | {name: tensors[name].bfloat16() for name in ("hidden", "weight")}
    assert result.dtype == torch.float32 and torch.equal(result, loss(**rounded))
    assert_gradients(torch.autograd.grad(result, inputs), exact_gradients(rounded), BF16)


@pytest.mark.parametrize(
    "change, error, message",
    [
        ({"hidden": torch.tensor(1.0)}, ValueError, "hidden has shape"),
        ({"weight": torch.ones(80, 5)}, ValueError, r"weight has shape \(80, 5\)"),
        ({"weight": torch.ones(0, 24)}, ValueError, "weight has 0 rows"),
        ({"weight": torch.ones(80, 24).half()}, TypeError, "weight has dtype"),
        ({"labels": torch.ones(4)}, TypeError, "labels has dtype"),
        ({"labels": torch.ones(3).long()}, ValueError, r"labels has shape \(3,\); it needs \(4,\)"),
        ({"labels": None}, TypeError, "labels is of type NoneType"),
        ({"bias": torch.ones(3)}, ValueError, "bias has shape"),
        ({"low_rank": torch.ones(2, 2)}, TypeError, "low_rank is a Tensor"),
        ({"low_rank": (torch.ones(4, 2), torch.ones(80, 3))}, ValueError, r"low_rank\[0\] has"),
        ({"reduction": "max"}, ValueError, "reduction is 'max'"),
        ({"ignore_index": 1.5}, TypeError, "ignore_index is 1.5"),
        ({"scale": float("nan")}, ValueError, "scale is nan"),
        ({"softcap": 0}, ValueError, "softcap is 0"),
        ({"label_smoothing": 1.5}, ValueError, "label_smoothing is 1.5"),
    ],
)
def test_bad_arguments(change, error, message):
    tensors = {name: x.cpu() for name, x in head(4).items()}
    with pytest.raises(error, match=message):
        mixkern.linear_cross_entropy(**tensors | change)


@pytest.mark.gpu
def test_a_long_batch_at_a_real_vocabulary():
    """Six chunks, each of more rows than the GPU takes at once."""
    tensors = head(24576, D=64, V=151936, dtype=BF16)
    inputs = leaves(tensors)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    result = loss(**tensors)
    grads = torch.autograd.grad(result, inputs)
    assert torch.cuda.max_memory_allocated() - before < 1.35 * 2**30
    expected = loss(**tensors, backend="torch")
    assert_accurate(result, expected, BF16)
    assert_gradients(grads, torch.autograd.grad(expected, inputs), BF16)
