"""A model whose dense layers stay packed gives what the stock model gives on their values."""

import copy
import io
import pickle

import pytest
import torch
from torch import nn

import mixkern
from mixkern.hf import packed_linear, packed_weights
from tests.hf import tiny
from tests.hf.batching import support as batching
from tests.hf.packed import check_same, packed_layers, pair
from tests.ops.packed import packed
from tests.support import DEVICE, randn

QUICK = ["llama", "mamba2", "deepseek_v32"]
OTHERS = [pytest.param(x, marks=pytest.mark.slow) for x in tiny.MODELS if x not in QUICK]


def layer():
    linear, weight = nn.Linear(64, 32, device=DEVICE), packed("nvfp4-halves", 32, 64)
    packed_weights.hold(linear, {"weight": weight})
    packed_linear.convert(linear, torch.float32)
    return linear, weight.dequantize()


def test_reading_the_weight_gives_its_values_and_leaves_it_packed():
    linear, values = layer()
    linear.weight.requires_grad = False
    assert (linear.weight.shape, linear.weight.dtype) == (values.shape, values.dtype)
    assert torch.equal(linear.weight.data.T, values.T)
    assert linear.bfloat16().weight.dtype == torch.bfloat16
    assert torch.equal(linear.weight, values.bfloat16())
    with pytest.raises(NotImplementedError, match="no address"):
        linear.weight.data_ptr()
    assert packed_weights.is_packed(linear)


@pytest.mark.parametrize(
    "write",
    [
        "linear.weight.data += change",
        "linear.weight.data = values + change",
        "linear.weight.data.copy_(values + change)",
        "linear.weight[:] = values + change",
        "linear.weight = nn.Parameter(values + change)",
        "torch.add(values, change.detach(), out=linear.weight)",
    ],
)
def test_writing_the_weight_makes_a_plain_layer(write):
    (linear, values), change = layer(), randn(32, 64).requires_grad_()
    exec(write)
    assert type(linear) is nn.Linear and linear.state_dict().keys() == {"weight", "bias"}
    assert linear.weight.is_leaf and torch.equal(linear.weight, values + change)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize(
    "write",
    [
        "linear.weight[0].zero_()",
        "linear.weight.data[:, 3:9].T[1].mul_(2)",
        "linear.weight.float().contiguous().view(torch.int32).bitwise_and_(-65536)",
        "first, second = linear.weight.chunk(2); first += 1; second.copy_(first)",
        "row = linear.weight[2]; linear.weight.add_(1); linear.weight[3] = row",
        "for row in linear.weight: row /= row.norm()",
        "row = linear.weight[2]; row.data += 1; row.data *= 2",
        "nn.init.eye_(linear.weight[4:8])",
        "nn.functional.relu(linear.weight, inplace=True)",
        "torch.neg(linear.weight[1], out=linear.weight[0])",
        "old = linear.weight.data; linear.weight.data = old + 1; linear.weight.data = old",
        "old = linear.weight; linear.weight = nn.Parameter(old + 1); linear.weight.add_(old)",
    ],
)
def test_views_of_the_weight_act_as_a_plain_layers_do(write, mode):
    (linear, values), stock = layer(), nn.Linear(64, 32, device=DEVICE)
    stock.weight.data = values
    with mode():
        for x in linear, stock:
            exec(write, globals(), {"linear": x})
    assert type(linear) is nn.Linear and torch.equal(linear.weight, stock.weight)


def test_copies_of_the_weight_are_plain_and_other_uses_of_a_view_are_refused():
    linear, values = layer()
    for x in linear.weight[1].clone(), copy.deepcopy(linear.weight[1]), linear.weight[1] * 1:
        assert type(x) is torch.Tensor and torch.equal(x.add_(1), values[1] + 1)
    for use in torch.Tensor.t_, nn.Parameter:
        with pytest.raises(NotImplementedError, match="clone it first"):
            use(linear.weight.data)
    if DEVICE == "cpu":
        with pytest.raises(ValueError, match="read-only"):
            linear.weight.numpy()[0] = 0
    assert packed_weights.is_packed(linear)


