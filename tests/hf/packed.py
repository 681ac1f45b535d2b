"""Tiny models on random packed weights, and the stock models on the values that they stand for."""

import copy

import torch
from torch import nn

import mixkern
from mixkern.hf import packed_linear, packed_weights
from mixkern.hf.adapters import experts
from tests.hf import tiny
from tests.ops.packed import packed


@torch.no_grad()
def pair(name, dense=None, stacks=None, patch=None, **settings):
    """`dense` and `stacks` are kinds of weight. `dense` may be a function of a layer's path."""
    stock = tiny.build(name, **({"num_hidden_layers": 2} if name in tiny.DENSE else {}) | settings)
    model = copy.deepcopy(stock)
    for path, layer in model.named_modules():
        twin = stock.get_submodule(path)
        if dense and isinstance(layer, nn.Linear) and "layers" in path:
            weight = packed(dense(path) if callable(dense) else dense, *layer.weight.shape)
            twin.weight.copy_(weight.dequantize())
            packed_weights.hold(layer, {"weight": weight})
            packed_linear.convert(layer, torch.float32)
        elif stacks and experts.replaces(layer):
            weights = {}
            for key in experts.projections(layer):
                values = getattr(twin, key).mT if layer.is_transposed else getattr(twin, key)
                weights[key] = packed(stacks, *values.shape)
                values.copy_(weights[key].dequantize())
            packed_weights.hold(layer, weights)
    mixkern.patch(model, **patch or {})
    return model, stock


def packed_layers(model):
    return [path for path, layer in model.named_modules() if packed_weights.is_packed(layer)]


@torch.no_grad()
def check_same(model, stock):
    ids, mask = tiny.batch("right", (9,))
    tiny.assert_close(tiny.logits(model, ids, mask), tiny.alone(stock, ids, mask))
