"""Which experts are replaced, and what the report says of the others."""

import copy
import importlib
import inspect
import re
from pathlib import Path
from unittest import mock

import pytest
import torch
import transformers

import mixkern
import mixkern.hf
from mixkern.hf.adapters import experts
from tests.hf import tiny
from tests.support import DEVICE


@pytest.mark.parametrize("name", tiny.MODELS)
def test_no_layer_of_a_replaceable_kind_is_left(name):
    model = tiny.build(name)
    report = mixkern.patch(model)
    replaced = {entry.name for entry in report.replaced}
    for path, module in model.named_modules():
        if type(module).__name__.endswith(("Attention", "Mixer", "MambaLayer", "Experts")):
            assert path in replaced
    assert all(entry.layer.endswith("MLP") for entry in report.left)


@pytest.mark.parametrize(
    ("activation", "operation"),
    [
        ("gelu", "moe_experts"),
        ("gelu_pytorch_tanh", "moe_experts"),
        ("gelu_new", "moe_experts"),
        ("relu", "grouped_matmul"),
    ],
)
def test_experts_take_any_activation(activation, operation):
    stock = tiny.build("mixtral", hidden_act=activation, num_local_experts=4, num_hidden_layers=1)
    model = copy.deepcopy(stock)
    assert tiny.on_mixkern(mixkern.patch(model), operation) == ["model.layers.0.mlp.experts"]
    tiny.check_gradients(model, stock, "left")


def test_the_name_reaches_the_experts_of_a_model_that_is_not_patched():
    stock = tiny.build("mixtral", num_local_experts=4, num_hidden_layers=1)
    model, (ids, _) = copy.deepcopy(stock), tiny.batch(lengths=(9,))
    model.set_experts_implementation("mixkern")
    with mock.patch.object(experts, "moe_experts", wraps=mixkern.moe_experts) as op:
        tiny.assert_close(model(ids).logits, stock(ids).logits)
    assert op.call_count == 1


def registered():
    """Each class that goes through transformers' registry of experts, and its module."""
    for path in sorted(Path(transformers.__file__).parent.glob("models/*/modeling_*.py")):
        pattern = r"@use_experts_implementation.*\n(?:@.*\n)*class (\w+)"
        for name in re.findall(pattern, path.read_text("utf-8")):
            marks = () if path.parent.name in ("ergo", "hy_v4") else pytest.mark.slow
            yield pytest.param(path.parent.name, path.stem, name, marks=marks, id=name)


class Settings:
    """Small sizes under any of the names that configs give them."""

    _experts_implementation = "eager"

    def __getattr__(self, name):
        if name.startswith("_"):
            raise AttributeError(name)
        if name.endswith("limits"):
            return [1.2]
        if "act" in name:
            return "silu"
        if "limit" in name or "eps" in name or "alpha" in name:
            return 1.2
        return 32 if "size" in name or "dim" in name else 4


@pytest.mark.parametrize(("folder", "file", "name"), list(registered()))
def test_every_class_in_the_registry(folder, file, name):
    module = importlib.import_module(f"transformers.models.{folder}.{file}")
    cls = getattr(module, name)
    more = {"layer_idx": 0} if "layer_idx" in inspect.signature(cls.__init__).parameters else {}
    stock = cls(Settings(), **more).to(DEVICE)
    for weight in stock.parameters():
        torch.nn.init.normal_(weight, std=0.3)
    ours = copy.deepcopy(stock)
    ours.config._experts_implementation = "mixkern"
    weights, ids = torch.rand(9, 4, device=DEVICE).topk(2)
    hidden = torch.randn(9, 32, device=DEVICE)
    out, expected = (layer(hidden, ids, weights) for layer in (ours, stock))
    tiny.assert_close(out, expected)
    tiny.compare_gradients(ours, out, stock, expected)
