"""The adapter for a decoder layer in training, which leaves a residual sum to the norm after it."""

import functools
import inspect
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers.modeling_layers import GradientCheckpointingLayer

from mixkern._versions.torch import member
from mixkern.hf.adapters import norm, probing
from mixkern.hf.adapters.adapter import Adapter, Layer
from mixkern.hf.adapters.plain import has_settings, is_plain, keeping_dtype, with_parts
from mixkern.hf.options import Options
from mixkern.hf.patching.classes import has_own_forward, stock_class, stock_forward
from mixkern.ops.norm import rms_norm


class Form(NamedTuple):
    norms: tuple[str, ...]
    settings: dict[str, Any]


class _Stream:
    """The hidden states, plus a branch that is yet to be added. It has no other use of a tensor."""

    def __init__(self, x: Tensor, branch: Tensor | None = None) -> None:
        self.x, self.branch = x, branch

    def __add__(self, branch: Tensor) -> "_Stream":
        return _Stream(self.total(), branch)

    __radd__ = __add__

    def total(self) -> Tensor:
        if self.branch is not None:
            self.x, self.branch = self.x + self.branch, None
        return self.x


def find(model: nn.Module, options: Options) -> Iterator[Layer]:
    if not options.norms:
        return
    for path, module in model.named_modules():
        if not isinstance(module, GradientCheckpointingLayer) or has_own_forward(module):
            continue
        parts = tuple((name, bool(norm.form_of(x))) for name, x in module.named_children())
        forward, settings = stock_forward(module), probing.settings_of(module)
        if (deciding := probing.deciding(forward, settings)) is None:
            continue
        if norms := _norms_of_the_stream(stock_class(module), forward, settings, parts):
            yield Layer(path, module, RESIDUAL, Form(norms, deciding))


def run_layer(layer: Any, *args: Any, **kwargs: Any) -> Tensor:
    stock, form = stock_forward(layer), layer._mixkern_state
    takes = not torch.compiler.is_compiling() and layer.training and args and is_plain(args[0])
    if not (takes and has_settings(layer, form.settings)):
        return stock(layer, *args, **kwargs)
    norms = {x: functools.partial(_normalize, member(layer, x)) for x in form.norms}
    return stock(with_parts(layer, **norms), _Stream(args[0]), *args[1:], **kwargs).total()


def _normalize(module: nn.Module, stream: _Stream) -> Tensor:
    x, branch = stream.x, stream.branch
    if not (is_plain(x) and (gain := norm.absorbable(module))):
        return module(stream.total())
    if branch is None:
        return norm.apply(gain, x)
    if not is_plain(branch) or (branch.dtype, branch.shape, gain.dtype(x)) != (
        x.dtype,
        x.shape,
        x.dtype,
    ):
        return module(stream.total())
    with keeping_dtype(x):
        y, total = rms_norm(branch, gain.weight, eps=gain.eps, offset=gain.offset, residual=x)
    stream.x, stream.branch = total, None
    return y


@functools.cache
@probing.probe
def _norms_of_the_stream(
    cls: type, forward: Any, settings: probing.Settings, parts: tuple[tuple[str, bool], ...]
) -> tuple[str, ...] | None:
    """The norms that read the hidden states, if one reads a sum and only sums use them besides."""
    forward = inspect.unwrap(forward)
    result = probing.waves(2, 4)  # two rows, so that it also stands for a pair of results
    calls: list[tuple[str, bool]] = []
    called: list[str] = []

    def call(name: str, is_norm: bool, *args: Any, **kwargs: Any) -> Tensor:
        called.append(name)
        if any(isinstance(x, _Stream) for x in (*args, *kwargs.values())):
            (stream,) = args
            assert is_norm and not kwargs
            calls.append((name, stream.branch is not None))
        return result

    stubs = {name: functools.partial(call, name, is_norm) for name, is_norm in parts}
    layer = probing.stand_in(cls, settings, **stubs)
    before, (_, _, *rest) = set(vars(layer)), inspect.signature(forward).parameters.values()
    required = {x.name: None for x in rest if x.default is x.empty and x.kind != x.VAR_KEYWORD}
    out = forward(layer, _Stream(result), **required)
    if not isinstance(out, _Stream) or len(set(called)) < len(called) or set(vars(layer)) != before:
        return None
    return tuple(name for name, _ in calls) if any(is_sum for _, is_sum in calls) else None


RESIDUAL = Adapter("mixkern.rms_norm for its residual sum", forward=run_layer)
