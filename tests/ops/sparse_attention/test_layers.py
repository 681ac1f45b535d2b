import pytest
import torch

from mixkern import grouped_output_lora, softmax_with_sink
from tests.support import DEVICE, DTYPES, check_against_reference, randn, transposed


@pytest.mark.parametrize("backend", ["auto", "reference"])
@pytest.mark.parametrize(
    ("sink", "expected"), [(0, 1 / 3), (-torch.inf, 1 / 2), (torch.inf, 0)], ids=str
)
def test_the_sink_takes_a_share(backend, sink, expected):
    scores = torch.tensor([[0, 0, -torch.inf], [-torch.inf] * 3], device=DEVICE)
    p = softmax_with_sink(scores, sink, backend=backend)
    torch.testing.assert_close(p.cpu(), torch.tensor([[expected, expected, 0.0], [0, 0, 0]]))


@pytest.mark.parametrize(("sink", "expected"), [(-torch.inf, 1 / 2), (torch.inf, 0)], ids=str)
def test_an_infinite_sink_never_ties_with_a_finite_score(sink, expected):
    limits = torch.finfo(torch.float32)
    scores = torch.tensor([[limits.min] * 2, [limits.max] * 2], device=DEVICE)
    assert softmax_with_sink(scores, sink).tolist() == [[expected] * 2] * 2


@pytest.mark.parametrize("dtype", DTYPES)
def test_softmax_with_sink(dtype):
    scores, sink = 3 * randn(2, 5, 3, 17, dtype=dtype), randn(5, 1)
    scores[0, :, 1], scores[1, :, :, 4] = -torch.inf, -torch.inf
    sink[0], sink[1] = torch.inf, -torch.inf
    p = check_against_reference(softmax_with_sink, {"scores": scores, "sink": sink}, "auto")
    assert p.dtype == dtype


@pytest.mark.parametrize("shape", [(0, 4), (4, 0), (4,)], ids=str)
def test_softmax_of_few_elements(shape):
    check_against_reference(softmax_with_sink, {"scores": randn(*shape)}, "auto", sink=0.5)


def lora_inputs(*lead, dtype=torch.float32):
    shapes = {"o": (*lead, 6, 8), "wo_a": (3, 5, 16), "wo_b": (7, 15)}
    return {name: randn(*shape, dtype=dtype) for name, shape in shapes.items()}


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("lead", [(), (0,), (2, 9)], ids=str)
def test_grouped_output_lora(dtype, lead):
    tensors = lora_inputs(*lead, dtype=dtype)
    assert check_against_reference(grouped_output_lora, tensors, "auto").shape == (*lead, 7)


def test_lora_is_a_block_diagonal_projection():
    o, wo_a, wo_b = map(transposed, lora_inputs(4, dtype=torch.float64).values())
    expected = o.flatten(1) @ torch.block_diag(*wo_a).T @ wo_b.T
    torch.testing.assert_close(grouped_output_lora(o, wo_a, wo_b), expected)


@pytest.mark.gpu
def test_lora_does_not_copy_its_input():
    o, wo_a, wo_b = randn(2048, 8, 256), randn(4, 16, 512), randn(32, 64)
    grouped_output_lora(o, wo_a, wo_b)  # cuBLAS allocates its workspace once
    torch.cuda.reset_peak_memory_stats()
    grouped_output_lora(o, wo_a, wo_b)
    assert torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated() < o.nbytes // 4
