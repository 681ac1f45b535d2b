"""The adapters for layers of the gated delta rule, which differ in how they project its inputs."""

from collections.abc import Sequence
from typing import Any

import torch.nn.functional as F
from torch import Tensor
from transformers import Cache

from mixkern._core.backends import LIMITS
from mixkern._core.checks import wide
from mixkern.hf.adapters.adapter import Adapter, Forward
from mixkern.hf.adapters.recurrence import Recurrence, convolve, filter_width, rates_of
from mixkern.hf.inputs.batch import Batch
from mixkern.ops.delta_rule import delta_rule, delta_rule_step


def mix_qwen3_5(mixer: Any, *args: Any, **kwargs: Any) -> Tensor:
    hidden, recurrence = _begin(mixer, *args, **kwargs)
    widths = [mixer.key_dim, mixer.key_dim, mixer.value_dim]
    qkv = recurrence.convolve(mixer.in_proj_qkv(hidden)).split_with_sizes(widths, -1)
    g, beta = _decay(mixer, mixer.in_proj_a(hidden)), mixer.in_proj_b(hidden).sigmoid()
    y = _rule(mixer, recurrence, qkv, g, beta)
    return mixer.out_proj(mixer.norm(y, mixer.in_proj_z(hidden).view(y.shape)).flatten(2))


def mix_qwen3_next(mixer: Any, *args: Any, **kwargs: Any) -> Tensor:
    """Its projections give each key head's inputs in turn, with those of its value heads."""
    hidden, recurrence = _begin(mixer, *args, **kwargs)
    heads, K, values = (
        (mixer.num_k_heads, -1),
        mixer.head_k_dim,
        mixer.value_dim // mixer.num_k_heads,
    )
    *qkv, z = mixer.in_proj_qkvz(hidden).unflatten(-1, heads).split([K, K, values, values], -1)
    b, a = mixer.in_proj_ba(hidden).unflatten(-1, heads).chunk(2, -1)
    qkv = recurrence.convolve_apart(*[x.flatten(2) for x in qkv])
    y = _rule(mixer, recurrence, qkv, _decay(mixer, a.flatten(2)), b.sigmoid().flatten(2))
    z = z.unflatten(-1, (-1, mixer.head_v_dim))
    return mixer.out_proj(mixer.norm(y.view(z.shape), z).flatten(2))


def mix_olmo(mixer: Any, *args: Any, **kwargs: Any) -> Tensor:
    hidden, recurrence = _begin(mixer, *args, **kwargs)
    qkv = recurrence.convolve_apart(
        mixer.q_proj(hidden), mixer.k_proj(hidden), mixer.v_proj(hidden)
    )
    g, beta = _decay(mixer, mixer.a_proj(hidden)), mixer.b_proj(hidden).sigmoid()
    y = _rule(mixer, recurrence, qkv, g, 2 * beta if mixer.allow_neg_eigval else beta)
    return mixer.o_proj(mixer.o_norm(y, mixer.g_proj(hidden).view(y.shape)).flatten(2))


def mix_kimi(mixer: Any, *args: Any, **kwargs: Any) -> Tensor:
    hidden, recurrence = _begin(mixer, *args, **kwargs)
    qkv = recurrence.convolve_apart(
        mixer.q_proj(hidden), mixer.k_proj(hidden), mixer.v_proj(hidden)
    )
    y = _rule(mixer, recurrence, qkv, mixer.forget_gate(hidden), mixer.b_proj(hidden).sigmoid())
    z = mixer.g_proj(hidden) if hasattr(mixer, "g_proj") else mixer.g_b_proj(mixer.g_a_proj(hidden))
    return mixer.o_proj(mixer.o_norm(y, z.view(y.shape)).flatten(2))


def forget(gate: Any, hidden_states: Tensor) -> Tensor:
    """The log of each channel's decay. Stock's softplus has a NaN gradient for inputs over 88."""
    if hasattr(gate, "f_proj"):
        x, floor = gate.f_proj(hidden_states), gate.lower_bound if gate.safe_gate else None
    else:
        x = gate.f_b_proj(gate.f_a_proj(hidden_states))
        floor = getattr(gate, "safe_gate_lower_bound", None)
    dtype = wide(x.dtype)
    x = (x + gate.dt_bias.to(dtype)).unflatten(-1, (-1, gate.head_dim))
    rates = gate.A_log.to(dtype).exp().view(-1, 1)
    return -rates * F.softplus(x) if floor is None else floor * (rates * x).sigmoid()


def _begin(
    mixer: Any,
    hidden_states: Tensor,
    cache: Cache | None = None,
    attention_mask: None = None,
    cache_params: Cache | None = None,  # the cache's name before transformers 5.24
    mixkern_batch: Batch | None = None,
    **_: Any,
) -> tuple[Tensor, Recurrence]:
    cache = cache_params if cache is None else cache
    return hidden_states, Recurrence(mixer, mixer.conv1d, hidden_states, cache, mixkern_batch)


def _decay(mixer: Any, a: Tensor) -> Tensor:
    """The log of each head's decay."""
    dtype = wide(a.dtype)
    return rates_of(mixer, dtype) * F.softplus(a + mixer.dt_bias.to(dtype))


def _rule(
    mixer: Any, recurrence: Recurrence, qkv: Sequence[Tensor], g: Tensor, beta: Tensor
) -> Tensor:
    """q, k and v are (B, T, heads · size), and the result is (B, T, Hv, V)."""
    (q, k, v), (K, V) = qkv, _head_sizes(mixer)
    tokens = {
        "q": q.unflatten(-1, (-1, K)),
        "k": k.unflatten(-1, (-1, K)),
        "v": v.unflatten(-1, (-1, V)),
        # With both at 0, a token leaves the state as it is.
        "g": recurrence.hide(g),
        "beta": recurrence.hide(beta),
    }
    return recurrence.scan(delta_rule, delta_rule_step, tokens, normalize_qk=True)


def _head_sizes(mixer: Any) -> tuple[int, int]:
    if hasattr(mixer, "head_k_dim"):
        return mixer.head_k_dim, mixer.head_v_dim
    return mixer.head_dim, mixer.head_dim


def _sizes(mixer: Any) -> list[tuple[str, int, int]]:
    (K, V), limits = _head_sizes(mixer), LIMITS["delta_rule"]
    return [filter_width(mixer), ("key size", K, limits["K"]), ("value size", V, limits["V"])]


def _adapter(forward: Forward, **parts: Forward) -> Adapter:
    operation = "mixkern.causal_conv1d and delta_rule"
    return Adapter(operation, _sizes, forward, {"Conv1d": convolve, **parts})


QWEN3_5 = _adapter(mix_qwen3_5)
QWEN3_NEXT = _adapter(mix_qwen3_next)
OLMO = _adapter(mix_olmo)
KIMI = _adapter(mix_kimi, ForgetGate=forget)
