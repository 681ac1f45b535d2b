"""Each backend against the reference, bit for bit."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils._python_dispatch import TorchDispatchMode

from mixkern import GroupedTensor
from mixkern.ops.quant import portable, reference
from tests.ops.quant.cases import (
    MAIN,
    RECIPES,
    assert_same,
    assert_same_bits,
    check_group,
    quiet_numpy,
    varied,
)
from tests.support import BACKENDS, DEVICE, misaligned, transposed

pytestmark = quiet_numpy


def check_values(group, expected, dtype):
    for values, want in zip(group.dequantize(dtype), expected, strict=True):
        assert_same(values, want.dequantize(dtype))


def extremes(dtype, columns):
    """Members at both ends of the dtype's range, across all of it, and with non-finite values."""
    info = torch.finfo(dtype)
    unit = torch.rand(4, columns, dtype=torch.float64) * 2 - 1
    unit[0, 0] = 1
    exponents = torch.tensor([*range(-150, -104), *range(-96, 120, 24), *range(120, 128)])
    ladder = (unit[:1] * torch.exp2(exponents[:, None].double())).clamp(-info.max, info.max)
    spoiled = varied(20, columns).cpu()
    spoiled[0, 3], spoiled[2, -1], spoiled[18, 17] = torch.nan, torch.inf, -torch.inf
    spoiled[5], spoiled[6, 0] = -torch.nan, 1e4
    members = [unit * info.max, unit * info.tiny, unit * info.tiny * 300, unit * 0, unit / 0]
    return [x.to(dtype).to(DEVICE) for x in (*members, ladder, spoiled)]


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("name", RECIPES)
def test_aligned_group(name, backend):
    shapes = [(130, 128), (0, 64), (3, 576), (17, 48), (5, 0), (8, 48), (1, 16)]
    tensors = [varied(*shape, torch.bfloat16) for shape in shapes]
    tensors += [varied(70, 512, torch.bfloat16)[:, 64:208], *extremes(torch.bfloat16, 64)]
    group, expected = check_group(RECIPES[name], backend, tensors)
    if name in MAIN or name == "delayed-e5m2":
        check_values(group, expected, torch.bfloat16)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("name", MAIN)
def test_ragged_group_in_any_strides(name, backend):
    odd = 0 if "fp4" in name else 1
    tensors = [
        varied(3, 6 + odd),
        misaligned(varied(129 if name == "block-2d" else 17, 130 + odd)),
        transposed(varied(9, 260)),
        varied(1, 40).expand(5, 40),
        varied(33, 2),
        varied(0, 0),
        varied(6, 100)[::2, ::2],
        *extremes(torch.float32, 34),
    ]
    group, expected = check_group(RECIPES[name], backend, tensors)
    if name in ("current", "block-2d", "nvfp4") or backend == "torch":
        check_values(group, expected, torch.float32)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("name", ["block-1d", "mxfp4"])
def test_float16(name, backend):
    tensors = [varied(9, 384, torch.float16), *extremes(torch.float16, 64)]
    check_values(*check_group(MAIN[name], backend, tensors), torch.float16)


@pytest.mark.parametrize("name", MAIN)
def test_float64_is_rounded_to_float32_and_saturates(name):
    x = varied(4, 64).double() * (1 + 1e-9)
    x[0, 0] = -1e300
    group, expected = check_group(MAIN[name], "torch", [x])
    check_values(group, expected, torch.float64)
    assert group.dequantize()[0].isfinite().all()


@pytest.mark.parametrize("backend", BACKENDS)
@given(
    name=st.sampled_from(list(MAIN)),
    shapes=st.lists(st.tuples(st.integers(0, 40), st.integers(0, 140)), max_size=4),
    layout=st.sampled_from([torch.clone, transposed]),
)
def test_any_shapes(backend, name, shapes, layout):
    tensors = [layout(varied(rows, 2 * pairs)) for rows, pairs in [(1, 1), *shapes]]
    check_group(MAIN[name], backend, tensors)


@pytest.mark.parametrize("name", RECIPES)
def test_torch_backend_at_the_ends_of_float32(name):
    check_values(*check_group(RECIPES[name], "torch", extremes(torch.float32, 34)), torch.float32)


@pytest.mark.parametrize("backend", BACKENDS)
def test_many_members(backend):
    check_group(MAIN["mxfp8"], backend, [varied(1 + i % 3, 32, torch.bfloat16) for i in range(37)])


@pytest.mark.gpu
@pytest.mark.parametrize("name", MAIN)
def test_large_group_matches_the_torch_backend(name):
    shapes = [(1024, 4096), (1000, 2880), (4096, 512)]
    tensors = [torch.randn(shape, device=DEVICE, dtype=torch.bfloat16) for shape in shapes]
    groups = [
        GroupedTensor.create_and_quantize(tensors, MAIN[name](backend=b))
        for b in ("triton", "torch")
    ]
    assert_same_bits(*groups)


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["mxfp8", "nvfp4-2d"])
def test_offsets_past_2_to_the_31(name):
    x = torch.zeros(524_304, 4096, device=DEVICE, dtype=torch.bfloat16)
    x[-16:] = tail = varied(16, 4096, torch.bfloat16)
    big, after = GroupedTensor.create_and_quantize([x, tail], MAIN[name]()).quantized_tensors
    expected = MAIN[name](backend="reference")(tail)
    assert_same_bits(after, expected)
    assert_same(big.data[-16:], expected.data)
    assert_same(big.scale_inv[-16:], expected.scale_inv)
    assert_same(big.dequantize(torch.bfloat16)[-16:], expected.dequantize(torch.bfloat16))
    sparse = x[15::524_288]  # one stride of 2^31 elements
    assert_same_bits(MAIN[name]()(sparse), MAIN[name](backend="reference")(sparse))


@pytest.mark.parametrize("name", MAIN)
def test_torch_backend_in_several_bands(name, monkeypatch):
    monkeypatch.setattr(portable, "BAND_ELEMENTS", 3000)
    check_values(*check_group(MAIN[name], "torch", [varied(300, 130)]), torch.float32)


class LargestTensor(TorchDispatchMode):
    elements = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        out = op(*args, **(kwargs or {}))
        if isinstance(out, torch.Tensor):
            self.elements = max(self.elements, out.numel())
        return out


@pytest.mark.parametrize("backend", [portable, reference], ids=["torch", "reference"])
@pytest.mark.parametrize("shape", [(1, 1300), (1300, 2)], ids=str)
@pytest.mark.parametrize("name", MAIN)
def test_thin_matrices_are_not_padded_to_whole_blocks(name, shape, backend):
    x, quantizer = varied(*shape), MAIN[name](backend="reference")
    want, got = quantizer(x), quantizer(torch.zeros_like(x))
    buffers, values = (got.recipe, got.data, got.scale_inv, got.amax), torch.empty_like(x)
    with LargestTensor() as largest:
        backend.quantize(x, *buffers, getattr(quantizer, "scale", None), None)
        backend.dequantize(values, *buffers)
    assert largest.elements < 2 * x.numel()
    assert_same_bits(got, want)
    assert (values - x).norm() < (1 if name == "delayed" else 0.2) * x.norm()
