"""Columnwise copies, the Hadamard transform, stochastic rounding and swizzled scales."""

import functools

import pytest
import torch

import mixkern
from mixkern import GroupedTensor, NVFP4Quantizer
from tests.ops.quant.cases import (
    MAIN,
    assert_same,
    assert_same_bits,
    check_group,
    delayed,
    quiet_numpy,
    varied,
)
from tests.support import BACKENDS, DEVICE, misaligned, replayed

pytestmark = quiet_numpy
SIGNS = torch.tensor([1, 1, 1, -1, 1, -1, -1, -1, -1, -1, -1, 1, -1, 1, -1, -1])


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("name", MAIN)
def test_the_columnwise_copy_is_that_of_the_transpose(name, backend):
    tensors = [varied(*shape, torch.bfloat16) for shape in [(144, 80), (0, 16), (16, 32)]]
    tensors[0][3, 5] = torch.inf
    group = GroupedTensor.create_and_quantize(tensors, MAIN[name](backend=backend, columnwise=True))
    reference = MAIN[name](backend="reference")
    for member, x in zip(group.quantized_tensors, tensors, strict=True):
        assert_same_bits(member, reference(x))
        assert_same_bits(member.columnwise, reference(x.T))


@pytest.mark.parametrize("name", ["delayed", "mxfp4"])
def test_only_the_columnwise_copy(name):
    x, quantizer = varied(6, 5), MAIN[name](backend="torch", rowwise=False, columnwise=True)
    group, expected = (
        GroupedTensor.create_and_quantize([x], quantizer),
        MAIN[name](backend="torch")(x.T),
    )
    assert group.has_data() and (group.data, group.scale_inv) == (None, None)
    for quantized in (quantizer(x), group.quantize([x])[0]):
        assert (quantized.data, quantized.scale_inv, quantized.shape) == (None, None, (6, 5))
        assert_same_bits(quantized.columnwise, expected)
        assert_same(quantized.dequantize(), expected.dequantize().T)
    assert_same(group.dequantize()[0], expected.dequantize().T)


def test_both_copies_follow_one_delayed_scale():
    x = torch.full((2, 3), 7.0, device=DEVICE)
    group = GroupedTensor.create_and_quantize([x], delayed(backend="torch", columnwise=True))
    moved = group.to("meta")
    assert moved.columnwise.scale is moved.scale and moved.columnwise.amax is moved.amax
    group.update_scale()
    (member,) = group.quantize([x])
    assert member.scale_inv == member.columnwise.scale_inv == 1 / 64


def test_set_usage_changes_later_results_but_not_groups():
    x, quantizer = varied(2, 4), mixkern.MXFP8Quantizer(backend="torch")
    group = GroupedTensor.create_and_quantize([x], quantizer)
    assert quantizer(x).columnwise is None
    quantizer.set_usage(columnwise=True)
    assert quantizer(x).data is not None and quantizer(x).columnwise.shape == (4, 2)
    quantizer.set_usage(rowwise=False)
    with pytest.raises(ValueError, match="both False"):
        quantizer.set_usage(columnwise=False)
    assert quantizer(x).data is None and quantizer.columnwise
    assert group.quantize([x])[0].columnwise is None and group.data.any()


@pytest.mark.parametrize("backend", ["reference", "torch"])
@pytest.mark.parametrize("masked", [True, False])
def test_hadamard_transform_is_the_matrix_product(masked, backend):
    h = functools.reduce(torch.kron, [torch.tensor([[1.0, 1], [1, -1]])] * 4) / 4
    h = (SIGNS[:, None] * h if masked else h).to(DEVICE)
    x = torch.randint(-99, 99, (48, 6)).float().to(DEVICE)  # whose sums are exact in any order
    options = {"with_rht": True, "with_random_sign_mask": masked, "columnwise": True}
    plain = NVFP4Quantizer(backend="reference")
    after = NVFP4Quantizer(with_post_rht_amax=True, backend=backend, **options)(x)
    assert_same_bits(after, plain(x))
    assert_same_bits(after.columnwise, plain((x.T.reshape(6, 3, 16) @ h).flatten(1)))
    assert NVFP4Quantizer(backend=backend, **options)(x).columnwise.amax == x.abs().max()


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("aligned", [True, False])
def test_hadamard_transform_bit_for_bit(aligned, backend):
    dtype, layout = (torch.bfloat16, torch.clone) if aligned else (torch.float32, misaligned)
    tensors = [varied(32, 16, dtype) for _ in range(4)]
    tensors[1][3, 5], tensors[1][20, 1] = torch.inf, torch.nan
    tensors[2] = tensors[2].sign() * torch.finfo(dtype).max
    tensors[3] *= 1e-37
    options = {"with_rht": True, "with_post_rht_amax": aligned, "columnwise": True}
    make = functools.partial(NVFP4Quantizer, **options)
    group, expected = check_group(make, backend, [layout(x) for x in tensors])
    for member, want in zip(group.quantized_tensors, expected, strict=True):
        assert_same_bits(member.columnwise, want.columnwise)
    assert expected[1].columnwise.dequantize().isnan().sum() == 32
    assert expected[2].columnwise.dequantize().isfinite().all()


@pytest.mark.parametrize("backend", ["reference", *BACKENDS])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_hadamard_transform_is_rounded_to_the_inputs_dtype(dtype, backend):
    h = SIGNS[:, None] * functools.reduce(torch.kron, [torch.tensor([[1.0, 1], [1, -1]])] * 4) / 4
    x = (torch.randint(-255, 256, (64, 64)) / 64).to(dtype)  # whose sums are exact in float32
    x[0] *= 16
    product = (x.T.double().reshape(64, 4, 16) @ h.double()).flatten(1)
    options = {"with_rht": True, "with_post_rht_amax": True, "rowwise": False, "columnwise": True}
    quantizer, plain = (
        NVFP4Quantizer(backend=backend, **options),
        NVFP4Quantizer(backend="reference"),
    )
    assert not torch.equal(plain(product.to(dtype)).data, plain(product).data)
    assert_same_bits(quantizer(x.to(DEVICE)).columnwise, plain(product.to(dtype)))
    largest = (SIGNS[:, None] * torch.finfo(dtype).max).to(DEVICE, dtype).repeat(4, 64)
    assert quantizer(largest).columnwise.amax == torch.finfo(dtype).max


