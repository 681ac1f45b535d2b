import inspect
import math
from functools import partial

import pytest
import torch
import torch.nn.functional as F

import mixkern
from mixkern.compat import mamba_ssm as compat
from tests.ops.recurrent.cases import EVERY_OPTION, SOFT, cut, offsets, run_ids, scan_inputs
from tests.support import DEVICE, assert_accurate, randn

# As in mamba-ssm 2.3.2, with the `state_dtype` of its main branch, and causal-conv1d 1.7.0.
SIGNATURES = {
    "mamba_chunk_scan_combined": "x dt A B C chunk_size D=None z=None dt_bias=None "
    "initial_states=None seq_idx=None cu_seqlens=None dt_softplus=False dt_limit=(0.0, inf) "
    "return_final_states=False return_varlen_states=False state_dtype=None",
    "mamba_split_conv1d_scan_combined": "zxbcdt conv1d_weight conv1d_bias dt_bias A D chunk_size "
    "initial_states=None seq_idx=None dt_limit=(0.0, inf) return_final_states=False "
    "activation=silu rmsnorm_weight=None rmsnorm_eps=1e-06 outproj_weight=None "
    "outproj_bias=None headdim=None ngroups=1 norm_before_gate=True state_dtype=None",
    "selective_state_update": "state x dt A B C D=None z=None dt_bias=None dt_softplus=False "
    "state_batch_indices=None",
    "rmsnorm_fn": "x weight bias z=None eps=1e-06 group_size=None norm_before_gate=True",
    "RMSNorm": "hidden_size eps=1e-05 group_size=None norm_before_gate=True device=None dtype=None",
    "causal_conv1d_fn": "x weight bias=None seq_idx=None initial_states=None "
    "return_final_states=False final_states_out=None activation=None",
    "causal_conv1d_update": "x conv_state weight bias=None activation=None cache_seqlens=None "
    "conv_state_indices=None",
    "causal_conv1d_varlen_states": "x cu_seqlens state_len",
}
EXACT = {"return_final_states": True, "backend": "reference"}


def close(out, expected):
    assert_accurate(out, expected, torch.float32)


def convolved(x, weight, bias):
    """PyTorch's own convolution, channels first, in float64."""
    padded = F.pad(x.double(), (weight.shape[1] - 1, 0))
    return F.silu(F.conv1d(padded, weight.double()[:, None], bias.double(), groups=len(weight)))


@pytest.mark.parametrize("name", compat.__all__)
def test_signature(name):
    parameters = inspect.signature(getattr(compat, name)).parameters.values()
    listed = [p.name if p.default is p.empty else f"{p.name}={p.default}" for p in parameters]
    assert " ".join(listed) == SIGNATURES[name]


def test_scan_returns_what_its_flags_ask_for():
    inputs = scan_inputs(b=1, extras=EVERY_OPTION) | SOFT
    packed = {"seq_idx": run_ids((30, 40)), "cu_seqlens": offsets(30, 40)}
    first = mixkern.ssd(**cut(inputs, slice(30)), **EXACT)
    second = mixkern.ssd(**cut(inputs, slice(30, 70)) | {"initial_states": None}, **EXACT)
    y, each = torch.cat([first[0], second[0]], 1), torch.cat([first[1], second[1]])
    for final, varlen, expected in (
        (True, True, (y, second[1], each)),
        (True, False, (y, second[1])),
        (False, True, (y, each)),
    ):
        flags = {"return_final_states": final, "return_varlen_states": varlen}
        results = compat.mamba_chunk_scan_combined(**inputs, chunk_size=256, **packed, **flags)
        for out, want in zip(results, expected, strict=True):
            close(out, want)
    close(compat.mamba_chunk_scan_combined(**inputs, chunk_size=8, **packed), y)
    with pytest.raises(ValueError, match="cu_seqlens is None"):
        compat.mamba_chunk_scan_combined(**inputs, chunk_size=8, return_varlen_states=True)


