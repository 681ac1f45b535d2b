"""The adapter for RMS norms, whose classes differ in their gain's offset and in their dtypes."""

import functools
import inspect
import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from mixkern._versions.torch import member
from mixkern.hf.adapters import gated_norm, probing
from mixkern.hf.adapters.adapter import Adapter, Layer
from mixkern.hf.adapters.cpu_norm import normalize_step
from mixkern.hf.adapters.plain import (
    has_settings,
    is_bare,
    is_cpu_step,
    is_plain,
    keeping_dtype,
    sole_input,
)
from mixkern.hf.options import Options
from mixkern.hf.patching.classes import has_own_forward, stock_class, stock_forward
from mixkern.ops.norm import rms_norm
from mixkern.patch_report import Left


class Form(NamedTuple):
    eps: str  # the attribute that holds it
    offset: float | None  # None if there is no gain
    promotes: bool  # whether a wider weight widens the result
    settings: dict[str, Any]


class Gain(NamedTuple):
    """What one call of a norm computes."""

    weight: Tensor | None
    eps: float
    offset: float
    promotes: bool

    def dtype(self, x: Tensor) -> torch.dtype:
        if self.promotes and self.weight is not None and self.weight.dtype != x.dtype:
            return torch.promote_types(x.dtype, self.weight.dtype)
        return x.dtype


def find(model: nn.Module, options: Options) -> Iterator[Layer | Left]:
    if not options.norms:
        return
    for path, module in model.named_modules():
        if [*module.children()] or not probing.is_from_transformers(module):
            continue
        if form := form_of(module):
            yield Layer(path, module, NORM, form)
        elif gated := gated_norm.form_of(module):
            yield Layer(path, module, gated_norm.GATED_NORM, gated)
        elif "Norm" in (name := type(module).__name__):
            reason = "it is not a plain RMS norm over the last axis"
            yield Left(path, name, probing.OWN_FORWARD if has_own_forward(module) else reason)


def form_of(module: nn.Module) -> Form | None:
    if not probing.is_from_transformers(module) or has_own_forward(module) or [*module.children()]:
        return None
    weights = [(name, x.ndim) for name, x in module.named_parameters()]
    if weights not in ([], [("weight", 1)]):
        return None
    return _form(
        stock_class(module), stock_forward(module), probing.settings_of(module), bool(weights)
    )


def normalize(norm: Any, *args: Any, **kwargs: Any) -> Tensor:
    if (x := sole_input(args, kwargs)) is None or (gain := _gain(norm)) is None:
        return stock_forward(norm)(norm, *args, **kwargs)
    return apply(gain, x)


def apply(gain: Gain, x: Tensor) -> Tensor:
    if is_cpu_step(x):
        y = normalize_step(x, gain.weight, gain.eps, gain.offset)
    else:
        with keeping_dtype(x):
            y = rms_norm(x, gain.weight, eps=gain.eps, offset=gain.offset)
    return y if (dtype := gain.dtype(x)) == y.dtype else y.to(dtype)


def absorbable(norm: Any) -> Gain | None:
    """What the norm computes, if another kernel may do that in place of a call."""
    if getattr(type(norm), "_mixkern_forward", None) is not normalize or not is_bare(norm):
        return None
    return _gain(norm)


def _gain(norm: Any) -> Gain | None:
    form: Form = norm._mixkern_state
    weight = None if form.offset is None else member(norm, "weight")
    if not (weight is None or is_plain(weight)) or not has_settings(norm, form.settings):
        return None
    return Gain(weight, getattr(norm, form.eps), form.offset or 0.0, form.promotes)


@functools.cache
@probing.probe
def _form(cls: type, forward: Any, settings: probing.Settings, weighted: bool) -> Form | None:
    if len(inspect.signature(forward).parameters) != 2:
        return None
    sizes = 10.0 ** torch.arange(-3, 15, 2, device="cpu", dtype=torch.float32)
    x = (probing.waves(2, len(sizes), probing.PRIME_WIDTH) + 0.3) * sizes[:, None]
    weight = probing.wide_ranging(probing.PRIME_WIDTH)

    def run(x: Tensor, weight: Tensor, **changes: float) -> Tensor:
        gain = {"weight": weight} if weighted else {}
        return forward(probing.stand_in(cls, settings, **gain, **changes), x)

    def computes(name: str, eps: float, offset: float | None) -> bool:
        gain = 1.0 if offset is None else offset + weight
        expected = x * (x.square().mean(-1, keepdim=True) + eps).rsqrt() * gain
        return probing.agree(run(x, weight, **{name: eps}), expected)

    def dtypes(autocast: bool) -> tuple[torch.dtype, ...]:
        pairs = (x.bfloat16(), weight), (x, weight.bfloat16()), (x.bfloat16(), weight.bfloat16())
        with torch.autocast("cpu", torch.bfloat16, enabled=autocast):
            return tuple(run(*pair).dtype for pair in pairs)

    for (name, eps), offset in itertools.product(settings, (0.0, 1.0) if weighted else (None,)):
        if type(eps) is float and computes(name, eps, offset) and computes(name, 0.5, offset):
            found = dtypes(False)
            if found == dtypes(True) and found[1:] == (torch.float32, torch.bfloat16):
                others = probing.read_by(forward, tuple(x for x in settings if x[0] != name))
                return Form(name, offset, found[0] == torch.float32, others)
    return None


NORM = Adapter("mixkern.rms_norm", forward=normalize)
