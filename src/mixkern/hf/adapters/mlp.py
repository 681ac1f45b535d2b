"""The adapter for gated MLPs: down(activation(gate(x)) · up(x)), under any names."""

import functools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from mixkern._core.checks import GATES
from mixkern._core.replay import replayed
from mixkern._versions.torch import member
from mixkern.hf.adapters import probing
from mixkern.hf.adapters.adapter import Adapter, Layer
from mixkern.hf.adapters.plain import (
    format_of,
    has_settings,
    is_bare,
    is_cpu_step,
    is_plain,
    is_plain_linear,
    sole_input,
    step_operands,
)
from mixkern.hf.adapters.projections import operands_of, project
from mixkern.hf.options import Options
from mixkern.hf.patching.classes import has_own_forward, stock_class, stock_forward
from mixkern.ops.glu import glu
from mixkern.ops.quant import PackedWeight
from mixkern.patch_report import Left


class Wiring(NamedTuple):
    inputs: tuple[str, ...]  # two projections, or one whose result has two halves
    gate_first: bool
    down: str
    activation: str


class Form(NamedTuple):
    wiring: Wiring
    settings: dict[str, Any]
    skipped: tuple[tuple[str, Any, dict[str, Any]], ...]  # the submodules that `glu` stands for


def find(model: nn.Module, options: Options) -> Iterator[Layer | Left]:
    if not options.mlps:
        return
    for path, module in model.named_modules():
        projections = tuple(x for x, part in module.named_children() if probing.is_projection(part))
        if not probing.is_from_transformers(module):
            continue
        name = type(module).__name__
        if len(projections) in (2, 3) and (form := _form(module, projections)):
            yield Layer(path, module, MLP, form)
        elif "MLP" in name and not hasattr(module, "experts"):
            reason = "it is not a plain gated MLP with SiLU or GELU"
            wrapped = any(map(has_own_forward, (module, *_weightless(module).values())))
            yield Left(path, name, probing.OWN_FORWARD if wrapped else reason)


def run_mlp(mlp: Any, *args: Any, **kwargs: Any) -> Tensor:
    x = sole_input(args, kwargs)
    if x is None or _is_step(x) or not _is_unchanged(mlp):
        return stock_forward(mlp)(mlp, *args, **kwargs)
    inputs, gate_first, down, activation = mlp._mixkern_state.wiring
    *layers, layer = [member(mlp, name) for name in (*inputs, down)]
    operands = operands_of(x, (*layers, layer)) if len(layers) == 2 else None
    if operands and (out := _whole(x, gate_first, activation, *operands)) is not None:
        return out
    gate, up = _split([part(x) for part in layers], gate_first)
    if not (is_plain(gate) and is_plain(up) and gate.dtype == up.dtype):
        return layer(probing.ACTIVATIONS[activation](gate) * up)
    if is_plain_linear(layer):
        return glu(gate, up, activation=activation, weight=layer.weight, bias=layer.bias)
    return layer(glu(gate, up, activation=activation))


def operands(mlp: Any) -> tuple[list[Any], list[Any], str, tuple[Any, Any]] | None:
    """The gate's and the up projection's weights and biases, the activation, and the last layer's.

    None unless `linear_step` may read them in place of a call.
    """
    if getattr(type(mlp), "_mixkern_forward", None) is not run_mlp or not _is_unchanged(mlp):
        return None
    inputs, gate_first, down, activation = mlp._mixkern_state.wiring
    found: list[Any] = [step_operands(member(mlp, name)) for name in (*inputs, down)]
    if None in found:
        return None
    *layers, last = found
    if len(layers) == 1:
        layers = list(zip(*map(_halves, layers[0]), strict=True))
    weights, biases = map(list, zip(*(layers if gate_first else layers[::-1]), strict=True))
    if weights[0] is None or format_of(weights[0]) != format_of(weights[1]):
        return None
    return weights, biases, activation, last


