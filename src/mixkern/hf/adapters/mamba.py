"""The adapter for Mamba-2 mixers, which are alike in all architectures but for small things."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import Cache

from mixkern._core.backends import LIMITS
from mixkern.hf.adapters.adapter import Adapter
from mixkern.hf.adapters.cpu_norm import normalize_step
from mixkern.hf.adapters.plain import is_cpu_step, is_plain
from mixkern.hf.adapters.recurrence import Recurrence, convolve, filter_width, rates_of
from mixkern.hf.inputs.batch import Batch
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
    recurrence = Recurrence(mixer, mixer.conv1d, hidden, cache, mixkern_batch)
    if hasattr(mixer, "mup_vector"):
        projected = mixer.in_proj(hidden * mixer.ssm_in_multiplier) * mixer.mup_vector
    else:
        projected = mixer.in_proj(hidden)
    widths = [mixer.intermediate_size, mixer.conv_dim, mixer.num_heads]
    z, xBC, dt = projected.split_with_sizes(widths, -1)
    y = _scan(mixer, recurrence, recurrence.hide(recurrence.convolve(xBC)), dt).flatten(2)
    y = mixer.norm(y, z) if getattr(mixer, "mamba_rms_norm", True) else y * F.silu(z)
    return mixer.out_proj(y.to(hidden.dtype))


def normalize(norm: Any, hidden_states: Tensor, gate: Tensor | None = None) -> Tensor:
    x, weight, eps = hidden_states, norm.weight, norm.variance_epsilon
    size = getattr(norm, "group_size", None) or len(weight) // getattr(norm, "n_groups", 1)
    before = getattr(norm, "norm_before_gate", False)
    if is_cpu_step(x) and is_plain(x) and is_plain(weight) and gate is not None and not before:
        groups = (x * F.silu(gate.float())).unflatten(-1, (-1, size))
        return normalize_step(groups, None, eps).flatten(-2).mul_(weight).to(x.dtype)
    return gated_rms_norm(x, weight, gate, eps=eps, group_size=size, norm_before_gate=before)


def _scan(mixer: Any, recurrence: Recurrence, xBC: Tensor, dt: Tensor) -> Tensor:
    width = mixer.n_groups * mixer.ssm_state_size
    x, B, C = xBC.split_with_sizes([mixer.intermediate_size, width, width], -1)
    A, limits = rates_of(mixer, torch.float32), tuple(mixer.time_step_limit)
    steps = {"dt_bias": mixer.dt_bias, "dt_softplus": True, "dt_limit": limits}
    if recurrence.real is not None:
        # A step of 0 leaves the state as it is, and the kernel's own clamp would undo it.
        dt, steps = recurrence.hide(F.softplus(dt + mixer.dt_bias.to(A.dtype)).clamp(*limits)), {}
    tokens = {
        "x": x.unflatten(-1, (mixer.num_heads, -1)),
        "dt": dt,
        "B": B.unflatten(-1, (mixer.n_groups, -1)),
        "C": C.unflatten(-1, (mixer.n_groups, -1)),
    }
    return recurrence.scan(ssd, ssd_step, tokens, A=A, D=mixer.D, **steps)


def _sizes(mixer: Any) -> list[tuple[str, int, int]]:
    group = mixer.intermediate_size // mixer.n_groups
    return [
        ("state size", mixer.ssm_state_size, LIMITS["ssd"]["N"]),
        filter_width(mixer),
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
