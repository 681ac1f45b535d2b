"""The adapter for Mamba-2 mixers. Six architectures have one, alike but for small things."""

import itertools
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import Cache
from transformers.integrations.accelerate import force_accelerate_hooks

from mixkern.hf.layout import Layout
from mixkern.hf.refusals import RECURRENT_HOLES, refuse
from mixkern.ops.ssd import causal_conv1d, causal_conv1d_step, gated_rms_norm, ssd, ssd_step

OPERATION = "mixkern.causal_conv1d, ssd and gated_rms_norm"
_MIXERS = {
    "BambaMixer",
    "FalconH1Mixer",
    "GraniteMoeHybridMambaLayer",
    "Mamba2Mixer",
    "NemotronHMamba2Mixer",
    "Zamba2MambaMixer",
}


def replaces(module: nn.Module) -> bool:
    return type(module).__name__ in _MIXERS


# The weights of these two are read without calling them, so offloaded ones need fetching.
@force_accelerate_hooks(["conv1d", "norm"])
def forward(
    mixer: Any,
    hidden_states: Tensor,
    cache: Cache | None = None,
    attention_mask: Tensor | None = None,
    cache_params: Cache | None = None,  # the cache's name in transformers 5.17
    mixkern_layout: Layout | None = None,
    **_: Any,
) -> Tensor:
    hidden, cache = hidden_states, cache_params if cache is None else cache
    layout = mixkern_layout or Layout(None if attention_mask is None else attention_mask.bool())
    if hasattr(mixer, "mup_vector"):  # Falcon-H1
        projected = mixer.in_proj(hidden * mixer.ssm_in_multiplier) * mixer.mup_vector
    else:
        projected = mixer.in_proj(hidden)
    z, xBC, dt = projected.split([mixer.intermediate_size, mixer.conv_dim, mixer.num_heads], -1)

    past = None if cache is None else cache.layers[mixer.layer_idx]
    if past is not None and not past.has_previous_state[0]:
        past = None
    # mamba2's `generate` passes no mask after the prompt, so the cache remembers right padding.
    if layout.real is None and getattr(past, "_mixkern_ended", False):
        refuse(RECURRENT_HOLES)
    is_step = past is not None and hidden.shape[1] == 1 and not past.record_past
    if is_step and layout.real is None and not torch.is_grad_enabled():
        y = _step(mixer, xBC[:, 0], dt[:, 0], past)[:, None]
    else:
        if cache is not None:
            cache.layers[mixer.layer_idx]._mixkern_ended = layout.ended
        state = None if past is None else past.recurrent_states[0].clone()
        y = _scan(mixer, _convolve(mixer, xBC, cache, layout), dt, state, cache, layout)
    return mixer.out_proj(_gate(mixer, y.flatten(2), z).to(hidden.dtype))


def _step(mixer: Any, xBC: Tensor, dt: Tensor, past: Any) -> Tensor:
    # The cache holds W inputs, (B, C, W), of which nothing ever reads the oldest.
    inputs = past.conv_states[0][..., 1:].mT
    xBC = _activated(mixer, causal_conv1d_step, inputs, xBC)
    if hasattr(past, "increase_count"):  # not in transformers 5.17
        past.increase_count(0)
    return ssd_step(past.recurrent_states[0], **_scan_arguments(mixer, xBC, dt))


def _convolve(mixer: Any, xBC: Tensor, cache: Cache | None, layout: Layout) -> Tensor:
    """Zeros in and out at padding, so that a state is still zero after left padding."""
    if layout.real is not None:
        padding = ~layout.real[..., None].to(xBC.device)
        xBC = xBC.masked_fill(padding, 0)
    options = {"seq_idx": _seq_idx(layout, xBC)}
    if cache is not None:
        width = mixer.conv_kernel_size
        seen = cache.update_conv_state(xBC.mT, mixer.layer_idx, conv_kernel_size=width)
        if (earlier := seen.shape[-1] - xBC.shape[1]) > 0:
            options["initial_states"] = F.pad(seen[..., :earlier], (width - 1 - earlier, 0)).mT
    xBC = _activated(mixer, causal_conv1d, xBC, **options)
    return xBC if layout.real is None else xBC.masked_fill(padding, 0)


def _scan(
    mixer: Any, xBC: Tensor, dt: Tensor, state: Tensor | None, cache: Cache | None, layout: Layout
) -> Tensor:
    if cache is None:
        return ssd(**_scan_arguments(mixer, xBC, dt), seq_idx=_seq_idx(layout, xBC))
    # Assisted generation asks for the states after each of the last tokens, to roll back to.
    layer, length = cache.layers[mixer.layer_idx], xBC.shape[1]
    kept = getattr(layer, "recurrent_states_to_keep", 0) if layer.record_past else 0
    outputs, states = [], []
    for start, end in itertools.pairwise([0, *range(max(length - kept, 1), length), length]):
        arguments = _scan_arguments(mixer, xBC[:, start:end], dt[:, start:end])
        y, state = ssd(**arguments, initial_states=state, return_final_states=True)
        outputs.append(y)
        states.append(state)
    cache.update_recurrent_state(states if kept else state, mixer.layer_idx)
    return torch.cat(outputs, 1) if kept else y


def _activated(mixer: Any, convolve: Any, *inputs: Tensor, **options: Any) -> Tensor:
    weights = mixer.conv1d.weight[:, 0], mixer.conv1d.bias
    if mixer.activation in ("silu", "swish"):
        return convolve(*inputs, *weights, activation="silu", **options)
    return mixer.act(convolve(*inputs, *weights, **options))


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


def _gate(mixer: Any, y: Tensor, z: Tensor) -> Tensor:
    norm = mixer.norm
    if not hasattr(norm, "weight"):  # Falcon-H1 may have none
        return y * F.silu(z)
    # Whether a norm works by groups depends on the architecture and on transformers' version.
    size = getattr(norm, "group_size", y.shape[-1] // getattr(norm, "n_groups", 1))
    before = getattr(norm, "norm_before_gate", False)
    return gated_rms_norm(
        y, norm.weight, z, eps=norm.variance_epsilon, group_size=size, norm_before_gate=before
    )


def _seq_idx(layout: Layout, x: Tensor) -> Tensor | None:
    return None if layout.documents is None else layout.documents.seq_idx.to(x.device)
