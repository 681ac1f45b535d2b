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
from mixkern.hf.adapters import attention, norm, probing, rotation
from mixkern.hf.adapters.adapter import Adapter, Forward, Layer
from mixkern.hf.adapters.heads import Heads, unchanged
from mixkern.hf.adapters.plain import has_settings, is_plain, with_parts
from mixkern.hf.adapters.projections import project
from mixkern.hf.adapters.rotation import Unnormalized
from mixkern.hf.inputs.masks import Mask
from mixkern.hf.options import Options
from mixkern.hf.patching.classes import has_own_forward, stock_class, stock_forward
from mixkern.patch_report import Left

_PROJECTIONS = "q_proj", "k_proj", "v_proj"
# A layer with any other argument may do more with its heads when that is given.
_ARGUMENTS = {"self", "hidden_states", "position_embeddings", "attention_mask"}
_CACHES = "cache", "past_key_values"


class Form(NamedTuple):
    settings: dict[str, Any]
    head_size: int | None  # None unless `Heads` may stand for the results of `_PROJECTIONS`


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
            norms = bool(options.norms and _normalizes_only_to_rotate(module))
            settings = probing.read_by(stock_forward(module), probing.settings_of(module))
            form = Form(settings, _head_size_if_passed_on(module, norms))
            yield Layer(path, module, NORMS_AND_ROTARY if norms else ROTARY, form)


def rotate(layer: Any, *args: Any, **kwargs: Any) -> Any:
    stock = stock_forward(layer)
    if torch.compiler.is_compiling() or (forward := _on_mixkern(stock)) is None:
        return stock(layer, *args, **kwargs)
    if parts := _projected(layer, args, kwargs):
        layer = with_parts(layer, **parts)
    return forward(layer, *args, **kwargs)


def normalize_and_rotate(layer: Any, *args: Any, **kwargs: Any) -> Any:
    stock = stock_forward(layer)
    if torch.compiler.is_compiling() or (forward := _on_mixkern(stock)) is None:
        return stock(layer, *args, **kwargs)
    q_norm, k_norm = member(layer, "q_norm"), member(layer, "k_norm")
    q, k = norm.absorbable(q_norm), norm.absorbable(k_norm)
    # A layer that is given no angles skips its rotation, and would leave the norms undone.
    turns = kwargs.get("position_embeddings", args[1] if len(args) > 1 else None) is not None
    if not (turns and q and k and q[1:] == k[1:]):
        return forward(layer, *args, **kwargs)
    if parts := _projected(layer, args, kwargs):
        parts["q_proj"].norm, parts["k_proj"].norm = (q_norm, q), (k_norm, k)
        layer = with_parts(layer, q_norm=unchanged, k_norm=unchanged, **parts)
    elif has_settings(layer, layer._mixkern_state.settings):
        layer = with_parts(
            layer,
            q_norm=functools.partial(Unnormalized, q_norm, q),
            k_norm=functools.partial(Unnormalized, k_norm, k),
        )
    return forward(layer, *args, **kwargs)