@pytest.mark.parametrize(
    ("take", "message"),
    [
        ("other.data = weight", "incompatible tensor type"),
        ("other.set_(weight)", "clone it first"),
        ("other = torch.tensor(weight)", "clone it first"),
        ("other = torch.as_tensor(weight, dtype=torch.float64)", "clone it first"),
        ("other = torch.asarray(weight, copy=True)", "clone it first"),
        ("other = weight.as_subclass(torch.Tensor)", "clone it first"),
        ("other = torch.vmap(torch.clone)(weight)", "clone it first"),
    ],
)
@pytest.mark.filterwarnings("ignore:To copy construct")
@torch.no_grad()
def test_taking_the_weights_memory_is_refused_and_its_data_gives_the_values(take, message):
    linear, values = layer()
    names = dict(other=nn.Parameter(torch.zeros_like(values)), weight=linear.weight)
    with pytest.raises(RuntimeError, match=message):
        exec(take, globals(), names)
    assert not names["other"].any()
    names["weight"] = linear.weight.data
    exec(take, globals(), names)
    assert torch.equal(names["other"].float(), values) and packed_weights.is_packed(linear)


def test_another_layer_can_copy_the_weight_but_not_be_tied_to_it():
    (linear, values), other = layer(), nn.Linear(64, 32, device=DEVICE)
    assert linear.weight.device == values.device and not linear.weight.is_meta
    with pytest.raises(TypeError, match="as parameter"):
        other.weight = linear.weight
    with pytest.raises(NotImplementedError, match="clone it first"):
        nn.Parameter(linear.weight)
    assert torch.equal(nn.Parameter(linear.weight, requires_grad=False), values)
    assert torch.equal(other.weight.data.copy_(linear.weight), values)
    assert packed_weights.is_packed(linear)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_the_memory_of_a_view_follows_later_writes(mode):
    (linear, values), other = layer(), torch.zeros(64, device=DEVICE)
    with mode():
        row = linear.weight[2]
    twin = pickle.loads(pickle.dumps(linear))
    linear.weight.add_(1)
    other.data = row
    assert torch.equal(other, values[2] + 1) and torch.equal(twin.weight, values)


@pytest.mark.parametrize("name", QUICK + OTHERS)
def test_training_and_generation(name):
    model, stock = pair(name, "block_fp8", "nvfp4-halves")
    before = packed_layers(model)
    tiny.check_generation(model, stock, (5, 2), 3)
    tiny.check_gradients(model.train(), stock.train(), "packed")
    assert packed_layers(model) == before != []


@batching.needs_engine
def test_generate_batch():
    model, stock = pair("llama", "int4")
    batching.check(batching.replies(model, batching.prompts((9, 1, 5)), 3), stock)


def test_the_fused_loss_and_fp8_training_leave_packed_layers_as_they_are():
    model, stock = pair("llama", "mxfp4")
    weight = packed("fp8-rows", *stock.lm_head.weight.shape)
    stock.lm_head.weight.data = weight.dequantize()
    packed_weights.hold(model.lm_head, {"weight": weight})
    packed_linear.convert(model.lm_head, torch.float32)
    report = mixkern.patch(model, fused_loss=True, fp8=True)
    assert "its weight is packed" in str(report)
    ids, _ = tiny.batch("right", (9,))
    ours, theirs = (x.train()(ids, labels=ids) for x in (model, stock))
    assert ours.logits is None and packed_weights.is_packed(model.lm_head)
    tiny.assert_close(ours.loss, theirs.loss)
    (ours.loss + theirs.loss).backward()
    tiny.assert_close(model.model.norm.weight.grad, stock.model.norm.weight.grad)


@pytest.mark.parametrize("name", ["llama", pytest.param("deepseek_v4", marks=pytest.mark.slow)])
def test_copies_casts_and_unpatch(name):
    model, stock = pair(name, "nvfp4-divided", "mxfp4")
    torch.save(model, file := io.BytesIO())
    file.seek(0)
    for twin in copy.deepcopy(model).double().float(), torch.load(file, weights_only=False):
        assert packed_layers(twin) == packed_layers(model)
        check_same(twin, stock)
    mixkern.unpatch(model.bfloat16())
    assert list(map(type, model.modules())) == list(map(type, stock.modules()))
    assert dict(model.named_buffers()).keys() == dict(stock.named_buffers()).keys()
    for key, weight in stock.bfloat16().named_parameters():
        assert torch.equal(model.get_parameter(key), weight)
        assert model.get_parameter(key).requires_grad
