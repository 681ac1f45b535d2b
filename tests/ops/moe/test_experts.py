import pytest
import torch

from mixkern import moe_experts
from mixkern._core.accuracy import relative_error
from tests.ops.moe.cases import check_layer, group, layer
from tests.support import (
    BACKENDS,
    DEVICE,
    assert_accurate,
    check_against_reference,
    misaligned,
    needs_triton,
    randn,
    transposed,
)

BF16 = torch.bfloat16
each_backend = pytest.mark.parametrize("backend", BACKENDS)


@each_backend
@pytest.mark.parametrize(
    ("activation", "limit", "dtype"),
    [
        ("swiglu", None, BF16),
        ("swiglu", 1.1, BF16),
        ("silu", 1.1, torch.float32),
        ("gelu", None, torch.float32),
        ("gelu_tanh", 1.1, torch.float32),
        ("gpt_oss", 1.1, BF16),
        ("relu2", None, BF16),
    ],
)
def test_values_and_gradients(backend, activation, limit, dtype):
    tensors = layer(T=20, inner=272 if dtype == BF16 else 48, activation=activation, dtype=dtype)
    check_layer(tensors, backend, activation=activation, limit=limit)


def test_float64():
    check_layer(
        {k: x.double() if x.is_floating_point() else x for k, x in layer().items()}, "torch"
    )


@each_backend
def test_any_strides_and_widths_with_no_bias(backend):
    tensors = layer(T=9, k=5, D=21, inner=37) | {"b_up": None, "b_down": None}
    for name in "expert_ids", "expert_weights", "w_up":
        tensors[name] = transposed(tensors[name])
    for name in "hidden", "w_down":
        tensors[name] = misaligned(tensors[name])
    check_layer(tensors, backend)


@each_backend
@pytest.mark.parametrize(("format", "activation"), [("mxfp4", "gpt_oss"), ("block-2d", "swiglu")])
def test_quantized_experts(backend, format, activation):
    check_layer(layer(T=16, D=160, inner=96), backend, format, activation=activation, limit=1.1)


@needs_triton
def test_routing_more_slots_than_one_pass_takes():
    from mixkern.ops.moe import kernels, portable

    ids = torch.randint(-1, 5, (4500, 2), device=DEVICE)
    assert all(map(torch.equal, kernels.route(ids, 4), portable.route(ids, 4)))


@each_backend
def test_skipped_slots_have_no_effect(backend):
    tensors = layer()
    tensors["expert_ids"][:3] = torch.tensor([[-1, 4], [2**32, -(2**40)], [4, 4]])
    tensors["hidden"][:3] = tensors["expert_weights"][:3] = tensors["w_up"][1] = torch.nan
    out = check_layer(tensors, backend)
    assert out.isfinite().all() and not out[:3].any()


@each_backend
@pytest.mark.parametrize(("T", "k"), [(0, 2), (5, 0)])
def test_empty(backend, T, k):
    tensors = layer(T, k)
    out = check_layer(tensors, backend)
    assert out.shape == (T, 80) and not out.any()


@each_backend
def test_only_the_gradients_asked_for_and_in_the_weights_layout(backend):
    tensors = layer()
    w = tensors["w_down"] = tensors["w_down"].mT.contiguous().mT.requires_grad_()
    grads = [
        torch.autograd.grad(moe_experts(**tensors, backend=name).sum(), w)[0]
        for name in (backend, "reference")
    ]
    assert_accurate(*grads, BF16, gradient=True)
    assert grads[0].stride() == w.stride()


@each_backend
def test_autocast(backend):
    tensors = layer(dtype=torch.float32)
    with torch.autocast(DEVICE, BF16):
        out = moe_experts(**tensors, backend=backend)
    cast = {name: tensors[name].to(BF16) for name in ("hidden", "w_up", "w_down")}
    assert torch.equal(out, moe_experts(**tensors | cast, backend=backend))