def _halves(x: Tensor | PackedWeight | None) -> Sequence[Any]:
    """The first and the second half of its rows. Both are None if they share a block or a run."""
    if not isinstance(x, PackedWeight):
        return (None, None) if x is None else x.chunk(2)
    runs = 0 if x.factors is None else len(x.factors)
    if (x.format == "block_fp8" and x.shape[0] % 256) or (runs > 1 and runs % 2):
        return None, None
    factors = (x.factors, x.factors) if runs == 1 else _halves(x.factors)
    parts = zip(_halves(x.codes), _halves(x.scales), factors, strict=True)
    return [PackedWeight(x.format, codes, scales, own, x.divide) for codes, scales, own in parts]


@replayed
def _whole(x: Tensor, gate_first: bool, activation: str, *operands: Any) -> Tensor | None:
    if (results := project(x, operands[:4])) is None:
        return None
    gate, up = _split(results, gate_first)
    return glu(gate, up, activation=activation, weight=operands[4], bias=operands[5])


def _is_step(x: Tensor) -> bool:
    """Decoding is bound by the host, which launches stock's two kernels sooner than our one."""
    return (x.ndim > 1 and x.shape[-2] == 1 and not torch.is_grad_enabled()) or is_cpu_step(x)


def _is_unchanged(mlp: Any) -> bool:
    form: Form = mlp._mixkern_state
    for name, cls, settings in form.skipped:
        part = member(mlp, name)
        if type(part) is not cls or not is_bare(part) or not has_settings(part, settings):
            return False
    return has_settings(mlp, form.settings)


def _split(results: Sequence[Tensor], gate_first: bool) -> tuple[Tensor, Tensor]:
    first, second = results if len(results) == 2 else results[0].chunk(2, -1)
    return (first, second) if gate_first else (second, first)


def _weightless(module: nn.Module) -> dict[str, nn.Module]:
    return {name: x for name, x in module.named_children() if next(x.parameters(), None) is None}


def _form(module: nn.Module, projections: tuple[str, ...]) -> Form | None:
    others = {name: x for name, x in _weightless(module).items() if name not in projections}
    if any(map(has_own_forward, (module, *others.values()))):
        return None
    functions = tuple((name, probing.activation_of(x)) for name, x in others.items())
    forward, settings = stock_forward(module), probing.settings_of(module)
    if not (wiring := _wiring(stock_class(module), forward, settings, projections, functions)):
        return None
    skipped = tuple((name, type(x), dict(probing.settings_of(x))) for name, x in others.items())
    return Form(wiring, probing.read_by(forward, settings), skipped)


@functools.cache
@probing.probe
def _wiring(
    cls: type,
    forward: Any,
    settings: probing.Settings,
    projections: tuple[str, ...],
    functions: tuple[tuple[str, str | None], ...],
) -> Wiring | None:
    calls: list[tuple[str, Tensor, Tensor]] = []

    def project(name: str, x: Tensor) -> Tensor:
        calls.append((name, x, probing.wide_ranging(2, 3, 128, phase=len(calls))))
        return calls[-1][2].clone()

    parts: dict[str, Any] = {name: functools.partial(project, name) for name in projections}
    parts |= {name: probing.ACTIVATIONS[kind] for name, kind in functions if kind}
    x = probing.wide_ranging(2, 3, 8)
    out = forward(probing.stand_in(cls, settings, **parts), x.clone())
    *inputs, (down, hidden, result) = calls
    if sorted(call[0] for call in calls) != sorted(projections) or not probing.agree(out, result):
        return None
    if not all(probing.agree(call[1], x) for call in inputs):
        return None
    for gate_first in True, False:
        gate, up = _split([call[2] for call in inputs], gate_first)
        for name in GATES:
            if probing.agree(hidden, probing.ACTIVATIONS[name](gate) * up):
                return Wiring(tuple(call[0] for call in inputs), gate_first, down, name)
    return None


MLP = Adapter("mixkern.glu", forward=run_mlp)