@pytest.mark.parametrize("copied", [False, True])
def test_state_update_takes_expanded_arguments_and_does_not_clamp(copied):
    inputs = scan_inputs(T=1, extras=EVERY_OPTION)
    y, final = mixkern.ssd(**inputs, dt_limit=(-math.inf, math.inf), **EXACT)
    token, (b, H, P, N) = cut(inputs, 0), final.shape
    shapes = {"dt": (b, H, P), "A": (H, P, N), "D": (H, P), "dt_bias": (H, P)}
    for name, shape in shapes.items():
        wide = token[name][(..., *[None] * (len(shape) - token[name].ndim))].expand(shape)
        token[name] = wide.contiguous() if copied else wide
    state = token.pop("initial_states")
    close(compat.selective_state_update(state, **token), y[:, 0])
    close(state, final)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_float32_projections_beside_16_bit_inputs(dtype):
    inputs = scan_inputs(T=1, extras=EVERY_OPTION) | SOFT
    inputs |= {name: inputs[name].to(dtype) for name in ("x", "z", "dt")}
    y, final = mixkern.ssd(**inputs | {k: inputs[k].double() for k in "xzBC"}, **EXACT)
    scanned = compat.mamba_chunk_scan_combined(**inputs, chunk_size=8)
    token, (b, H, P, N) = cut(inputs, 0), final.shape
    token |= {
        "dt": token["dt"][..., None].expand(b, H, P),
        "A": token["A"][:, None, None].expand(H, P, N),
        "dt_bias": token["dt_bias"][:, None].expand(H, P),
        "D": token["D"].view(H, -1).expand(H, P),
    }
    state = token.pop("initial_states")
    for out in scanned[:, 0], compat.selective_state_update(state, **token):
        assert out.dtype == dtype
        assert_accurate(out, y[:, 0], dtype)
    close(state, final)  # B was not rounded
    with pytest.raises(TypeError, match=r"have dtypes .*int32"):
        compat.selective_state_update(state, **token | {"B": token["B"].int()})


def test_state_dtype():
    inputs = scan_inputs(b=1, dtype=torch.bfloat16) | SOFT | {"cu_seqlens": offsets(30, 40)}
    _, want = mixkern.ssd(**inputs, **EXACT)
    scan = partial(compat.mamba_chunk_scan_combined, **inputs, chunk_size=8)
    for asked, dtype in (None, torch.bfloat16), (torch.float32, torch.float32):
        _, states = scan(return_varlen_states=True, state_dtype=asked)
        assert states.dtype == dtype
        assert_accurate(states, want, torch.bfloat16)
    with pytest.raises(TypeError, match=r"state_dtype is torch\.int8"):
        scan(state_dtype=torch.int8)


def test_state_update_without_a_head_axis():
    inputs = scan_inputs(T=1, H=1, G=1, extras=["initial_states"])
    y, final = mixkern.ssd(**inputs, **SOFT, **EXACT)
    state, (x, dt, B, C) = (
        inputs["initial_states"][:, 0],
        (inputs[k][:, 0, 0] for k in ("x", "dt", "B", "C")),
    )
    A = inputs["A"].expand(state.shape[1:])
    close(
        compat.selective_state_update(state, x, dt[:, None].expand_as(x), A, B, C, **SOFT),
        y[:, 0, 0],
    )
    close(state, final[:, 0])


def test_mamba_1_is_refused():
    state, x, B = randn(2, 8, 4), randn(2, 8), randn(2, 4)
    before = state.clone()
    with pytest.raises(ValueError, match="A varies within a head, as in Mamba-1"):
        compat.selective_state_update(state, x, x[:, :1].expand(2, 8), -randn(8, 4).abs(), B, B)
    assert torch.equal(state, before)


@pytest.mark.parametrize("before", [False, True])
def test_norm_with_a_bias(before):
    x, z, weight, bias = randn(3, 32), randn(3, 32), randn(32), randn(32)
    gate = F.silu(z.double())
    normed = F.rms_norm((x.double() * (1 if before else gate)).view(3, 2, 16), [16], eps=1e-6)
    expected = (normed.view(3, 32) * weight + bias) * (gate if before else 1)
    close(compat.rmsnorm_fn(x, weight, bias, z, group_size=16, norm_before_gate=before), expected)


def test_norm_module_has_the_same_checkpoint_keys():
    norm, x, z = compat.RMSNorm(32, device=DEVICE), randn(3, 32), randn(3, 32)
    assert list(norm.state_dict()) == ["weight"] and norm.bias is None
    close(norm(x, z), F.rms_norm(x.double(), [32], eps=1e-5) * F.silu(z.double()))


