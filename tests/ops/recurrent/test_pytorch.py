"""Autocast, torch.compile, streams and devices, and the errors for bad arguments."""

from functools import partial

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import mixkern
from tests.ops.recurrent.cases import CONVOLUTION, LAYERS, SCAN, cut, offsets, run_ids
from tests.support import DEVICE, assert_accurate, check_against_reference, check_plan, randn

every_layer = pytest.mark.parametrize("layer", LAYERS)


@every_layer
def test_autocast_narrows_only_the_main_inputs(layer):
    inputs = layer.inputs()
    x = inputs["x"].requires_grad_()
    with torch.autocast(DEVICE, torch.bfloat16):
        y = layer.call(**inputs)
    narrow = {
        k: v.bfloat16() if k in ("x", "B", "C", "z", "q", "k") else v for k, v in inputs.items()
    }
    assert torch.equal(y, layer.call(**narrow))
    assert torch.autograd.grad(y, x, torch.randn_like(y))[0].dtype == torch.float32


@pytest.mark.compiles
@pytest.mark.parametrize("compiler", ["aot_eager", pytest.param("inductor", marks=pytest.mark.gpu)])
@pytest.mark.op("ssd", "conv", "norm")
def test_a_mixer_trains_compiled_at_any_length(compiler):
    def mixer(scan, conv, gain, cu_seqlens):
        x = CONVOLUTION.call(scan["x"].flatten(2), conv, cu_seqlens=cu_seqlens).view_as(scan["x"])
        y, final = SCAN.call(**scan | {"x": x}, cu_seqlens=cu_seqlens, return_final_states=True)
        return mixkern.gated_rms_norm(y.flatten(2), gain, scan["z"].flatten(2)), final

    compiled = torch.compile(mixer, fullgraph=True, dynamic=True, backend=compiler)
    for T in (21, 70):
        args = (SCAN.inputs(1, T, H=4, sequences=2), randn(64, 4), randn(64), offsets(9, T - 9))
        leaves = [v.requires_grad_() for v in (*args[0].values(), *args[1:3])]
        ours, eager = compiled(*args), mixer(*args)
        seeds = [torch.randn_like(out) for out in eager]
        found = [(*out, *torch.autograd.grad(out, leaves, seeds)) for out in (ours, eager)]
        torch.testing.assert_close(*found)


@every_layer
def test_a_gradient_penalty_raises(layer):
    inputs = layer.inputs()
    x = inputs["x"].requires_grad_()
    total = checkpoint(lambda: layer.call(**inputs), use_reentrant=False).sum()
    (dx,) = torch.autograd.grad(total, x, create_graph=True)
    assert torch.equal(dx, torch.autograd.grad(total, x, retain_graph=True)[0])
    with pytest.raises(RuntimeError, match="second derivatives"):
        torch.autograd.grad(total + dx.square().sum(), x)


@pytest.mark.compiles
@pytest.mark.gpu  # on the CPU, Inductor needs a C++ compiler
@pytest.mark.op("conv")
def test_inductor_steps_the_right_layer_of_a_pool():
    def step(pool, layer):
        return mixkern.causal_conv1d_step(pool[layer], x, weight)

    x, weight, pool = randn(2, 8), randn(8, 4), randn(3, 2, 3, 8)
    compiled, twin = torch.compile(step, fullgraph=True), pool.clone()
    for layer in range(3):
        assert torch.equal(compiled(pool, layer), step(twin, layer))
    assert torch.equal(pool, twin)


@pytest.mark.compiles
@pytest.mark.op("ssd")
def test_one_tensor_in_two_roles_compiles():
    inputs = SCAN.inputs()
    x = inputs["x"].requires_grad_()
    inputs |= {"z": x, "C": inputs["B"]}
    compiled = torch.compile(lambda: SCAN.call(**inputs), fullgraph=True, backend="aot_eager")
    seed = torch.randn_like(x)
    torch.testing.assert_close(
        *(torch.autograd.grad(y, x, seed) for y in (compiled(), SCAN.call(**inputs)))
    )


