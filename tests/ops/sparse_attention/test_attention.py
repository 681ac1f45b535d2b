import importlib.util
from functools import partial

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from mixkern import sparse_attention
from tests.ops.sparse.inputs import attention_inputs, integers
from tests.support import (
    BACKENDS,
    DEVICE,
    assert_accurate,
    check_against_reference,
    check_plan,
    misaligned,
    needs_triton,
    randn,
    transposed,
)

backends = pytest.mark.parametrize("backend", BACKENDS)


@pytest.fixture(autouse=True)
def splits(monkeypatch):
    """Sets how many programs share a token. It is 1, as in a large batch, unless a test says."""

    def choose(count):
        target = "mixkern.ops.sparse_attention.kernels.configs.attention_splits"
        monkeypatch.setattr(target, lambda *_: count)

    if importlib.util.find_spec("triton"):
        choose(1)
    return choose


def check(tensors, backend, **options):
    return check_against_reference(sparse_attention, tensors, backend, return_lse=True, **options)


def small(tokens=3, keys=100, count=40):
    return attention_inputs(tokens, keys, 4, 32, count, torch.float16)


@backends
@pytest.mark.parametrize(
    ("heads", "dim", "dtype"),
    [
        (64, 512, torch.bfloat16),
        (128, 576, torch.bfloat16),
        (64, 576, torch.float16),
        (16, 576, torch.float32),
    ],
    ids=str,
)
def test_deepseek_shapes(backend, dtype, heads, dim):
    out, lse = check(attention_inputs(1, 70, heads, dim, 70, dtype), backend, v_dim=512)
    assert (out.dtype, lse.dtype) == (dtype, torch.float32)


@backends
@pytest.mark.parametrize(
    ("heads", "dim", "v_dim", "dtype"),
    [
        (1, 5, 3, torch.float32),
        (20, 80, 80, torch.float16),
        (70, 192, 128, torch.bfloat16),
        (16, 512, 448, torch.bfloat16),
    ],
    ids=str,
)
def test_other_shapes(backend, heads, dim, v_dim, dtype):
    tensors = attention_inputs(2, 50, heads, dim, 33, dtype)
    check(tensors, backend, v_dim=v_dim, scale=-0.1)


@pytest.mark.slow
@backends
@given(tokens=st.integers(1, 3), keys=st.integers(1, 400), count=st.integers(0, 200))
def test_any_lengths(backend, tokens, keys, count):
    check(small(tokens, keys, count), backend)


@backends
@pytest.mark.parametrize("absent", [["indices"], ["ranges", "sinks"]], ids=str)
def test_optional_arguments(backend, absent):
    check(small() | dict.fromkeys(absent), backend)


