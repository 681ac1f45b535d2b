"""The adapter for Mamba-2 mixers, which are alike in all architectures but for small things."""

import itertools
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import Cache

from mixkern._core.backends import LIMITS
from mixkern.hf.adapters.adapter import Adapter
from mixkern.hf.inputs.batch import Batch
from mixkern.hf.refusals import refuse, refuse_unread
from mixkern.ops.conv import causal_conv1d, causal_conv1d_step
from mixkern.ops.norm import gated_rms_norm
from mixkern.ops.ssd import ssd, ssd_step


def mix(
    mixer: Any,
    hidden_states: Tensor,
    cache: Cache | None = None,
    attention_mask: None = None,
    cache_params: Cache | None = None,  # the cache's name before transformers 5.24
    mixkern_batch: Batch | None = None,
    **_: Any,
) -> Tensor:
    hidden, cache = hidden_states, cache_params if cache is None else cache
    if (batch := mixkern_batch) is None:
        refuse_unread()
    if hasattr(mixer.conv1d, "base_layer"):
        refuse("a PEFT adapter on a mixer's conv1d; list it in modules_to_save to train it")
    if hasattr(mixer, "mup_vector"):
        projected = mixer.in_proj(hidden * mixer.ssm_in_multiplier) * mixer.mup_vector
    else:
        projected = mixer.in_proj(hidden)
    z, xBC, dt = projected.split([mixer.intermediate_size, mixer.conv_dim, mixer.num_heads], -1)

    past = None if cache is None else cache.layers[mixer.layer_idx]
    if past is not None and not past.has_previous_state[0]:
        past = None
    is_step = past is not None and hidden.shape[1] == 1 and not past.record_past
    if is_step and batch.real is None and not torch.is_grad_enabled():
        y = _step(mixer, xBC, dt, past)
    else:
        real = None if batch.real is None else batch.real.to(xBC.device)
        seq_idx = None if batch.documents is None else batch.documents.first.to(xBC.device)
        state = None if past is None else past.recurrent_states[0].clone()
        xBC = _convolve(mixer, xBC, real, batch.slots is not None, seq_idx, cache)
        y = _scan(mixer, xBC, dt, real, seq_idx, state, cache).flatten(2)
    y = mixer.norm(y, z) if getattr(mixer, "mamba_rms_norm", True) else y * F.silu(z)
    return mixer.out_proj(y.to(hidden.dtype))


def convolve(conv: Any, x: Tensor, step: Tensor | None = None, **options: Any) -> Tensor:
    """x is (B, C, T), as for the stock module. `step` is the state for one step of decoding."""
    if not options:  # a call from outside the mixer
        return nn.Conv1d.forward(conv, x)
    if step is None:
        return causal_conv1d(x.mT, conv.weight[:, 0], conv.bias, **options).mT
    return causal_conv1d_step(step, x[..., 0], conv.weight[:, 0], conv.bias, **options)[..., None]


