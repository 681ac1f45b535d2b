"""The adapter for the rotation inside an attention layer, and for the heads' norms before it.

The layer finds its rotation among its module's globals, which all models of its type share. So a
patched layer runs its class's own code over a copy of those globals.
"""

import functools
import inspect
from collections.abc import Iterator
from types import CellType, FunctionType, SimpleNamespace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from mixkern._versions.torch import member
from mixkern.hf.adapters import attention, norm, probing, rotation, self_attention
from mixkern.hf.adapters.adapter import Adapter, Forward, Layer
from mixkern.hf.adapters.plain import has_settings, is_cpu_step, with_parts
from mixkern.hf.adapters.rotation import Unnormalized
from mixkern.hf.options import Options
from mixkern.hf.patching.classes import has_own_forward, stock_class, stock_forward
from mixkern.patch_report import Left


class Form(NamedTuple):
    settings: dict[str, Any]
    whole: self_attention.Form | None


def find(model: nn.Module, options: Options) -> Iterator[Layer | Left]:
    if not options.rotary:
        return
    for path, module in model.named_modules():
        if not attention.replaces(module) or not _rotations(stock_forward(module))[1]:
            continue
        name = type(module).__name__
        if has_own_forward(module):
            yield Left(path, name, "its rotation, which a wrapper of its forward hides")
        elif _on_mixkern(stock_forward(module)) is None:
            yield Left(path, name, "its rotation, which is of another kind")
        else:
            forward = stock_forward(module)
            norms = bool(options.norms and _normalizes_only_to_rotate(module))
            whole = self_attention.form_of(module, norms, functools.partial(_over, forward))
            form = Form(probing.read_by(forward, probing.settings_of(module)), whole)
            yield Layer(path, module, NORMS_AND_ROTARY if norms else ROTARY, form)


def rotate(layer: Any, *args: Any, **kwargs: Any) -> Any:
    stock = stock_forward(layer)
    if _stays_stock(kwargs) or (forward := _on_mixkern(stock)) is None:
        return stock(layer, *args, **kwargs)
    if not args and (out := _as_a_whole(layer, stock, None, kwargs)) is not None:
        return out, None
    return forward(layer, *args, **kwargs)


def normalize_and_rotate(layer: Any, *args: Any, **kwargs: Any) -> Any:
    stock = stock_forward(layer)
    if _stays_stock(kwargs) or (forward := _on_mixkern(stock)) is None:
        return stock(layer, *args, **kwargs)
    q_norm, k_norm = member(layer, "q_norm"), member(layer, "k_norm")
    q, k = norm.absorbable(q_norm), norm.absorbable(k_norm)
    # A layer that is given no angles skips its rotation, and would leave the norms undone.
    turns = kwargs.get("position_embeddings", args[1] if len(args) > 1 else None) is not None
    if turns and q and k and q[1:] == k[1:] and has_settings(layer, layer._mixkern_state.settings):
        if not args and (out := _as_a_whole(layer, stock, (q, k), kwargs)) is not None:
            return out, None
        layer = with_parts(
            layer,
            q_norm=functools.partial(Unnormalized, q_norm, q),
            k_norm=functools.partial(Unnormalized, k_norm, k),
        )
    return forward(layer, *args, **kwargs)


def _stays_stock(inputs: dict[str, Any]) -> bool:
    return torch.compiler.is_compiling() or is_cpu_step(inputs.get("hidden_states"))


def _as_a_whole(layer: Any, stock: Forward, gains: Any, inputs: dict[str, Any]) -> Tensor | None:
    (scope, names), form = _rotations(stock), layer._mixkern_state.whole
    if form is None or len(names) != 1 or not torch.is_grad_enabled():
        return None
    return self_attention.run(layer, form, scope[names[0]], gains, inputs)


def _on_mixkern(forward: Forward) -> Forward | None:
    """It looks at each call, so that a rotation which someone replaces later is still the one."""
    scope, names = _rotations(forward)
    return _with_replacements(forward, *[scope[name] for name in names])


@functools.cache
def _rotations(forward: Forward) -> tuple[dict[str, Any], tuple[str, ...]]:
    """A function's globals, and the names of the rotations that it calls."""
    function = inspect.unwrap(forward)
    scope, names = function.__globals__, function.__code__.co_names
    return scope, tuple(name for name in names if rotation.is_rotation(name, scope.get(name)))


@functools.cache
def _with_replacements(forward: Forward, *functions: Any) -> Forward | None:
    ours = dict(zip(_rotations(forward)[1], map(rotation.replacement, functions), strict=True))
    return _with_globals(forward, ours) if all(ours.values()) else None


def _with_globals(function: Any, changes: dict[str, Any]) -> Forward | None:
    """A copy of a function, inside copies of its decorators. None if one of those hides it."""
    scope, cells = function.__globals__, function.__closure__ or ()
    if (inner := getattr(function, "__wrapped__", None)) is None:
        scope = scope | changes
    else:
        held = [cell.cell_contents is inner for cell in cells]
        if not any(held) or (new := _with_globals(inner, changes)) is None:
            return None
        cells = tuple(CellType(new) if x else cell for x, cell in zip(held, cells, strict=True))
    copy = FunctionType(function.__code__, scope, function.__name__, function.__defaults__, cells)
    copy.__kwdefaults__ = function.__kwdefaults__
    return copy


def _over(forward: Forward, turn: Any, attend: Any) -> Any:
    """A layer's code, with these as its rotation and its attention function."""
    forward = inspect.unwrap(forward)
    changes: dict[str, Any] = dict.fromkeys(_rotations(forward)[1], turn)
    changes["ALL_ATTENTION_FUNCTIONS"] = SimpleNamespace(get_interface=lambda *_: attend)
    return _with_globals(forward, changes)


@probing.probe
def _normalizes_only_to_rotate(layer: Any) -> bool:
    """Whether the results of `q_norm` and `k_norm` go to the rotation, and nowhere else."""
    for part in layer.q_norm, layer.k_norm:
        if (form := norm.form_of(part)) is None or form.offset is None:
            return False
    seen, gain = [], norm.Gain(None, 0.0, 0.0, False)

    def turn(q: Unnormalized, k: Unnormalized, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
        seen.append((q.norm, k.norm))
        return q.x, k.x

    def attend(_: Any, q: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, None]:
        return q.transpose(1, 2), None

    parts: dict[str, Any] = {
        name: lambda x, width=part.out_features: x.new_zeros(*x.shape[:-1], width)
        for name, part in layer.named_children()
        if probing.is_projection(part)
    }
    for name in "q_norm", "k_norm":
        parts[name] = functools.partial(Unnormalized, getattr(layer, name), gain)
    twin = probing.stand_in(stock_class(layer), probing.attributes(layer).items(), **parts)
    x, before = probing.waves(1, 2, 4), set(vars(twin))
    run = _over(stock_forward(layer), turn, attend)
    run(twin, hidden_states=x, position_embeddings=(x, x), attention_mask=None)
    return seen == [(layer.q_norm, layer.k_norm)] and set(vars(twin)) == before


ROTARY = Adapter("mixkern.rotary", forward=rotate)
NORMS_AND_ROTARY = Adapter("mixkern.rotary, with its heads' norms", forward=normalize_and_rotate)