@pytest.mark.parametrize("backend", [*BACKENDS, "reference"])
def test_causal_ranges_are_dense_attention(backend):
    q, kv = randn(12, 4, 32, dtype=torch.float16), randn(12, 32, dtype=torch.float16)
    end = torch.arange(1, 13, dtype=torch.int32, device=DEVICE)
    ranges = torch.stack([0 * end, end // 2, end // 2, end], 1).view(12, 2, 2)
    keys = kv.double().expand(4, 12, 32)
    expected = torch.nn.functional.scaled_dot_product_attention(
        q.double().transpose(0, 1), keys, keys, is_causal=True
    )
    out = sparse_attention(q, kv, ranges=ranges, backend=backend)
    assert_accurate(out, expected.transpose(0, 1), torch.float16)


@pytest.mark.parametrize("backend", [*BACKENDS, "reference"])
def test_a_row_named_twice_counts_twice(backend):
    q, kv = torch.zeros(1, 1, 5, device=DEVICE), torch.eye(5, device=DEVICE)
    indices, ranges = torch.tensor([[0, 0, 1, -1, 5]]), torch.tensor([[[1, 3], [-4, 1]]])
    sinks = torch.tensor([2.0], device=DEVICE).log()
    out = sparse_attention(
        q, kv, indices.to(DEVICE), ranges=ranges.to(DEVICE), sinks=sinks, v_dim=3, backend=backend
    )
    torch.testing.assert_close(out.cpu(), torch.tensor([[[3.0, 2, 1]]]) / 8)


@backends
def test_empty_rows_and_infinite_sinks(backend):
    tensors = small()
    tensors["indices"][1], tensors["ranges"][1] = -1, 0
    tensors["sinks"][:2] = torch.tensor([torch.inf, -torch.inf])
    out, lse = check(tensors, backend)
    assert not out[1].any() and not out[:, 0].any()
    torch.testing.assert_close(lse[1], tensors["sinks"])


def test_float64_sinks_beyond_float32():
    sinks = torch.tensor([1e300, -1e300, 0, 1], dtype=torch.float64, device=DEVICE)
    tensors = small() | {"sinks": sinks}
    tensors["indices"][1], tensors["ranges"][1] = -1, 0
    check_against_reference(sparse_attention, tensors, "torch")


@backends
@pytest.mark.parametrize(
    ("heads", "dim", "dtype"), [(64, 512, torch.bfloat16), (16, 576, torch.float32)], ids=str
)
def test_logits_times_fifty(backend, heads, dim, dtype):
    tensors = attention_inputs(2, 200, heads, dim, 144, dtype)
    check(tensors, backend, scale=50 * dim**-0.5, v_dim=512, gradients=False)


@backends
def test_every_logit_far_below_the_sink(backend):
    tensors = small()
    tensors |= {"q": -40 * tensors["q"].abs(), "kv": 1 + tensors["kv"].abs()}
    out, _ = check(tensors, backend)
    assert not out.any()


@backends
def test_unnamed_rows_may_be_nan(backend):
    tensors = small()
    tensors["kv"][:10] = tensors["kv"][90:] = torch.nan
    named = (tensors["indices"] >= 10) & (tensors["indices"] < 90)
    tensors |= {"indices": tensors["indices"].where(named, -1)}
    out, _ = check(tensors | {"ranges": tensors["ranges"].clamp(10, 90)}, backend)
    assert out.isfinite().all()


@backends
@pytest.mark.parametrize("layout", [misaligned, transposed])
def test_any_strides_and_int64_values(backend, layout):
    tensors = small()
    indices, ranges = tensors["indices"].long(), tensors["ranges"].long()
    indices[:, 0], indices[:, 1], ranges[0, 0] = (
        2**32 + 1,
        -(2**32),
        torch.tensor([-(2**40), 2**40]),
    )
    tensors = {"q": layout(tensors["q"]), "kv": layout(tensors["kv"]), "sinks": randn(4, 2)[:, 0]}
    check(tensors | {"indices": transposed(indices), "ranges": transposed(ranges)}, backend)


@backends
@pytest.mark.parametrize(("tokens", "keys"), [(0, 5), (5, 0)])
def test_empty(backend, tokens, keys):
    check(small(tokens, keys), backend)


def test_float64_over_several_blocks():
    check(attention_inputs(40, 700, 8, 256, 300, torch.float64), "torch")


@backends
def test_more_rows_than_the_backward_kernel_takes_at_once(backend):
    tensors = small(2, 1100)
    tensors["ranges"][0] = torch.tensor([[0, 1100], [50, 1050]])
    check(tensors, backend)


@backends
def test_nan_stays_with_its_token(backend):
    tensors = small()
    tensors["indices"][0], tensors["ranges"][0] = -1, torch.tensor([[90, 95], [0, 0]])
    tensors["q"][0] = torch.nan
    q, kv = tensors["q"].requires_grad_(), tensors["kv"].requires_grad_()
    out = sparse_attention(**tensors, backend=backend)
    dq, dkv = torch.autograd.grad(out, (q, kv), torch.ones_like(out))
    assert out[0].isnan().all() and out[1:].isfinite().all() and dq[1:].isfinite().all()
    assert dkv.isnan().any(1).nonzero().flatten().tolist() == [90, 91, 92, 93, 94]


@needs_triton
@pytest.mark.parametrize("count", [2, 7])
def test_split_rows_count_the_sink_once(splits, count):
    splits(count)
    tensors = small(3, 200, 150)
    tensors["indices"][1], tensors["ranges"][1] = -1, 0
    tensors["sinks"][:3] = torch.tensor([torch.inf, -torch.inf, 5])
    check(tensors, "triton", gradients=False)


@needs_triton
def test_a_decode_step(monkeypatch):
    monkeypatch.undo()  # the launcher chooses the splits
    check(attention_inputs(1, 999, 64, 512, 640, torch.bfloat16), "triton", gradients=False)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("heads", "dim", "dtype"),
    [(64, 512, torch.bfloat16), (128, 576, torch.bfloat16), (40, 576, torch.float16)],
    ids=str,
)
def test_many_tokens_of_every_size(heads, dim, dtype):
    """Each persistent program takes several jobs, of no, one and many tiles."""
    tensors = attention_inputs(600, 900, heads, dim, 0, dtype)
    tensors["ranges"][::3, 0, 1] += integers(0, 400, 200)
    tensors["ranges"][1::7] = 0
    check(tensors, "triton", v_dim=512)
    tensors["indices"] = integers(-200, 900, 600, 200).clamp(min=-1)
    tensors["kv"][0] = torch.nan
    tensors["indices"][tensors["indices"] == 0] = 900
    check(tensors | {"ranges": tensors["ranges"].clamp(min=1)}, "triton", v_dim=512)


@pytest.mark.gpu
def test_peaks_that_keep_rising():
    """Hopper's kernel rescales a head's sums only after a large rise."""
    q, kv = randn(3, 64, 576, dtype=torch.float16), randn(1500, 576, dtype=torch.float16)
    q[..., -1] = torch.linspace(0, 12, 64, device=DEVICE)
    kv[:, -1] = torch.linspace(-150, 150, 1500, device=DEVICE)
    indices = torch.arange(1500, device=DEVICE).expand(3, -1)
    check({"q": q, "kv": kv, "indices": indices}, "triton", v_dim=512, gradients=False)


@pytest.mark.gpu
def test_gradients_through_a_small_workspace(monkeypatch):
    monkeypatch.setattr(
        "mixkern.ops.sparse_attention.kernels.hopper_backward.WORKSPACE_BYTES", 1 << 18
    )
    tensors = attention_inputs(11, 200, 128, 512, 130, torch.float16) | {"ranges": None}
    tensors["indices"][1], tensors["sinks"][:2] = -1, torch.tensor([torch.inf, -torch.inf])
    check(tensors, "triton")


@pytest.mark.gpu
@pytest.mark.parametrize("count", [1, 4])
def test_a_repeated_call_is_planned(splits, count):
    splits(count)
    inputs = partial(attention_inputs, 2, 200, 64, 512, 300, torch.bfloat16)
    check_plan(sparse_attention, inputs, gradients=False, return_lse=True)


@needs_triton
def test_deepseek_shape_with_unaligned_rows():
    tensors = attention_inputs(2, 70, 64, 576, 70, torch.bfloat16)
    check(tensors | {"kv": misaligned(tensors["kv"])}, "triton", v_dim=512, gradients=False)


@backends
@pytest.mark.parametrize(
    ("heads", "dim", "v_dim", "blocks", "dtype"),
    [(64, 576, 512, 9, torch.bfloat16), (4, 24, 24, 2, torch.float16)],
    ids=str,
)
def test_fp8_rows(backend, heads, dim, v_dim, blocks, dtype):
    tensors = attention_inputs(2, 70, heads, dim, 40, dtype)
    runs = tensors.pop("kv").float().unflatten(1, (blocks, -1)) * randn(70, blocks, 1).div(4).exp()
    kv_scale = transposed(runs.abs().amax(-1) / 448)
    kv = (runs / kv_scale[..., None]).to(torch.float8_e4m3fn)
    values = (kv.double() * kv_scale[..., None]).flatten(1)

    def attend(q, backend, **rest):
        rows = {"kv": kv.flatten(1), "kv_scale": kv_scale}
        rows = {"kv": values} if backend == "reference" else rows
        return sparse_attention(q, **rows, **rest, v_dim=v_dim, backend=backend)

    check_against_reference(attend, tensors, backend)
    check_against_reference(attend, tensors, backend, gradients=False, return_target=True)
    exact = tensors | {"q": tensors["q"].double(), "v_dim": v_dim, "backend": "reference"}
    defined = sparse_attention(kv=kv.flatten(1), kv_scale=kv_scale, **exact)
    torch.testing.assert_close(defined, sparse_attention(kv=values, **exact))


@backends
@pytest.mark.parametrize(("size", "count"), [(1.0, 1), (1e-12, 1), (1e9, 3)], ids=str)
def test_scaled_fp8_rows_under_logits_of_deviation_forty(backend, splits, size, count):
    if backend == "triton":
        splits(count)
    tensors = attention_inputs(1, 70, 64, 576, 70, torch.bfloat16)
    runs = tensors.pop("kv").float().unflatten(1, (9, -1)) * size
    kv_scale = runs.abs().amax(-1) / 448
    kv = (runs / kv_scale[..., None]).to(torch.float8_e4m3fn).flatten(1)
    kv_scale[0], tensors["ranges"] = torch.nan, tensors["ranges"].clamp(min=1)
    tensors["indices"][tensors["indices"] == 0] = -1
    tensors["q"] *= 40 / size
    attend = partial(sparse_attention, kv=kv, kv_scale=kv_scale, v_dim=512)
    check_against_reference(attend, tensors, backend, gradients=False, return_target=True)
    if size == 1:
        check_against_reference(attend, tensors, backend)


@backends
@pytest.mark.parametrize(
    ("heads", "dim", "dtype"), [(4, 32, torch.float16), (70, 192, torch.bfloat16)], ids=str
)
def test_target(backend, heads, dim, dtype):
    tensors = attention_inputs(3, 100, heads, dim, 300, dtype)
    tensors["indices"][1], tensors["ranges"][1], tensors["sinks"][0] = -1, 0, -torch.inf
    *_, target = check(tensors, backend, v_dim=min(dim, 128), gradients=False, return_target=True)
    assert (target.shape, target.dtype) == ((3, 300), torch.float32)


@pytest.mark.parametrize("backend", [*BACKENDS, "reference"])
def test_target_without_a_sink_sums_to_the_heads(backend):
    tensors = small() | {"ranges": None, "sinks": None}
    tensors["q"].requires_grad_()
    _, target = sparse_attention(**tensors, return_target=True, backend=backend)
    assert not target.requires_grad
    torch.testing.assert_close(target.sum(1).cpu(), torch.full((3,), 4.0))
