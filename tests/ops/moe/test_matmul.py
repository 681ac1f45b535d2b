import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from mixkern import GroupedTensor, grouped_matmul
from tests.ops.moe.cases import FORMATS, check, counts, group, product, quantizer, uneven
from tests.support import (
    BACKENDS,
    DEVICE,
    DTYPES,
    assert_accurate,
    check_against_reference,
    misaligned,
    randn,
    transposed,
)

BF16 = torch.bfloat16
pytestmark = pytest.mark.parametrize("backend", BACKENDS)


@pytest.mark.parametrize("dtype", DTYPES)
def test_values_and_gradients(backend, dtype):
    check(product((5, 0, 130, 0), dtype=dtype), backend)


def test_a_few_rows_a_group(backend):
    check(product((1, 0, 17, 3, 0, 2)), backend)


def test_empty_groups_and_spare_rows_give_exact_zeros(backend):
    tensors = product((5, 0, 130, 0))
    leaves = [tensors[name].requires_grad_() for name in ("x", "w", "bias")]
    out = grouped_matmul(**tensors, backend=backend)
    seed = torch.ones_like(out)
    seed[135:] = torch.nan
    dx, dw, dbias = torch.autograd.grad(out, leaves, seed)
    for zeros in out[135:], dx[135:], dw[1::2], dbias[1::2]:
        assert zeros.numel() and not zeros.any()
    assert dw.isfinite().all() and dbias.isfinite().all()


def test_nan_stays_in_its_group(backend):
    tensors = product((5, 9, 130, 0))
    tensors["x"][5:14] = tensors["w"][1] = torch.nan
    assert check(tensors, backend).isnan().any(1).sum() == 9


@pytest.mark.slow
@given(st.lists(st.integers(0, 70), min_size=2, max_size=5), st.integers(0, 20))
def test_any_sizes(backend, sizes, spare):
    check(product(sizes, spare=spare), backend)


@pytest.mark.parametrize("view", [misaligned, transposed])
def test_any_strides_and_widths(backend, view):
    tensors = product((5, 0, 130), N=37, K=21)
    sizes = torch.stack([tensors.pop("group_sizes").long()] * 2, 1)[:, 0]
    check({name: view(x) for name, x in tensors.items()}, backend, group_sizes=sizes)


@pytest.mark.parametrize(
    ("sizes", "N", "K"), [((0, 0), 48, 80), ((), 48, 80), ((3, 2), 0, 80), ((3, 2), 48, 0)]
)
def test_empty(backend, sizes, N, K):
    tensors = product(sizes, N, K, spare=0)
    leaves = [tensors[name].requires_grad_() for name in ("x", "w")]
    out = grouped_matmul(**tensors, backend=backend)
    assert torch.equal(out, grouped_matmul(**tensors, backend="reference"))
    assert not any(grad.any() for grad in torch.autograd.grad(out.sum(), leaves))


@pytest.mark.slow
@pytest.mark.parametrize("format", FORMATS)
def test_weights_in_every_format(backend, format):
    """gpt-oss's width, which is no multiple of 128."""
    tensors = product((1, 127, 129), 192, 2880)
    w = group(uneven(*tensors.pop("w").shape), format)
    check(tensors, backend, w=w, gradients=format in ("block-2d", "mxfp4", "nvfp4"))


@pytest.mark.parametrize("format", ["block-1d", "mxfp4", "nvfp4"])
def test_a_short_last_block(backend, format):
    tensors = product((2, 0, 19), 37, 134)
    check(tensors, backend, w=group(uneven(*tensors.pop("w").shape), format), gradients=False)


@pytest.mark.parametrize(("dtype", "gain"), [(torch.float16, 1e-7), (torch.float32, 1.0)])
def test_other_rows_with_quantized_weights(backend, dtype, gain):
    """The weights may lie outside float16's range."""
    tensors = product((5, 0, 130), K=96, dtype=dtype)
    tensors["x"] *= 1000
    w = group(gain * tensors.pop("w").float(), "mxfp4")
    check(tensors | {"bias": None}, backend, w=w, gradients=False)