@pytest.mark.compiles
@pytest.mark.parametrize("quantized", [False, True])
def test_compiles_whole(quantized):
    tensors = layer(T=16, D=160, inner=96)
    names = ("w_up", "w_down") if quantized else ()
    experts = {name: group(tensors.pop(name), "block-2d") for name in names}
    compiled = torch.compile(moe_experts, fullgraph=True, backend="aot_eager")

    def call(**arguments):
        return (moe_experts if arguments["backend"] == "reference" else compiled)(**arguments)

    check_against_reference(call, tensors, "auto", **experts)


@each_backend
def test_fp8_rounds_as_defined(backend):
    """In float32, where few values lie near enough to a tie to round the other way."""
    tensors = layer(T=24, E=3, D=160, inner=144, dtype=torch.float32)
    leaves = [x.requires_grad_() for x in tensors.values() if x.is_floating_point()]
    seed = randn(24, 160)

    def results(**options):
        out = moe_experts(**tensors, **options)
        return out, *torch.autograd.grad(out, leaves, seed)

    ours, defined = results(fp8=True, backend=backend), results(fp8=True, backend="reference")
    for i in 0, 3:  # the result and w_up's gradient
        assert 0.02 < relative_error(ours[i], results(backend="reference")[i]) < 0.1
    for i, (got, want) in enumerate(zip(ours, defined, strict=True)):
        assert_accurate(got, want, BF16, gradient=i > 0, name=f"result {i}")


@pytest.mark.parametrize("backend", ["torch", "reference"])
@pytest.mark.parametrize("poison", [torch.nan, torch.inf])
def test_fp8_keeps_a_non_finite_weight_to_its_column(backend, poison):
    tensors = layer()
    tensors["w_down"][0, 7, 3] = poison
    out = moe_experts(**tensors, fp8=True, backend=backend)
    assert out[:, 7].isnan().any() and out[:, :7].isfinite().all() and out[:, 8:].isfinite().all()


def test_fp8_loss_follows_bfloat16():
    """Four experts learn to copy four others, from the same start and on the same batches."""

    def experts():
        return [randn(4, 64, 128) * 128**-0.5, randn(4, 128, 32) * 32**-0.5]

    def losses(fp8):
        torch.manual_seed(0)
        teacher, student = experts(), [w.requires_grad_() for w in experts()]
        router, basis = randn(128, 4) / 8, randn(8, 128) / 3
        optimizer, curve = torch.optim.Adam(student, 3e-3), []
        for _ in range(100):
            x = randn(128, 8) @ basis
            weights, ids = (x @ router).softmax(1).topk(2)
            with torch.autocast(DEVICE, BF16):
                out = moe_experts(x, ids, weights, *student, fp8=fp8)
                loss = (out.float() - moe_experts(x, ids, weights, *teacher)).square().mean()
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            curve.append(loss.item())
        return torch.tensor(curve).view(-1, 10).mean(1)

    narrow, wide = losses(True), losses(False)
    assert wide[-1] < wide[0] / 3
    assert not torch.equal(narrow, wide)
    assert (narrow / wide - 1).abs().max() < 0.05


@pytest.mark.compiles
def test_compiles_with_tied_weights():
    tensors = layer(D=48, activation="relu2")
    del tensors["w_down"], tensors["b_down"]

    def tied(w_up, b_up, **rest):
        return moe_experts(**rest, w_up=w_up, w_down=w_up, b_up=b_up, b_down=b_up)

    compiled = torch.compile(tied, fullgraph=True, backend="aot_eager")

    def call(**arguments):
        return (tied if arguments["backend"] == "reference" else compiled)(**arguments)

    check_against_reference(call, tensors, "torch", activation="relu2")


@needs_triton
@pytest.mark.parametrize(("slots", "experts"), [(2048, 5), (2500, 63)])
def test_sorting_in_runs_gives_the_same_routes(slots, experts, monkeypatch):
    from mixkern.ops.moe import kernels, portable

    monkeypatch.setattr(kernels.configs, "MANY_SLOTS", 0)
    ids = torch.randint(-1, experts + 1, (slots // 4, 4)).to(DEVICE)
    for got, want in zip(kernels.route(ids, experts), portable.route(ids, experts), strict=True):
        assert torch.equal(got, want)


@pytest.mark.parametrize("backend", BACKENDS)
def test_gradients_without_biases(backend):
    check_layer(layer() | {"b_up": None, "b_down": None}, backend)