def _projected(layer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Heads]:
    """Stand-ins for the projections, if this pass takes their results straight to attention."""
    form = layer._mixkern_state
    x: Any = kwargs.get("hidden_states")
    if args or not (layer.training and form.head_size and is_plain(x) and x.ndim == 3):
        return {}
    if kwargs.get("position_embeddings") is None:
        return {}
    for name in _CACHES:
        if kwargs.get(name) is not None:
            return {}
    # Only our attention function takes a `Mask`.
    if type(kwargs.get("attention_mask")) is not Mask or not has_settings(layer, form.settings):
        return {}
    found = project(x, [member(layer, name) for name in _PROJECTIONS], form.head_size)
    return dict(zip(_PROJECTIONS, map(Heads, found), strict=True)) if found else {}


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

    forward = inspect.unwrap(stock_forward(layer))
    changes: dict[str, Any] = dict.fromkeys(_rotations(forward)[1], turn)
    changes["ALL_ATTENTION_FUNCTIONS"] = SimpleNamespace(get_interface=lambda *_: attend)
    parts: dict[str, Any] = {
        name: lambda x, width=part.out_features: x.new_zeros(*x.shape[:-1], width)
        for name, part in layer.named_children()
        if probing.is_projection(part)
    }
    for name in "q_norm", "k_norm":
        parts[name] = functools.partial(Unnormalized, getattr(layer, name), gain)
    twin = probing.stand_in(stock_class(layer), probing.attributes(layer).items(), **parts)
    x, before = probing.waves(1, 2, 4), set(vars(twin))
    run: Any = _with_globals(forward, changes)
    run(twin, hidden_states=x, position_embeddings=(x, x), attention_mask=None)
    return seen == [(layer.q_norm, layer.k_norm)] and set(vars(twin)) == before


class _Noting(Heads):
    """Heads that note what is asked of them."""

    def __init__(self) -> None:
        self.asked: list[Any] = []

    def note(self, *what: Any) -> "_Noting":
        self.asked.append(what)
        return self

    def __call__(self, *args: Any) -> "_Noting":
        return self.note("project", *map(id, args))

    def view(self, *args: Any) -> "_Noting":
        return self.note("view", *(args[0] if len(args) == 1 else args))

    def transpose(self, *args: Any) -> "_Noting":
        return self.note("transpose", *args)


@probing.probe
def _head_size_if_passed_on(layer: Any, norms: bool) -> int | None:
    """It is found if q, k and v are only cut into heads on their way to rotation and attention."""
    forward, size = inspect.unwrap(stock_forward(layer)), layer.head_dim
    code, q, k, v = forward.__code__, _Noting(), _Noting(), _Noting()
    arguments = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
    if not _ARGUMENTS.union(_CACHES).issuperset(arguments):
        return None

    def turn(q: _Noting, k: _Noting, cos: Tensor, sin: Tensor, /) -> tuple[Heads, Heads]:
        return q.note("turn", 0), k.note("turn", 1)

    def attend(_: Any, q: _Noting, k: _Noting, v: _Noting, /, *args: Any, **kwargs: Any) -> Any:
        for place, heads in enumerate((q, k, v)):
            heads.note("attend", place)
        return x.new_zeros(2, 3, layer.q_proj.out_features // size, size), None

    changes: dict[str, Any] = dict.fromkeys(_rotations(forward)[1], turn)
    changes["ALL_ATTENTION_FUNCTIONS"] = SimpleNamespace(get_interface=lambda *_: attend)
    parts: dict[str, Any] = {"q_proj": q, "k_proj": k, "v_proj": v, "o_proj": lambda x: x}
    if norms:
        parts |= {"q_norm": lambda x: x.note("q_norm"), "k_norm": lambda x: x.note("k_norm")}
    twin = probing.stand_in(stock_class(layer), probing.attributes(layer).items(), **parts)
    x, before = probing.waves(2, 3, 4), set(vars(twin))
    run: Any = _with_globals(forward, changes)
    run(twin, hidden_states=x, position_embeddings=(x, x), attention_mask=None)

    cut, turned = [("project", id(x)), ("view", 2, 3, -1, size)], [("transpose", 1, 2)]
    for place, (heads, name) in enumerate(((q, "q_norm"), (k, "k_norm"))):
        own, end = [(name,)] * norms, [("turn", place), ("attend", place)]
        if heads.asked not in (cut + own + turned + end, cut + turned + own + end):
            return None
    return size if v.asked == [*cut, *turned, ("attend", 2)] and set(vars(twin)) == before else None


ROTARY = Adapter("mixkern.rotary", forward=rotate)
NORMS_AND_ROTARY = Adapter("mixkern.rotary, with its heads' norms", forward=normalize_and_rotate)
