"""Routers that choose experts by a softmax, for a step of decoding. Elsewhere they stay stock."""

import functools
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from mixkern._versions.torch import own_modules, own_parameters
from mixkern.hf.adapters import probing
from mixkern.hf.adapters.plain import is_plain
from mixkern.hf.patching.classes import has_own_forward, stock_class, stock_forward
from mixkern.ops.linear_step import linear_step
from mixkern.ops.route import route


def rule_of(router: nn.Module) -> dict[str, Any] | None:
    """The arguments with which `route` computes what it does, if there are any."""
    if "top_k" not in vars(router) or router.training:
        return None
    if own_modules(router) or has_own_forward(router):
        return None
    weights = {name: x for name, x in own_parameters(router).items() if x is not None}
    if weights.keys() - {"bias"} != {"weight"} or not all(map(is_plain, weights.values())):
        return None
    # The layer's index would make each router a new case.
    settings = tuple(x for x in probing.settings_of(router) if x[0] != "layer_idx")
    shape = weights["weight"].shape
    return _rule(stock_class(router), stock_forward(router), settings, shape, "bias" in weights)


def choose(router: Any, hidden: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    rule = rule_of(router)
    assert rule is not None
    rows = hidden.reshape(-1, hidden.shape[-1])
    logits = linear_step(rows, router.weight, own_parameters(router).get("bias"))
    ids, weights = route(logits, **rule)
    return logits, weights, ids


@functools.cache
@probing.probe
def _rule(
    cls: type, forward: Any, settings: probing.Settings, shape: tuple[int, int], biased: bool
) -> dict[str, Any] | None:
    (E, D), topk = shape, dict(settings)["top_k"]
    x, weight = probing.waves(16, D), probing.waves(E, D, phase=1.0) * 4 / D**0.5
    bias = probing.waves(E, phase=2.0) if biased else None

    def run(dtype: torch.dtype) -> tuple[Tensor, Tensor, Tensor]:
        given = {"weight": weight.to(dtype), "bias": None if bias is None else bias.to(dtype)}
        return forward(probing.stand_in(cls, settings, **given, training=False), x.to(dtype))

    logits, weights, ids = run(torch.float32)
    # One that widens its logits would choose other experts than it does after rounding them.
    if run(torch.bfloat16)[0].dtype != torch.bfloat16:
        return None
    if not probing.agree(logits, F.linear(x, weight, bias), 1e-5):
        return None
    for normalize in True, False:
        found, scores = route(logits, topk, normalize=normalize)
        if torch.equal(found, ids) and probing.agree(weights, scores, 1e-7):
            return {"topk": topk, "normalize": normalize}
    return None