def test_a_lone_transformed_copy_dequantizes_to_x():
    options = {"with_rht": True, "with_post_rht_amax": True, "rowwise": False, "columnwise": True}
    x, quantizer = torch.randn(64, 33, device=DEVICE), NVFP4Quantizer(backend="torch", **options)
    assert (quantizer(x).dequantize() - x).norm() < 0.11 * x.norm()
    with pytest.raises(ValueError, match="multiple of 16"):
        quantizer(x[:24])
    with pytest.raises(ValueError, match="needs with_rht"):
        NVFP4Quantizer(with_post_rht_amax=True)


def between_codes(rows):
    """Blocks whose scale is exactly 1, given the first element's amax."""
    block = [6, 0, 0.5, -3, 0.125, -0.25, 0.625, 1.375, 1.75, -2.25, 2.5, 3.75, 4.5, -5, 5.75, -0.0]
    x = torch.tensor(block, dtype=torch.bfloat16, device=DEVICE).repeat(rows + 1, 8)
    x[0, 0] = 2688
    return x


@pytest.mark.parametrize("backend", ["reference", *BACKENDS])
def test_stochastic_rounding_is_unbiased_and_independent(backend):
    x = between_codes(256)
    quantizer = NVFP4Quantizer(stochastic_rounding=True, backend=backend)
    group = GroupedTensor.create_and_quantize([x, x], quantizer)
    assert not torch.equal(*group.data.view(2, -1))
    values = torch.stack(group.dequantize(torch.bfloat16))[:, 1:].reshape(-1, 16).double().cpu()
    exact = x[1, :16].double().cpu()
    step = torch.where(exact.abs() < 2, 0.5, torch.where(exact.abs() < 4, 1, 2))
    chance = exact.abs() / step % 1
    errors = (values - exact) / step
    assert (errors.abs() < 1).all() and not errors[:, chance == 0].any()
    scores = errors[:, chance > 0] / (chance * (1 - chance))[chance > 0].sqrt()
    five_sigma = 5 / len(values) ** 0.5
    assert scores.mean(0).abs().max() < five_sigma
    neighbours = torch.cat([scores, scores.roll(1, 0), scores.roll(8, 0), scores.roll(512, 0)], 1)
    assert torch.corrcoef(neighbours.T).fill_diagonal_(0).abs().max() < five_sigma


@pytest.mark.parametrize("backend", ["reference", *BACKENDS])
@pytest.mark.parametrize("source", [None, *sorted({"cpu", DEVICE})], ids=str)
def test_stochastic_rounding_repeats_under_a_seed(source, backend):
    generator = None if source is None else torch.Generator(source)
    quantizer = NVFP4Quantizer(stochastic_rounding=True, generator=generator, backend=backend)
    x, runs = between_codes(2), []
    for _ in range(2):
        (generator or torch).manual_seed(3)
        runs.append(torch.stack([quantizer(x).data, quantizer(x).data]))
    assert torch.equal(*runs) and not torch.equal(*runs[0])


@pytest.mark.compiles
def test_stochastic_rounding_draws_anew_in_compiled_code():
    quantizer, x = NVFP4Quantizer(stochastic_rounding=True), between_codes(2)
    compiled = torch.compile(lambda: quantizer(x).data, fullgraph=True, backend="aot_eager")
    assert not torch.equal(compiled(), compiled())


@pytest.mark.gpu
def test_stochastic_rounding_draws_anew_in_each_replay():
    quantizer, x = NVFP4Quantizer(stochastic_rounding=True), between_codes(2)
    replay = replayed(lambda: quantizer(x).data)
    assert not torch.equal(replay().clone(), replay())


@pytest.mark.parametrize("name", ["mxfp8", "nvfp4"])
def test_swizzled_scales(name):
    quantizer = MAIN[name](backend="torch")
    quantized = quantizer(varied(130, 170))
    scales = quantized.scale_inv.cpu()
    across = -(-scales.shape[1] // 4)
    row, block = torch.arange(130)[:, None], torch.arange(scales.shape[1])
    index = (
        (row // 128 * across + block // 4) * 512 + row % 32 * 16 + row % 128 // 32 * 4 + block % 4
    )
    expected = torch.zeros(2 * across * 512, dtype=torch.uint8).index_put_((index,), scales)
    assert_same(quantized.swizzled_scale_inv(), expected)
    for shapes in ([(130, 170)] * 2, [(130, 170), (0, 2), (1, 2)]):
        group = GroupedTensor.create_and_quantize([varied(*s) for s in shapes], quantizer)
        joined = torch.cat([member.swizzled_scale_inv() for member in group.quantized_tensors])
        assert_same(group.swizzled_scale_inv(), joined)
    with pytest.raises(ValueError, match="need MX or NVFP4"):
        MAIN["block-1d"](backend="torch")(varied(2, 2)).swizzled_scale_inv()


def test_swizzled_scales_agree_with_torchao():
    utils = pytest.importorskip("torchao.prototype.mx_formats.utils")
    quantized = mixkern.MXFP8Quantizer()(varied(200, 288).cpu())
    assert_same(quantized.swizzled_scale_inv(), utils.to_blocked(quantized.scale_inv).flatten())