def normalize(norm: Any, hidden_states: Tensor, gate: Tensor | None = None) -> Tensor:
    return gated_rms_norm(
        hidden_states,
        norm.weight,
        gate,
        eps=norm.variance_epsilon,
        group_size=getattr(norm, "group_size", len(norm.weight) // getattr(norm, "n_groups", 1)),
        norm_before_gate=getattr(norm, "norm_before_gate", False),
    )


def _step(mixer: Any, xBC: Tensor, dt: Tensor, past: Any) -> Tensor:
    # The cache holds W inputs, (B, C, W), of which nothing ever reads the oldest.
    xBC = _activated(mixer, xBC, step=past.conv_states[0][..., 1:].mT)
    if hasattr(past, "increase_count"):  # from transformers 5.25
        past.increase_count(0)
    arguments = _scan_arguments(mixer, xBC[:, 0], dt[:, 0])
    return ssd_step(past.recurrent_states[0], **arguments).view(len(xBC), 1, -1)


def _convolve(
    mixer: Any,
    xBC: Tensor,
    real: Tensor | None,
    holes: bool,
    seq_idx: Tensor | None,
    cache: Cache | None,
) -> Tensor:
    """Skips masked tokens, and gives zeros for them."""
    length, width = xBC.shape[1], mixer.conv_kernel_size
    if real is not None:
        xBC = xBC.masked_fill(~real[..., None], 0)
    seen = xBC
    if cache is not None:
        seen = cache.update_conv_state(xBC.mT, mixer.layer_idx, conv_kernel_size=width).mT
    earlier = seen.shape[1] - length
    if real is None or not (holes or cache is not None):
        initial = F.pad(seen[:, :earlier], (0, 0, width - 1 - earlier, 0)) if earlier else None
        xBC = _activated(mixer, xBC, initial_states=initial, seq_idx=seq_idx)
        return xBC if real is None else xBC.masked_fill(~real[..., None], 0)

    # Masked tokens move to the front, where zeros are what a sequence starts from anyway.
    order = F.pad(real, (earlier, 0), value=True).byte().argsort(dim=1, stable=True)
    rows = torch.arange(len(order), device=order.device)[:, None]
    seen = seen[rows, order]
    if seq_idx is not None:
        seq_idx = F.pad(seq_idx, (earlier, 0)).gather(1, order)
    if cache is not None:
        layer = cache.layers[mixer.layer_idx]
        if layer.record_past:
            layer.conv_states[0] = seen.mT
        else:
            layer.conv_states[0].copy_(seen[:, -width:].mT)
    xBC = _activated(mixer, seen, seq_idx=seq_idx)[rows, order.argsort(1)[:, earlier:]]
    return xBC.masked_fill(~real[..., None], 0)


def _scan(
    mixer: Any,
    xBC: Tensor,
    dt: Tensor,
    real: Tensor | None,
    seq_idx: Tensor | None,
    state: Tensor | None,
    cache: Cache | None,
) -> Tensor:
    arguments = _scan_arguments(mixer, xBC, dt)
    if real is not None:
        # A step of 0 leaves the state as it is, and the kernel's own clamp would undo it.
        limits, bias = arguments.pop("dt_limit"), arguments.pop("dt_bias")
        step = F.softplus(dt + bias.to(arguments["A"].dtype)).clamp(*limits)
        arguments |= {"dt": step.masked_fill(~real[..., None], 0), "dt_softplus": False}
    if cache is None:
        return ssd(**arguments, seq_idx=seq_idx)
    # Assisted generation asks for the states after each of the last tokens, to roll back to.
    layer, length = cache.layers[mixer.layer_idx], xBC.shape[1]
    kept = getattr(layer, "recurrent_states_to_keep", 0) if layer.record_past else 0
    if not kept:
        y, state = ssd(**arguments, seq_idx=seq_idx, initial_states=state, return_final_states=True)
        cache.update_recurrent_state(state, mixer.layer_idx)
        return y
    outputs, states = [], []
    for start, end in itertools.pairwise([0, *range(max(length - kept, 1), length), length]):
        piece = {name: arguments[name][:, start:end] for name in ("x", "dt", "B", "C")}
        y, state = ssd(**arguments | piece, initial_states=state, return_final_states=True)
        outputs.append(y)
        states.append(state)
    cache.update_recurrent_state(states, mixer.layer_idx)
    return torch.cat(outputs, 1)


def _activated(mixer: Any, xBC: Tensor, **options: Any) -> Tensor:
    if mixer.activation in ("silu", "swish"):
        return mixer.conv1d(xBC.mT, activation="silu", **options).mT
    return mixer.act(mixer.conv1d(xBC.mT, activation=None, **options).mT)


def _scan_arguments(mixer: Any, xBC: Tensor, dt: Tensor) -> dict[str, Any]:
    width = mixer.n_groups * mixer.ssm_state_size
    x, B, C = xBC.split([mixer.intermediate_size, width, width], -1)
    return {
        "x": x.unflatten(-1, (mixer.num_heads, -1)),
        "dt": dt,
        "A": -mixer.A_log.float().exp(),
        "B": B.unflatten(-1, (mixer.n_groups, -1)),
        "C": C.unflatten(-1, (mixer.n_groups, -1)),
        "D": mixer.D,
        "dt_bias": mixer.dt_bias,
        "dt_softplus": True,
        "dt_limit": tuple(mixer.time_step_limit),
    }


def _sizes(mixer: Any) -> list[tuple[str, int, int]]:
    group = mixer.intermediate_size // mixer.n_groups
    return [
        ("state size", mixer.ssm_state_size, LIMITS["ssd"]["N"]),
        ("filter width", mixer.conv_kernel_size, LIMITS["causal_conv1d"]["W"]),
        (
            "norm width",
            group * getattr(mixer, "mamba_rms_norm", True),
            LIMITS["gated_rms_norm"]["group_size"],
        ),
    ]


MIXER = Adapter(
    "mixkern.causal_conv1d, ssd and gated_rms_norm",
    _sizes,
    mix,
    {"Conv1d": convolve, "RMSNormGated": normalize},
)
