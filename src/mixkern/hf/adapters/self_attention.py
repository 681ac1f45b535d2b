"""An attention layer in training that only projects, turns, attends and projects again.

Its stock code transposes each of q, k and v back and forth, with an autograd node every time.
This does the same work on (B, T, H, D), in one function that can be replayed.
"""

import functools
import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

import torch.nn.functional as F
from torch import Tensor

from mixkern._core.replay import replayed
from mixkern._versions.torch import member
from mixkern.hf.adapters import probing, rotation
from mixkern.hf.adapters.attention import attend_heads
from mixkern.hf.adapters.norm import Gain
from mixkern.hf.adapters.plain import has_settings, is_plain
from mixkern.hf.adapters.projections import operands_of, project
from mixkern.hf.inputs.masks import Mask
from mixkern.hf.patching.classes import stock_class, stock_forward
from mixkern.ops.attention import attention

_PROJECTIONS = "q_proj", "k_proj", "v_proj", "o_proj"
_NORMS = "q_norm", "k_norm"
_OPTIONS = "scaling", "dropout", "softcap", "s_aux"  # those that `attention.attend` reads
_CACHES = "cache", "past_key_values"
_ARGUMENTS = {"self", "hidden_states", "position_embeddings", "attention_mask", *_CACHES}


class Form(NamedTuple):
    settings: dict[str, Any]
    head_size: int
    options: tuple[tuple[str, Any], ...]  # for `mixkern.attention`


def run(
    layer: Any, form: Form, turn: Any, gains: tuple[Gain, Gain] | None, inputs: dict[str, Any]
) -> Tensor | None:
    """The layer's output, or None if this call needs its stock code."""
    x: Any = inputs.get("hidden_states")
    angles = inputs.get("position_embeddings")
    # Only our attention function takes a `Mask`.
    if type(mask := inputs.get("attention_mask")) is not Mask or type(angles) is not tuple:
        return None
    for name in *_CACHES, *_OPTIONS:
        if inputs.get(name) is not None:
            return None
    if not (layer.training and is_plain(x) and x.ndim == 3 and has_settings(layer, form.settings)):
        return None
    if (operands := operands_of(x, [member(layer, name) for name in _PROJECTIONS])) is None:
        return None
    weights: tuple[Tensor | None, ...] = None, None
    norm = None
    if gains is not None:
        weights, norm = (gains[0].weight, gains[1].weight), gains[0][1:]
    block = _block(form.head_size, form.options, turn, norm)
    if mask.segments is None and mask.images is None and mask.lengths == (x.shape[1],) * 2:
        return block(x, *angles, *weights, *operands, **mask.arguments(x.device))
    return block(x, *angles, *weights, *operands, mask=mask)


@functools.cache
def _block(head_size: int, options: Any, turn: Any, norm: Any) -> Callable[..., Tensor | None]:
    form = rotation.form_of(turn)

    @replayed
    def block(x: Tensor, cos: Tensor, sin: Tensor, *weights: Any, **masking: Any) -> Tensor | None:
        if form is None or not rotation.takes_angles(form, cos, sin, x.shape[0], x.shape[1]):
            return None
        q_gain, k_gain, *operands, weight, bias = weights
        if (heads := project(x, operands, head_size)) is None:
            return None
        q, k, v = heads
        del heads  # without norms, nothing else keeps q and k once they are turned
        gains = norm and (Gain(q_gain, *norm), Gain(k_gain, *norm))
        q, k = rotation.turn_heads(form, q, k, cos, sin, gains)
        if "mask" in masking:
            out = attend_heads(q, k, v, masking["mask"], dict(options))
        else:
            out = attention(q, k, v, **dict(options), **masking)
        return F.linear(out.flatten(2), weight, bias)

    return block


class _Noting:
    """Stands for a tensor, and notes what is asked of it. Whatever computes with it fails."""

    def __init__(self) -> None:
        self.asked: list[tuple[Any, ...]] = []

    def note(self, *what: Any) -> "_Noting":
        self.asked.append(what)
        return self

    def __call__(self, x: Any) -> "_Noting":
        return self.note("project", id(x))

    def view(self, *shape: Any) -> "_Noting":
        return self.note("view", *(shape[0] if len(shape) == 1 else shape))

    reshape = view

    def transpose(self, *axes: int) -> "_Noting":
        return self.note("transpose", *axes)

    def contiguous(self) -> "_Noting":
        return self


class _Config:
    """A config may change after `patch`, so a layer may read only what `attend` ignores."""

    _attn_implementation, sliding_window = None, object()

    def __getattr__(self, name: str) -> Any:
        raise LookupError(name)


@probing.probe
def form_of(layer: Any, norms: bool, over: Callable[..., Any]) -> Form | None:
    """`over(turn, attend)` is its code with another rotation and attention function."""
    code = inspect.unwrap(stock_forward(layer)).__code__
    if not _ARGUMENTS.issuperset(code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]):
        return None
    own = [*layer.parameters(recurse=False), *layer.buffers(recurse=False)]
    if own or dict(layer.named_children()).keys() != {*_PROJECTIONS, *_NORMS * norms}:
        return None
    q, k, v, mixed, out = (_Noting() for _ in range(5))
    x, cos, sin, mask = probing.waves(2, 3, 4), _Noting(), _Noting(), _Noting()
    given: dict[str, Any] = {}

    def turn(q: _Noting, k: _Noting, *angles: Any) -> tuple[_Noting, _Noting]:
        assert angles == (cos, sin)
        return q.note("turn", 0), k.note("turn", 1)

    def attend(_: Any, *args: _Noting, **kwargs: Any) -> tuple[_Noting, None]:
        assert args == (q, k, v, mask)
        for heads in args[:3]:
            heads.note("attend")
        given.update({name: kwargs[name] for name in _OPTIONS if kwargs.get(name) is not None})
        return mixed, None

    parts: dict[str, Any] = dict(zip(_PROJECTIONS, (q, k, v, out), strict=True))
    parts |= {name: functools.partial(_normalized, name) for name in _NORMS * norms}
    settings = probing.settings_of(layer)
    twin = probing.stand_in(stock_class(layer), settings, config=_Config(), **parts)
    before = dict(vars(twin))
    forward = over(turn, attend)
    results = forward(twin, hidden_states=x, position_embeddings=(cos, sin), attention_mask=mask)

    cut, turned = [("project", id(x)), ("view", 2, 3, -1, layer.head_dim)], [("transpose", 1, 2)]
    for place, heads in enumerate((q, k)):
        norm, end = [(_NORMS[place],)] * norms, [("turn", place), ("attend",)]
        if heads.asked not in (cut + norm + turned + end, cut + turned + norm + end):
            return None
    expected = [[*cut, *turned, ("attend",)], [("view", 2, 3, -1)], [("project", id(mixed))], []]
    if [v.asked, mixed.asked, out.asked, cos.asked + sin.asked + mask.asked] != expected:
        return None
    is_simple = all(type(value) in (int, float) for value in given.values())
    if results != (out, None) or vars(twin) != before or not is_simple:
        return None
    options = {"scale" if name == "scaling" else name: value for name, value in given.items()}
    return Form(dict(settings), layer.head_dim, tuple(options.items()))


def _normalized(name: str, heads: _Noting) -> _Noting:
    return heads.note(name)
