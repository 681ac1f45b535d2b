"""What only a GPU shows: the Gluon kernels, graphs, streams, plans and large offsets."""

from unittest import mock

import pytest
import torch

from mixkern import GroupedTensor, grouped_matmul, moe_experts
from mixkern._core.cache import forget
from tests.ops.moe.cases import check, check_layer, counts, group, layer, product, quantizer, uneven
from tests.support import assert_accurate, check_plan, randn, replayed

BF16 = torch.bfloat16
SIZES = (5, 0, 130, 0, 64, 2300, 65)  # the largest takes more than one band of tiles
pytestmark = pytest.mark.gpu


@pytest.fixture
def hopper(monkeypatch):
    """Small calls reach the Gluon product, on few programs, which then take many tiles each."""
    from mixkern._device import gpu
    from mixkern.ops.moe.kernels import configs, hopper_product

    if torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("needs a Hopper GPU")
    describe = gpu._describe
    monkeypatch.setattr(gpu, "_describe", lambda i: describe(i)._replace(multiprocessors=5))
    monkeypatch.setattr(configs, "HOPPER_WORK", 0)
    forget()
    with mock.patch.object(hopper_product, "multiply", wraps=hopper_product.multiply) as launch:
        yield
    forget()
    assert launch.called


@pytest.mark.parametrize(("N", "K"), [(48, 80), (528, 400)])
def test_hopper_product(hopper, N, K):
    check(product(SIZES, N, K, spare=200), "triton")


def test_hopper_float16(hopper):
    check(product(SIZES, 528, 400, dtype=torch.float16), "triton", gradients=False)


def test_hopper_keeps_nan_in_its_group_and_gives_exact_zeros(hopper):
    tensors = product(SIZES, 528, 400)
    tensors["x"][5:135] = tensors["w"][2] = torch.nan
    check(tensors, "triton")
    w = tensors["w"].requires_grad_()
    (dw,) = torch.autograd.grad(grouped_matmul(**tensors).sum(), w)
    assert not dw[1].any() and not dw[3].any()


@pytest.mark.parametrize("formats", [("block-1d", "block-2d"), ("delayed", "current-e5m2")])
def test_hopper_fp8(hopper, formats):
    tensors = product(SIZES, 528, 400)
    x, w = uneven(*tensors.pop("x").shape), uneven(*tensors.pop("w").shape)
    x = GroupedTensor.from_rows(x, tensors["group_sizes"], quantizer(formats[0]))
    operands = x, group(w, formats[1])
    expected = grouped_matmul(*operands, **tensors, backend="reference")
    assert_accurate(grouped_matmul(*operands, **tensors), expected, BF16)


@pytest.mark.parametrize(
    ("activation", "limit", "by_columns"),
    [
        ("swiglu", 1.1, False),
        ("swiglu", None, True),
        ("gelu", None, False),
        ("gelu_tanh", 1.1, False),
        ("gpt_oss", 1.1, True),
        ("relu2", None, False),
    ],
)
def test_hopper_layer(hopper, activation, limit, by_columns):
    tensors = layer(T=700, D=400, inner=272, activation=activation)
    for name in ("w_up", "w_down") if by_columns else ():
        tensors[name] = tensors[name].mT.contiguous().mT
    check_layer(tensors, "triton", activation=activation, limit=limit)


@pytest.mark.parametrize("by_columns", [False, True])
def test_hopper_layer_gathers_in_both_passes(hopper, by_columns):
    """A token that no expert takes is never read."""
    tensors = layer(T=5000, D=400, inner=272) | {"b_up": None, "b_down": None}
    for name in ("w_up", "w_down") if by_columns else ():
        tensors[name] = tensors[name].mT.contiguous().mT
    tensors["expert_ids"][0], tensors["hidden"][0] = -1, torch.nan
    check_layer(tensors, "triton")


def test_sorting_more_runs_than_one_step_sums():
    from mixkern.ops.moe import kernels, portable

    ids = torch.randint(-1, 513, (40_000, 8), device="cuda")
    for got, want in zip(kernels.route(ids, 512), portable.route(ids, 512), strict=True):
        assert torch.equal(got, want)


@pytest.mark.parametrize("activation", ["swiglu", "gelu_tanh", "gpt_oss"])
def test_hopper_fp8_layer(hopper, activation):
    """The backends round the same values, but for a few that lie next to a tie."""
    tensors = layer(T=700, D=400, inner=384)
    leaves = [x.requires_grad_() for x in tensors.values() if x.is_floating_point()]
    seed = randn(700, 400, dtype=BF16)

    def results(backend):
        out = moe_experts(**tensors, activation=activation, fp8=True, backend=backend)
        return out, *torch.autograd.grad(out, leaves, seed)

    for i, (got, want) in enumerate(zip(results("triton"), results("torch"), strict=True)):
        assert_accurate(got, want, BF16, gradient=i > 0, name=f"result {i}")


@pytest.mark.parametrize(
    ("format", "activation", "T"),
    [
        ("nvfp4", "swiglu", 16),
        ("mxfp4", "gelu", 16),
        ("mxfp4", "gpt_oss", 300),
        ("mxfp4", "relu2", 16),
    ],
)
def test_fp4_layer(format, activation, T):
    tensors = layer(T, D=1312, inner=96, activation=activation)
    check_layer(tensors, "triton", format, activation=activation)


def test_a_graph_replays_with_other_sizes():
    tensors = product((64, 64), spare=0)
    replay = replayed(lambda: grouped_matmul(**tensors))
    tensors["group_sizes"].copy_(counts(0, 128))
    assert_accurate(replay(), grouped_matmul(**tensors, backend="reference"), BF16)


def test_a_graph_replays_with_other_routes():
    tensors = layer(T=16, D=160, inner=96)
    tensors |= {name: group(tensors[name], "mxfp4") for name in ("w_up", "w_down")}
    replay = replayed(lambda: moe_experts(**tensors, activation="gpt_oss"))
    tensors["expert_ids"].random_(4)
    expected = moe_experts(**tensors, activation="gpt_oss", backend="reference")
    assert_accurate(replay(), expected, BF16)


def test_plans():
    check_plan(grouped_matmul, lambda: product((5, 0, 130, 0)), gradients=False)
    check_plan(moe_experts, layer, gradients=False)


def test_training_on_plans():
    for _ in range(3):
        check_layer(layer(), "triton")


def test_a_side_stream_on_the_last_device():
    device = torch.device("cuda", torch.cuda.device_count() - 1)
    tensors = {name: x.to(device) for name, x in product((5, 0, 130, 0)).items()}
    torch.cuda.synchronize(device)
    with torch.cuda.stream(torch.cuda.Stream(device)), torch.cuda.device(0):
        check(tensors, "triton")


@pytest.mark.parametrize("N", [16, 8])  # on Hopper, the Gluon kernels and the Triton ones
def test_rows_past_two_to_the_31(N):
    x = torch.zeros(524_289, 4096, dtype=BF16, device="cuda")
    x[-70:] = randn(70, 4096)
    w, seed = randn(2, N, 4096, dtype=BF16), randn(70, N, dtype=BF16)

    def tail(x, w, backend):
        leaves = [x.requires_grad_(), w.requires_grad_()]
        out = grouped_matmul(*leaves, counts(len(x) - 70, 70), backend=backend)[-70:]
        dx, dw = torch.autograd.grad(out, leaves, seed.to(out.dtype))
        return out, dx[-70:], dw

    expected = tail(x[-70:].double(), w.double(), "reference")
    for got, want in zip(tail(x, w, "triton"), expected, strict=True):
        assert_accurate(got, want, BF16)
