import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from mixkern import indexer_scores
from mixkern._core.accuracy import relative_error
from tests.ops.sparse.inputs import indexer_inputs, quantized, windows
from tests.support import (
    BACKENDS,
    DEVICE,
    DTYPES,
    check_against_reference,
    check_plan,
    misaligned,
    needs_triton,
    randn,
    transposed,
)

backends = pytest.mark.parametrize("backend", BACKENDS)


@pytest.mark.parametrize("backend", [*BACKENDS, "reference"])
def test_a_worked_example(backend):
    q = torch.tensor([[[1.0, 0], [0, 1]]], device=DEVICE)
    k = torch.tensor([[2.0, 3], [-1, 4], [5, -1], [9, 9]], device=DEVICE)
    weights, end = torch.tensor([[1.0, -2]], device=DEVICE), torch.tensor([3], device=DEVICE)
    scores = indexer_scores(q, k, weights, end=end, backend=backend)
    assert scores.tolist() == [[-2, -4, 2.5, -torch.inf]]


@backends
@pytest.mark.parametrize("dtype", DTYPES)
def test_deepseek_heads(backend, dtype):
    tensors = indexer_inputs(3, 150, 64, 128, dtype) | windows(3, 150)
    assert check_against_reference(indexer_scores, tensors, backend).dtype == torch.float32


@backends
@pytest.mark.parametrize(
    ("heads", "dim", "dtype"),
    [(1, 8, torch.float16), (3, 140, torch.float32), (130, 256, torch.bfloat16)],
    ids=str,
)
def test_other_heads(backend, heads, dim, dtype):
    tensors = indexer_inputs(3, 40, heads, dim, dtype) | {"k_scale": randn(40).exp()}
    check_against_reference(indexer_scores, tensors, backend, scale=-0.3)


@pytest.mark.slow
@backends
@given(tokens=st.integers(1, 9), keys=st.integers(1, 1100))
def test_any_lengths_and_windows(backend, tokens, keys):
    tensors = indexer_inputs(tokens, keys, 16, 32, torch.float16) | windows(tokens, keys)
    check_against_reference(indexer_scores, tensors, backend)


@pytest.mark.gpu
@pytest.mark.parametrize(("heads", "dtype"), [(32, torch.float16), (64, torch.bfloat16)], ids=str)
@pytest.mark.parametrize(("tokens", "keys"), [(8, 1), (13, 64), (70, 1500), (3000, 2100)])
def test_shapes_of_the_hopper_kernel(heads, dtype, tokens, keys):
    tensors = indexer_inputs(tokens, keys, heads, 128, dtype)
    tensors["q"] = torch.cat([tensors["q"]] * 2, 2)[..., :128]
    tensors["weights"] = transposed(tensors["weights"])
    for more in {}, windows(tokens, keys), {"k_scale": randn(keys).exp()}:
        check_against_reference(indexer_scores, tensors | more, "triton", gradients=False)
    check_plan(indexer_scores, lambda: tensors | windows(tokens, keys), gradients=False)


@backends
def test_fp8(backend):
    tensors = quantized(indexer_inputs(9, 400, 64, 128)) | windows(9, 400)
    weights = tensors["weights"].requires_grad_()
    scores = indexer_scores(**tensors, backend=backend)
    keys = tensors["k"].double() * tensors["k_scale"][:, None]
    plain = tensors | {"q": tensors["q"].double(), "k": keys, "k_scale": None}
    expected = indexer_scores(**plain, backend="reference")
    assert relative_error(scores, expected) < 2e-3
    seed = randn(9, 400)
    got, wanted = (torch.autograd.grad(s, weights, seed.to(s))[0] for s in (scores, expected))
    assert relative_error(got, wanted) < 2e-3  # it comes from the same FP8 products


@backends
@pytest.mark.parametrize("layout", [misaligned, transposed])
def test_any_strides(backend, layout):
    tensors = {name: layout(x) for name, x in indexer_inputs(6, 90, 16, 32, torch.float16).items()}
    edges = torch.stack(list(windows(6, 90).values()), 1).long()
    edges[0] = torch.tensor([-(2**40), 2**40])
    tensors |= {"start": edges[:, 0], "end": edges[:, 1], "k_scale": randn(90, 2).exp()[:, 0]}
    check_against_reference(indexer_scores, tensors, backend)


@backends
@pytest.mark.parametrize("poisoned", ["q", "k", "weights"])
def test_nan_stays_in_its_sequence(backend, poisoned):
    tensors = indexer_inputs(6, 40, 16, 32, torch.float16)
    start = torch.tensor([0, 0, 0, 20, 20, 20], dtype=torch.int32, device=DEVICE)

    def results():
        leaves = [x.clone().requires_grad_() for x in tensors.values()]
        scores = indexer_scores(*leaves, start, start + 20, backend=backend)
        return scores, *torch.autograd.grad(scores, leaves, torch.ones_like(scores))

    clean = results()
    tensors[poisoned][1] = torch.nan
    dirty = results()
    assert dirty[0][1, 1].isnan()
    for got, wanted in zip(dirty, clean, strict=True):
        assert torch.equal(got[len(got) // 2 :], wanted[len(got) // 2 :])


@backends
@pytest.mark.parametrize(("tokens", "keys"), [(0, 5), (5, 0)])
def test_empty(backend, tokens, keys):
    check_against_reference(indexer_scores, indexer_inputs(tokens, keys, 2, 8), backend)


@pytest.mark.slow
@backends
def test_a_key_gathers_gradients_from_many_tokens(backend):
    tensors = indexer_inputs(260, 20, 16, 32, torch.float16) | windows(260, 20)
    tensors["end"][2:250] = 0
    check_against_reference(indexer_scores, tensors, backend)


def test_float64_over_several_blocks():
    tensors = indexer_inputs(70, 1100, 64, 4, torch.float64) | windows(70, 1100)
    assert check_against_reference(indexer_scores, tensors, "torch").dtype == torch.float64


@needs_triton
@pytest.mark.parametrize("capability", [80, 90])
def test_every_fp8_code(capability, monkeypatch):
    from mixkern.ops.indexer.kernels import forward as kernels

    gpu = kernels.gpu_of(randn(1))
    monkeypatch.setattr(
        kernels, "gpu_of", lambda _: gpu._replace(capability=min(capability, gpu.capability))
    )
    codes = torch.zeros(256, 32, dtype=torch.uint8, device=DEVICE)
    codes[:, 0] = torch.arange(256)
    if DEVICE == "cpu" and capability == 90:
        codes[127::128] = 0  # Triton's interpreter reads E4M3's NaN as 480
    k = codes.view(torch.float8_e4m3fn)
    q = torch.tensor([1.0, -1], device=DEVICE).view(1, 2, 1).repeat(1, 1, 32).to(k.dtype)
    weights = torch.tensor([[1.0, -1]], device=DEVICE)  # relu(x) − relu(−x) is x
    scores = indexer_scores(q, k, weights, scale=1, backend="triton")
    torch.testing.assert_close(scores[0], k[:, 0].float(), rtol=0, atol=0, equal_nan=True)
