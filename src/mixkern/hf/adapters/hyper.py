"""The adapters for hyper-connections, and for the decoder layers that mix their streams."""

import functools
import inspect
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers.modeling_layers import GradientCheckpointingLayer

from mixkern._core.backends import LIMITS
from mixkern._core.checks import autocast_dtype
from mixkern._core.portable import unit_rms
from mixkern.hf.adapters import norm, probing
from mixkern.hf.adapters.adapter import Adapter, Layer
from mixkern.hf.adapters.plain import (
    has_settings,
    is_bare,
    is_cpu_step,
    is_plain,
    keeping_dtype,
    sole_input,
    with_parts,
)
from mixkern.hf.options import Options
from mixkern.hf.patching.classes import has_own_forward, stock_class, stock_forward
from mixkern.ops.hyper import hyper_collapse, hyper_mix
from mixkern.patch_report import Left

_READ_AT_EACH_CALL = ("hc_mult", "hc_sinkhorn_iters", "hc_eps")


class Form(NamedTuple):
    norm_class: Any
    norm: norm.Form
    settings: dict[str, Any]


class Mixing(NamedTuple):
    connections: tuple[str, ...]
    settings: dict[str, Any]


def find(model: nn.Module, options: Options) -> Iterator[Layer | Left]:
    if not options.hyper_connections:
        return
    for path, module in model.named_modules():
        state: Any
        if _is_connection(module):
            adapter, state = COLLAPSE, _form_of(module)
            reason = "its weights are not those of mixkern.hyper_collapse"
        elif isinstance(module, GradientCheckpointingLayer) and (names := _connections(module)):
            adapter, state = MIX, _mixing_of(module, names)
            reason = "it does not mix its streams as mixkern.hyper_mix does"
        else:
            continue
        if has_own_forward(module):
            state, reason = None, probing.OWN_FORWARD
        yield (
            Layer(path, module, adapter, state)
            if state
            else Left(path, type(module).__name__, reason)
        )


def collapse(module: Any, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor, Tensor]:
    x = sole_input(args, kwargs)
    if x is None or is_cpu_step(x) or not _is_as_probed(module):
        return stock_forward(module)(module, *args, **kwargs)
    weights = module.fn, module.base, module.scale
    if x.ndim != 4 or x.shape[2] != module.hc_mult or not all(map(is_plain, weights)):
        return stock_forward(module)(module, x)
    norm_eps = getattr(module.input_norm, module._mixkern_state.norm.eps)
    with keeping_dtype(x):
        return hyper_collapse(
            x, *weights, iterations=module.hc_sinkhorn_iters, eps=module.hc_eps, norm_eps=norm_eps
        )


def run_layer(layer: Any, *args: Any, **kwargs: Any) -> Tensor:
    stock, mixing = stock_forward(layer), layer._mixkern_state
    stays_stock = torch.compiler.is_compiling() or (args and is_cpu_step(args[0]))
    if stays_stock or not has_settings(layer, mixing.settings):
        return stock(layer, *args, **kwargs)
    return stock(_deferring(layer, mixing.connections), *args, **kwargs)


class _Term:
    """post or comb, and what the layer multiplies it by. The work waits until two are added.

    It ignores the axes and dtypes that it is given, which the probe has seen to be right.
    """

    def __init__(self, weights: Tensor, values: Any = None) -> None:
        self.weights, self.values = weights, values

    def to(self, *_: Any) -> "_Term":
        return self

    unsqueeze = transpose = to

    def __mul__(self, branch: Tensor) -> "_Term":
        return _Term(self.weights, branch)

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any, kwargs: Any = None) -> Any:
        return _Term(args[0].weights, args[1]) if function is torch.matmul else NotImplemented

    def __add__(self, kept: "_Term") -> Tensor:
        x, branch, post, comb = kept.values, self.values, self.weights, kept.weights
        if not _fits(x, branch, post, comb):
            return post.to(x.dtype)[..., None] * branch + comb.to(x.dtype).mT @ x
        with keeping_dtype(x):
            return hyper_mix(x, branch.squeeze(-2).to(x.dtype), post, comb)


def _fits(x: Tensor, branch: Tensor, post: Tensor, comb: Tensor) -> bool:
    """Whether the stock sum would broadcast nothing else, and would have the streams' dtype."""
    if not all(map(is_plain, (x, branch, post, comb))):
        return False
    *tokens, N, D = x.shape
    if (branch.shape, post.shape, comb.shape) != ((*tokens, 1, D), (*tokens, N), (*tokens, N, N)):
        return False
    return x.dtype == torch.float32 or x.dtype == branch.dtype == autocast_dtype(x)


def _deferring(layer: nn.Module, names: tuple[str, ...]) -> Any:
    """A twin of the layer. The connections are still called, so their hooks see tensors."""
    return with_parts(layer, **{x: functools.partial(_defer, getattr(layer, x)) for x in names})


def _defer(connection: nn.Module, streams: Tensor) -> tuple[_Term, _Term, Tensor]:
    post, comb, collapsed = connection(streams)
    return _Term(post), _Term(comb), collapsed


