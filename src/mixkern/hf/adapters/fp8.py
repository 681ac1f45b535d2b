"""The adapter that trains a decoder layer's dense projections on FP8 products."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from mixkern._core.checks import autocast_dtype
from mixkern._versions.accelerate import is_offloaded
from mixkern._versions.torch import has_plain_weight, is_sharded, own_parameters
from mixkern.hf.adapters.adapter import Adapter, Layer
from mixkern.hf.options import Options
from mixkern.hf.packed_linear import PackedLinear
from mixkern.hf.patching.classes import is_replaced, is_wrapped, stock_forward
from mixkern.ops.fp8_linear import fp8_linear
from mixkern.ops.quant import Float8Cache
from mixkern.patch_report import Left

_DTYPES = (torch.bfloat16, torch.float32, torch.float16)
# Rounding would change which experts or keys these choose, or how they pool.
_SENSITIVE = {"gate", "router", "indexer", "compressor"}


def find(model: nn.Module, options: Options) -> Iterator[Layer | Left]:
    if not options.fp8:
        return
    decoder = [module for module in model.modules() if isinstance(module, PreTrainedModel)][-1]
    paths = {module: path for path, module in model.named_modules()}
    cache, narrowest = Float8Cache(share_inputs=True), min(128, decoder.config.hidden_size // 4)
    found = dict(pair for layer in _layers(decoder) for pair in _projections(layer))
    for linear, holder in found.items():
        adapter = _adapter(linear)
        path, kind = paths[linear], type(linear).__name__
        names = path.removesuffix(".base_layer").split(".")
        if _SENSITIVE.intersection(names):
            yield Left(path, kind, "routers, indexers and compressors are too sensitive for FP8")
        elif isinstance(linear, PackedLinear):
            yield Left(path, kind, "its weight is packed, and so is not trained")
        elif adapter is None or (is_wrapped(linear) and not is_replaced(linear)):
            yield Left(path, kind, "FP8 would pass its own forward by")
        elif not has_plain_weight(linear):
            yield Left(path, kind, f"FP8 does not take a {type(linear.weight).__name__} as weight")
        elif linear.weight.dtype not in _DTYPES:
            yield Left(path, kind, f"FP8 does not take weights in {linear.weight.dtype}")
        elif min(_features(linear)) < narrowest:
            yield Left(path, kind, "it is too narrow to gain from FP8")
        elif names[-1] == "kv_b_proj" and hasattr(holder, "indexer"):
            yield Left(path, kind, "sparse attention folds it into the queries, without FP8")
        else:
            yield Layer(path, linear, adapter, cache)


def cache_of(module: Any, *names: str) -> Float8Cache | None:
    """None if these weights are made or fetched for each pass: copies would undo that saving."""
    if is_sharded(module) or is_offloaded(module):
        return None
    for name in names:
        weight = own_parameters(module).get(name)
        if type(weight) is not nn.Parameter or hasattr(weight, "ds_id"):  # ZeRO-3's mark
            return None
    return module._mixkern_state


def run_linear(linear: Any, *args: Any, **kwargs: Any) -> Tensor:
    return _project(linear, False, args, kwargs)


def run_transposed(linear: Any, *args: Any, **kwargs: Any) -> Tensor:
    """For `Conv1D`, whose weight is (K, N)."""
    return _project(linear, True, args, kwargs)


def _project(linear: Any, transposed: bool, args: tuple, kwargs: dict[str, Any]) -> Tensor:
    if linear.training and len(args) == 1 and not kwargs:
        x, weight = args[0], linear.weight
        if _is_plain(x) and _is_plain(weight) and autocast_dtype(x) == autocast_dtype(weight):
            cache = cache_of(linear, "weight")
            return fp8_linear(x, weight.T if transposed else weight, linear.bias, cache=cache)
    return stock_forward(linear)(linear, *args, **kwargs)


def _is_plain(x: Any) -> bool:
    return type(x) in (Tensor, nn.Parameter) and x.dtype in _DTYPES


def _layers(decoder: nn.Module) -> list[nn.Module]:
    """So not the embeddings' projections, nor the head."""
    return [x for stack in decoder.modules() if isinstance(stack, nn.ModuleList) for x in stack]


def _projections(holder: nn.Module) -> Iterator[tuple[Any, nn.Module]]:
    """Each linear layer below it, and its holder. Of PEFT's wrappers, only what they wrap."""
    for child in holder.children():
        while hasattr(child, "base_layer"):
            child = child.get_submodule("base_layer")
        if isinstance(child, (nn.Linear, Conv1D)):
            yield child, holder
        else:
            yield from _projections(child)


def _features(linear: Any) -> tuple[int, int]:
    if isinstance(linear, nn.Linear):
        return linear.in_features, linear.out_features
    return linear.nx, linear.nf


def _adapter(linear: nn.Module) -> Adapter | None:
    forward = stock_forward(linear)
    if forward is nn.Linear.forward or forward.__qualname__ == "FalconLinear.forward":
        return LINEAR
    return TRANSPOSED if forward is Conv1D.forward else None


LINEAR = Adapter("mixkern.fp8_linear", forward=run_linear)
TRANSPOSED = Adapter("mixkern.fp8_linear", forward=run_transposed)
