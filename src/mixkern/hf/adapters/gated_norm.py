"""The adapter for the norm after a delta rule: norm(x) · weight · activation(gate)."""

import functools
import inspect
from typing import Any, Literal, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from mixkern.hf.adapters import probing
from mixkern.hf.adapters.adapter import Adapter
from mixkern.hf.adapters.cpu_norm import normalize_step
from mixkern.hf.adapters.plain import has_settings, is_cpu_step, is_plain, keeping_dtype
from mixkern.hf.patching.classes import has_own_forward, stock_class, stock_forward
from mixkern.ops.norm import gated_rms_norm

Activation = Literal["silu", "sigmoid"]
_ACTIVATIONS: dict[Activation, Any] = {"silu": F.silu, "sigmoid": F.sigmoid}


class Form(NamedTuple):
    eps: float
    activation: Activation
    settings: dict[str, Any]


def form_of(module: nn.Module) -> Form | None:
    weights = [(name, x.ndim) for name, x in module.named_parameters()]
    if has_own_forward(module) or weights != [("weight", 1)]:
        return None
    return _form(stock_class(module), stock_forward(module), probing.settings_of(module))


def normalize(norm: Any, *args: Any, **kwargs: Any) -> Tensor:
    form: Form = norm._mixkern_state
    # A compiler fuses the stock code with its neighbours.
    if torch.compiler.is_compiling() or kwargs or not _takes(norm, form, args):
        return stock_forward(norm)(norm, *args, **kwargs)
    x, gate = args
    if is_cpu_step(x):
        y = normalize_step(x, norm.weight, form.eps)
        return y.mul_(_ACTIVATIONS[form.activation](gate.float())).to(x.dtype)
    with keeping_dtype(x):
        return gated_rms_norm(
            x, norm.weight, gate, eps=form.eps, norm_before_gate=True, activation=form.activation
        )


def _takes(norm: Any, form: Form, args: tuple[Any, ...]) -> bool:
    if len(args) != 2 or not all(map(is_plain, (*args, norm.weight))):
        return False
    x, gate = args
    return (x.dtype, x.shape) == (gate.dtype, gate.shape) and has_settings(norm, form.settings)


@functools.cache
@probing.probe
def _form(cls: type, forward: Any, settings: probing.Settings) -> Form | None:
    if len(inspect.signature(forward).parameters) != 3:
        return None
    sizes = 10.0 ** torch.arange(-4, 6, 2, device="cpu", dtype=torch.float32)
    x = (probing.waves(len(sizes), probing.PRIME_WIDTH) + 0.3) * sizes[:, None]
    gate, weight = 9 * probing.waves(*x.shape, phase=1.0), probing.wide_ranging(x.shape[1])
    norm = probing.stand_in(cls, settings, weight=weight)
    if forward(norm, x.bfloat16(), gate.bfloat16()).dtype != torch.bfloat16:
        return None
    found = forward(norm, x, gate)
    for eps in (value for _, value in settings if type(value) is float):
        normed = x * (x.square().mean(-1, keepdim=True) + eps).rsqrt() * weight
        for name, activation in _ACTIVATIONS.items():
            if probing.agree(found, normed * activation(gate)):
                return Form(eps, name, probing.read_by(forward, settings))
    return None


GATED_NORM = Adapter("mixkern.gated_rms_norm", forward=normalize)