def _is_connection(module: nn.Module) -> bool:
    return stock_class(module).__name__.endswith("HyperConnection")


def _connections(layer: nn.Module) -> tuple[str, ...]:
    """Its children that are connections, or that wrap one as PEFT does."""
    children = layer.named_children()
    return tuple(name for name, x in children if any(map(_is_connection, x.modules())))


def _is_as_probed(module: Any) -> bool:
    form, skipped = module._mixkern_state, module.input_norm
    if stock_forward(skipped) is not form.norm_class.forward or not is_bare(skipped):
        return False
    unchanged = has_settings(module, form.settings) and has_settings(skipped, form.norm.settings)
    return unchanged and module.hc_sinkhorn_iters >= 1


def _form_of(module: Any) -> Form | None:
    skipped = getattr(module, "input_norm", None)
    if skipped is None or (form := norm.form_of(skipped)) is None or form.offset is not None:
        return None
    forward, settings = stock_forward(module), probing.settings_of(module)
    if not _collapses(stock_class(module), forward, settings):
        return None
    others = tuple(x for x in settings if x[0] not in _READ_AT_EACH_CALL)
    return Form(stock_class(skipped), form, probing.read_by(forward, others))


@functools.cache
@probing.probe
def _collapses(cls: type, forward: Any, settings: probing.Settings) -> bool:
    def agrees(N: int, iterations: int, eps: float, size: float) -> bool:
        x, M = probing.waves(2, 5, N, 7), N * (N + 2)
        weights = {
            "fn": probing.waves(M, N * 7, phase=0.3) / N,
            "base": probing.waves(M, phase=0.6) * size,
            "scale": probing.waves(3, phase=0.9),
        }
        changes = dict(zip(_READ_AT_EACH_CALL, (N, iterations, eps), strict=True)) | weights
        module = probing.stand_in(
            cls, settings, input_norm=lambda x: unit_rms(x, 0.5)[0], **changes
        )
        expected = hyper_collapse(
            x, **weights, iterations=iterations, eps=eps, norm_eps=0.5, backend="reference"
        )
        pairs = zip(forward(module, x), expected, strict=True)
        dtypes = [y.dtype for y in forward(module, x.bfloat16())]
        widened = dtypes == [torch.float32, torch.float32, torch.bfloat16]
        return widened and all(probing.agree(*pair, 1e-5) for pair in pairs)

    N, iterations, eps = (dict(settings)[name] for name in _READ_AT_EACH_CALL)
    # A large eps shows where it is added, and large logits show a clamp.
    return agrees(N, iterations, eps, 1.0) and agrees(3, 2, 0.1, 1.0) and agrees(4, 1, 1e-6, 40.0)


def _mixing_of(layer: nn.Module, connections: tuple[str, ...]) -> Mixing | None:
    parts, settings = tuple(name for name, _ in layer.named_children()), probing.settings_of(layer)
    cls, forward = stock_class(layer), stock_forward(layer)
    if (deciding := probing.deciding(forward, settings)) is None:
        return None
    mixes = any(_mixes(cls, forward, settings, parts, connections, extras) for extras in (1, 2, 0))
    return Mixing(connections, deciding) if mixes else None


@functools.cache
@probing.probe
def _mixes(
    cls: type,
    forward: Any,
    settings: probing.Settings,
    parts: tuple[str, ...],
    connections: tuple[str, ...],
    extras: int,
) -> bool:
    """Whether the layer gives the same with `_Term`s as with tensors.

    `extras` counts what its attention returns besides the output.
    """
    forward = inspect.unwrap(forward)
    x = probing.waves(2, 5, 3, 7)

    def part(name: str, *args: Any, **kwargs: Any) -> Any:
        given, phase = [*args, *kwargs.values()], parts.index(name)
        assert not any(isinstance(value, _Term) for value in given)
        hidden = next(filter(torch.is_tensor, given))
        if name in connections:
            post, comb = probing.waves(2, 5, 3, phase=phase), probing.waves(2, 5, 3, 3, phase=phase)
            return post, comb, hidden[:, :, 0]
        out = (hidden + phase).sin()
        return (out, *[None] * extras) if extras and "attn" in name else out

    def run(layer: Any, x: Tensor) -> Any:
        out = forward(layer, x)
        return out[0] if isinstance(out, tuple) and all(y is None for y in out[1:]) else out

    layer = probing.stand_in(cls, settings, **{n: functools.partial(part, n) for n in parts})
    twin = _deferring(layer, connections)
    before = set(vars(twin))
    same = probing.agree(run(twin, x), run(layer, x), 1e-5) and set(vars(twin)) == before
    return same and run(layer, x.bfloat16()).dtype == torch.bfloat16


def _sizes(module: Any) -> list[tuple[str, int, int]]:
    counts = [x.hc_mult for x in module.modules() if _is_connection(x) and hasattr(x, "hc_mult")]
    return [("number of streams", count, LIMITS["hyper_mix"]["N"]) for count in counts]


COLLAPSE = Adapter("mixkern.hyper_collapse", _sizes, collapse)
MIX = Adapter("mixkern.hyper_mix", _sizes, run_layer)