@pytest.mark.parametrize("gain", [1e-30, 1e30])
def test_extreme_scales_and_nan_blocks(backend, gain):
    tensors = product((5, 2, 3), K=96)
    w = gain * uneven(*tensors.pop("w").shape)
    w[1, 7, 40] = torch.nan
    out = check(tensors | {"bias": None}, backend, w=group(w, "mxfp4"), gradients=False)
    assert out.isnan().sum() == 2


@pytest.mark.parametrize(
    ("x_format", "w_format"),
    [
        ("block-1d", "block-2d"),
        ("delayed", "current-e5m2"),
        ("current-e5m2", "block-1d"),
        ("block-2d", "block-2d"),
        ("mxfp8", "mxfp8"),
        ("nvfp4", "nvfp4"),
        ("block-1d", None),
        (None, None),
    ],
)
def test_quantized_rows(backend, x_format, w_format):
    sizes = counts(1, 0, 257, 129)
    x, w = uneven(390, 320), uneven(4, 192, 320)
    x[387:] = torch.nan
    tensors, fixed = {"x": x, "bias": randn(4, 192)}, {"group_sizes": sizes}
    if w_format:
        fixed["w"] = group(w, w_format)
    else:
        tensors["w"] = w

    def call(x, **rest):
        rows = GroupedTensor.from_rows(x, sizes, x_format and quantizer(x_format))
        return grouped_matmul(rows, **rest)

    gradients = w_format in ("block-2d", None)
    assert (
        check_against_reference(call, tensors, backend, gradients=gradients, **fixed).dtype == BF16
    )


def test_rows_that_need_no_gradient_keep_their_dtype(backend):
    tensors = product((5, 0, 130, 0))
    rows = GroupedTensor.from_rows(tensors.pop("x"), tensors["group_sizes"], quantizer("block-1d"))
    out = grouped_matmul(rows, **tensors, backend=backend)
    assert out.dtype == BF16
    assert_accurate(out, grouped_matmul(rows, **tensors, backend="reference"), BF16)


def test_a_plain_group_and_a_checkpoint_as_weights(backend):
    tensors = product((5, 2, 3), K=96)
    w = tensors.pop("w")
    plain = GroupedTensor.create_and_quantize(w, None)
    assert torch.equal(*(grouped_matmul(w=one, **tensors, backend=backend) for one in (plain, w)))
    blocks = torch.randint(256, (3, 48, 3, 16), dtype=torch.uint8, device=DEVICE)
    scales = torch.randint(120, 127, (3, 48, 3), dtype=torch.uint8, device=DEVICE)
    w = GroupedTensor.from_mxfp4(blocks, scales)
    check(tensors | {"bias": None}, backend, w=w, gradients=False)


def test_autocast_casts_x_and_w(backend):
    tensors = product((5, 0, 130, 0), dtype=torch.float32)
    with torch.autocast(DEVICE, BF16):
        out = grouped_matmul(**tensors, backend=backend)
    cast = {name: tensors[name].to(BF16) for name in ("x", "w")}
    assert torch.equal(out, grouped_matmul(**tensors | cast, backend=backend))


@pytest.mark.compiles
@pytest.mark.parametrize("quantized", [False, True])
def test_compiles_whole(backend, quantized):
    tensors = product((5, 0, 130, 0))

    def eager(x, **rest):
        if quantized:
            x = GroupedTensor.from_rows(x, rest["group_sizes"], rows)
        return grouped_matmul(x, **rest)

    rows, compiled = (
        quantizer("block-1d"),
        torch.compile(eager, fullgraph=True, backend="aot_eager"),
    )

    def call(**arguments):
        return (eager if arguments["backend"] == "reference" else compiled)(**arguments)

    check_against_reference(call, tensors, backend)
