"""The adapter for PEFT's LoRA layers, against PEFT's own."""

import copy
import pickle
from functools import partial
from unittest import mock

import pytest
import torch
from torch.utils.checkpoint import create_selective_checkpoint_contexts

import mixkern
from mixkern._core.accuracy import relative_error
from mixkern.hf.adapters import lora
from mixkern.hf.patching.classes import is_replaced
from tests.hf import tiny
from tests.support import DEVICE

peft = pytest.importorskip("peft")


def config(**settings):
    common = dict(r=4, lora_alpha=6, init_lora_weights=False, target_modules="all-linear")
    return peft.LoraConfig(**common | settings)


def adapted(model, **settings):
    torch.manual_seed(1)
    return peft.get_peft_model(model, config(**settings)).train()


def pair(dtype=torch.float32, **settings):
    """A patched model and a stock one, whose q, k and v have biases."""
    stock = adapted(tiny.build("qwen2", num_hidden_layers=1).to(dtype), **settings)
    return tiny.patched(stock), stock


def fused(model):
    """How many layers of a pass add LoRA inside their product."""
    with mock.patch.object(lora, "_project", wraps=lora._project) as project:
        model(tiny.batch()[0])
    return project.call_count


def compare(model, stock, is_idle=False):
    ids, outs = tiny.batch(lengths=(9, 9))[0], []
    for one in model, stock:
        one.enable_input_require_grads()
        torch.manual_seed(2)
        outs.append(one(ids).logits)
    tiny.assert_close(*outs)
    if not is_idle:
        tiny.compare_gradients(model, outs[0], stock, outs[1])


@pytest.mark.parametrize("patch_first", [False, True])
@pytest.mark.parametrize("keyword", [False, True])
def test_it_follows_the_keyword_before_or_after_peft(patch_first, keyword):
    model, (_, stock) = tiny.build("qwen2", num_hidden_layers=1), pair()
    if patch_first:
        mixkern.patch(model, lora=keyword)
    model = adapted(model)
    if not patch_first:
        assert len(tiny.on_mixkern(mixkern.patch(model, lora=keyword), "LoRA")) == 7 * keyword
    assert fused(model) == fused(pickle.loads(pickle.dumps(model))) == 7 * keyword
    compare(model, stock)
    mixkern.unpatch(model)
    assert not any(map(is_replaced, model.modules()))


def add_another(model):
    torch.manual_seed(3)
    model.add_adapter("other", config())
    model.base_model.set_adapter(["default", "other"])


def hook(path):
    def change(model):
        layer = model.base_model.model.model.layers[0].mlp.up_proj
        layer.get_submodule(path).register_forward_hook(lambda _, args, out: out.tanh())

    return change


@pytest.mark.parametrize(
    ("settings", "change", "count"),
    [
        (dict(lora_dropout=0.3), None, 7),
        (dict(use_rslora=True), None, 7),
        (dict(bias="all"), None, 4),
        (dict(lora_bias=True, target_modules=["q_proj"]), None, 0),
        (dict(use_dora=True), None, 0),
        ({}, add_another, 0),
        ({}, lambda model: model.merge_adapter(), 0),
        ({}, lambda model: model.disable_adapter_layers(), 0),
        ({}, lambda model: model.requires_grad_(), 0),
        ({}, hook("base_layer"), 6),
        ({}, hook("lora_B.default"), 6),
    ],
    ids=[
        *("dropout", "rsLoRA", "trained biases", "LoRA's bias", "DoRA", "two adapters", "merged"),
        *("disabled", "trained base", "hooked base", "hooked B"),
    ],
)
def test_variants(settings, change, count):
    model, stock = pair(**settings)
    for one in (model, stock) if change else ():
        change(one)
    assert fused(model) == count
    layer = model.base_model.model.model.layers[0].self_attn.q_proj
    compare(model, stock, layer.merged or layer.disable_adapters)


@pytest.mark.parametrize(
    ("settings", "change"),
    [
        (dict(use_dora=True), None),
        (dict(lora_bias=True), None),
        ({}, add_another),
        ({}, lambda model: model.merge_adapter()),
    ],
    ids=["DoRA", "LoRA's bias", "two adapters", "merged"],
)
def test_the_report_names_the_layers_that_run_pefts_code(settings, change):
    model = adapted(tiny.build("qwen2", num_hidden_layers=1), target_modules=["q_proj"], **settings)
    if change:
        change(model)
    report = mixkern.patch(model)
    assert any(entry.name.endswith("q_proj") for entry in report.left)
    assert len(tiny.on_mixkern(report, "LoRA")) == fused(model)


def test_the_report_leaves_a_weight_of_a_tensor_subclass():
    class Quantized(torch.Tensor):
        pass

    model = adapted(tiny.build("qwen2", num_hidden_layers=1), target_modules=["q_proj"])
    base = model.base_model.model.model.layers[0].self_attn.q_proj.base_layer
    base.weight = torch.nn.Parameter(base.weight.detach().as_subclass(Quantized), False)
    left = [entry.name.rpartition(".")[2] for entry in mixkern.patch(model, fp8=True).left]
    assert left == ["q_proj", "base_layer"]


def test_selective_checkpointing_may_keep_the_products():
    model, stock = pair()
    products = [torch.ops.aten.mm.default, torch.ops.aten.addmm.default]
    contexts = partial(create_selective_checkpoint_contexts, products)
    model.gradient_checkpointing_enable({"use_reentrant": False, "context_fn": contexts})
    compare(model, stock)


def test_float32_adapters_on_a_16_bit_base_compute_in_float32_without_autocast():
    model, stock = pair(torch.bfloat16)
    layers = [x.base_model.model.model.layers[0].mlp.up_proj for x in (model, stock)]
    x = torch.randn(2, 9, 64, dtype=torch.bfloat16, device=DEVICE)
    assert layers[0].lora_A["default"].weight.dtype == torch.float32
    assert torch.equal(layers[0](x), layers[1](x))


def test_autocast_is_as_exact_as_pefts():
    model, stock = pair(torch.bfloat16)
    exact, ids = copy.deepcopy(stock).float(), tiny.batch(lengths=(33, 33))[0]

    def gradients(one):
        with torch.autocast(DEVICE, torch.bfloat16, enabled=one is not exact):
            assert one is not model or fused(one) == 7
            loss = one(ids, labels=ids).loss
        loss.backward()
        return torch.cat([x.grad.flatten() for x in one.parameters() if x.requires_grad])

    ours, theirs, expected = map(gradients, (model, stock, exact))
    assert ours.dtype == torch.float32
    assert relative_error(ours, expected) <= 1.2 * relative_error(theirs, expected)


@pytest.mark.slow
@pytest.mark.compiles
def test_it_compiles():
    model, stock = pair()
    ids = tiny.batch(lengths=(9,))[0]
    out = torch.compile(model, fullgraph=True, backend="aot_eager")(ids, use_cache=False).logits
    tiny.compare_gradients(model, out, stock, stock(ids).logits)