def test_convolution_is_channels_first():
    x, weight, bias, out = randn(2, 16, 12), randn(16, 4), randn(16), randn(2, 16, 3)
    y, final = compat.causal_conv1d_fn(
        x[..., 3:], weight, bias, None, x[..., :3], True, out, activation="swish"
    )
    close(y, convolved(x, weight, bias)[..., 3:])
    assert final is out and torch.equal(out, x[..., -3:])


def test_convolution_gives_zeros_for_negative_sequence_ids():
    x, weight, bias = randn(1, 16, 12), randn(16, 4), randn(16)
    y = compat.causal_conv1d_fn(x, weight, bias, run_ids((5, 7)) - 1, activation="silu")
    close(y, F.pad(convolved(x[..., 5:], weight, bias), (5, 0)))


@pytest.mark.parametrize("held", [3, 4, 20])
@pytest.mark.parametrize("tokens", [None, 1, 5])
@pytest.mark.parametrize("circular", [False, True])
def test_update_keeps_a_state_of_any_width(held, tokens, circular):
    count, weight, bias = tokens or 1, randn(16, 4), randn(16)
    history, pool = randn(2, 16, held + count), randn(4, 16, held)
    history[..., : held - 3][..., :1] = math.inf  # out of the filter's reach
    seen = 7 if circular else 0
    pool[2] = history[0, :, :held].roll(seen, -1)
    expected = pool.clone()
    expected[2] = history[0, :, count:].roll(seen + count if circular else 0, -1)
    y = compat.causal_conv1d_update(
        history[..., held:] if tokens else history[..., held],
        *(pool, weight, bias, "silu"),
        cache_seqlens=torch.full((2,), seen, dtype=torch.int32, device=DEVICE)
        if circular
        else None,
        conv_state_indices=torch.tensor([2, -1], dtype=torch.int32, device=DEVICE),
    )
    want = convolved(history, weight, bias)[..., held:]
    want[1] = 0
    close(y, want if tokens else want[..., 0])
    assert torch.equal(pool, expected)


def test_autocast_leaves_the_dtypes():
    x, weight, inputs = randn(2, 16, 5), randn(16, 4), scan_inputs()
    with torch.autocast(DEVICE, torch.bfloat16):
        results = [
            compat.causal_conv1d_fn(x, weight),
            compat.causal_conv1d_update(x[..., 0], randn(2, 16, 4), weight),
            compat.mamba_chunk_scan_combined(**inputs, chunk_size=8),
            compat.rmsnorm_fn(x, randn(5), None),
        ]
    assert {y.dtype for y in results} == {torch.float32}


def test_varlen_states_pad_short_sequences_with_zeros():
    x = randn(8, 16)
    states = compat.causal_conv1d_varlen_states(x, offsets(2, 0, 6), 4)
    expected = [F.pad(x[:2].T, (2, 0)), torch.zeros_like(x[:4].T), x[4:].T]
    assert torch.equal(states, torch.stack(expected))


@pytest.mark.parametrize("normed", [False, True])
def test_whole_mixer(normed):
    H, P, G, N, mlp = 4, 16, 2, 32, 8
    sizes = [mlp, mlp, H * P, H * P + 2 * G * N, H]
    zxbcdt, weight, bias = randn(2, 70, sum(sizes)), randn(sizes[3], 4), randn(sizes[3])
    A, D, dt_bias, gain, projection = -randn(H).abs(), randn(H), randn(H), randn(64), randn(5, 72)
    y, final = compat.mamba_split_conv1d_scan_combined(
        *(zxbcdt, weight, bias, dt_bias, A, D, 256),
        return_final_states=True,
        rmsnorm_weight=gain if normed else None,
        outproj_weight=projection,
        headdim=P,
        ngroups=G,
        state_dtype=torch.float32,
    )
    gate, up, z, xBC, dt = zxbcdt.double().split(sizes, -1)
    x, B, C = convolved(xBC.mT, weight, bias).mT.split([H * P, G * N, G * N], -1)
    x, B, C = x.unflatten(2, (H, P)), B.unflatten(2, (G, N)), C.unflatten(2, (G, N))
    want, state = mixkern.ssd(x, dt, A, B, C, D=D, dt_bias=dt_bias, **SOFT, **EXACT)
    want = want.reshape(2, 70, G, -1)
    want = F.rms_norm(want, [32], eps=1e-6).flatten(2) * gain if normed else want.flatten(2)
    close(y, torch.cat([F.silu(gate) * up, want * F.silu(z)], -1) @ projection.double().T)
    close(final, state)