@pytest.mark.compiles
@every_layer
def test_prefill_and_decode_compiled_update_the_pool(layer):
    def serve(pool, inputs, rows):
        prompt = layer.call(**cut(inputs, slice(-1)), initial_states=pool, state_indices=rows)
        return prompt, layer.step(pool, **cut(inputs, -1), state_indices=rows), pool

    inputs, rows = layer.inputs(2, 9, sequences=3), torch.tensor([2, 0], device=DEVICE)
    pool = inputs.pop("initial_states")
    compiled = torch.compile(serve, fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(compiled(pool.clone(), inputs, rows), serve(pool, inputs, rows))


@every_layer
def test_a_step_between_forward_and_backward_is_noticed(layer):
    inputs = layer.inputs(2, 3)
    inputs["x"].requires_grad_()
    y = layer.call(**inputs)
    layer.step(inputs.pop("initial_states"), **cut(inputs, 0))
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


@pytest.mark.gpu
@every_layer
@pytest.mark.parametrize("packed", [False, True])
def test_repeated_calls_follow_a_plan(layer, packed):
    shape, cuts = ((1, 330), {"cu_seqlens": offsets(3, 300)}) if packed else ((2, 270), {})
    make = partial(layer.inputs, *shape, dtype=torch.bfloat16, sequences=2)
    check_plan(layer.call, make, **cuts, return_final_states=True, bound_16=layer.bound_16)


@pytest.mark.gpu
@every_layer
def test_a_side_stream(layer):
    inputs, stream = layer.inputs(), torch.cuda.Stream()
    expected, x = layer.call(**inputs, backend="reference"), torch.zeros_like(inputs["x"])
    layer.call(**inputs)
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        torch.cuda._sleep(10**8)
        y = layer.call(**inputs | {"x": x.copy_(inputs["x"])})
    stream.synchronize()
    assert_accurate(y, expected, torch.float32)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
@every_layer
def test_a_device_that_is_not_the_current_one(layer):
    check_against_reference(layer.call, {k: v.cuda(1) for k, v in layer.inputs().items()}, "auto")


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"x": [1.0]}, TypeError, "x is of type list"),
        ({"A": None}, TypeError, "A is of type NoneType"),
        ({"x": randn(2, 70, 64)}, ValueError, r"x has shape \(2, 70, 64\); it needs"),
        ({"dt": randn(2, 69, 4)}, ValueError, r"dt has shape .* \(b=2, T=70, H=4\)"),
        ({"A": randn(4, 16)}, ValueError, "A has shape"),
        ({"B": randn(2, 70, 3, 32), "C": randn(2, 70, 3, 32)}, ValueError, "B has 3 groups"),
        ({"C": randn(2, 70, 2, 32).half()}, ValueError, "C has dtype torch.float16"),
        ({"D": randn(4, 15)}, ValueError, "D has shape"),
        ({"initial_states": randn(3, 4, 16, 32)}, ValueError, "initial_states has shape"),
        ({"dt_limit": (1.0, 0.5)}, ValueError, "dt_limit's high end is 0.5"),
        ({"dt_limit": 1.0}, TypeError, "dt_limit is 1.0"),
        ({"dt_softplus": "yes"}, TypeError, "dt_softplus is 'yes'"),
        ({"cu_seqlens": offsets(70)}, ValueError, "x has 2 rows"),
        ({"cu_seqlens": offsets(70), "seq_idx": run_ids([70], [70])}, ValueError, "both given"),
        ({"seq_idx": randn(2, 70)}, TypeError, "seq_idx has dtype"),
        (
            {"state_indices": offsets(1), "initial_states": None},
            ValueError,
            "initial_states is None",
        ),
        ({"state_indices": offsets(1, 1)}, ValueError, "state_indices has shape"),
        ({"backend": "cuda"}, ValueError, "backend is 'cuda'"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
@pytest.mark.op("ssd")
def test_bad_scan_arguments(change, error, message):
    with pytest.raises(error, match=message):
        SCAN.call(**SCAN.inputs(H=4, G=2) | change)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"weight": randn(47, 4)}, r"weight has shape \(47, 4\); it needs \(C=48, W\)"),
        ({"weight": randn(48, 0)}, "at least one tap"),
        ({"bias": randn(4)}, "bias has shape"),
        ({"initial_states": randn(2, 4, 48)}, r"initial_states has shape .*W-1=3"),
        ({"activation": "relu"}, "activation is 'relu'"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
@pytest.mark.op("conv")
def test_bad_convolution_arguments(change, message):
    with pytest.raises(ValueError, match=message):
        CONVOLUTION.call(**CONVOLUTION.inputs() | change)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"weight": randn(47)}, "weight has shape"),
        ({"z": randn(48)}, "z has shape"),
        ({"group_size": 7}, "group_size is 7"),
        ({"group_size": 0}, "group_size is 0"),
        ({"eps": -1.0}, "eps is -1.0"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
@pytest.mark.op("norm")
def test_bad_norm_arguments(change, message):
    with pytest.raises(ValueError, match=message):
        mixkern.gated_rms_norm(**{"x": randn(3, 48), "weight": randn(48)} | change)


@every_layer
def test_a_step_refuses_an_expanded_state(layer):
    token = cut(layer.inputs(2, 1), 0)
    state = token.pop("initial_states")
    with pytest.raises(ValueError, match="state is an expanded view"):
        layer.step(state[:1].expand_as(state), **token)


@pytest.mark.op("conv")
def test_a_row_past_the_length_limit_is_refused_at_once():
    with pytest.raises(ValueError, match="x has rows of 1073741824 tokens"):
        mixkern.causal_conv1d(randn(1, 1, 4).expand(1, 2**30, 4), randn(4, 2))
