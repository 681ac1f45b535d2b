"""PEFT on packed layers gives what it gives on the stock model with the same values."""

import copy
import io

import pytest
import torch

import mixkern
from mixkern._core.accuracy import relative_error
from mixkern._versions.torch import cpu_allocations
from mixkern.bench.measure import peak_bytes
from mixkern.hf.adapters import routed
from tests.bench.support import CPU
from tests.hf import tiny
from tests.hf.packed import check_same, packed_layers, pair
from tests.support import DEVICE, randn

peft = pytest.importorskip("peft")

STACKS = dict(target_modules=["q_proj"], target_parameters=["gate_up_proj", "experts.down_proj"])
DENSE = dict(target_modules=["q_proj", "down_proj"])
QWEN = dict(num_hidden_layers=2, num_experts=4, num_experts_per_tok=2, moe_intermediate_size=32)
SETTINGS = {"qwen3_moe": QWEN}
slow = pytest.mark.slow
on_cpu = pytest.mark.skipif(DEVICE != "cpu", reason="it counts the CPU's allocations")


def models(name, dense=None, stacks="mxfp4", **options):
    return pair(name, dense, stacks, **SETTINGS.get(name, {}) | options)


def lora(**options):
    defaults = dict(r=2, lora_alpha=1, init_lora_weights=False)
    return peft.LoraConfig(**defaults | copy.deepcopy(options))


def adapted(model, stock, **options):
    """Both with the same adapter, which has to have the same names and shapes in both."""
    model, stock = (peft.get_peft_model(x, lora(**options)) for x in (model, stock))
    ours, theirs = map(peft.get_peft_model_state_dict, (model, stock))
    assert {k: x.shape for k, x in ours.items()} == {k: x.shape for k, x in theirs.items()}
    peft.set_peft_model_state_dict(model, theirs)
    return model, stock


@pytest.mark.parametrize(
    ("name", "dense", "stacks", "options"),
    [
        ("llama", "int4", None, DENSE),
        ("llama", "block_fp8", None, DENSE | dict(use_dora=True)),
        ("gpt_oss", None, "mxfp4", STACKS),
        ("gpt_oss", None, None, STACKS),
        ("qwen3_moe", "block_fp8", "block_fp8", dict(target_modules="all-linear")),
        ("qwen3_moe", None, "int4", dict(target_modules=["gate_proj", "up_proj"])),
        pytest.param("qwen3_moe", None, "fp8-rows", dict(target_modules=".*down_proj"), marks=slow),
        pytest.param(
            "deepseek_v4", "block_fp8", "mxfp4", STACKS | {"target_modules": []}, marks=slow
        ),
        pytest.param(
            "nemotron_h",
            None,
            "nvfp4-divided",
            STACKS | dict(target_parameters=["experts.up_proj", "experts.down_proj"]),
            marks=slow,
        ),
    ],
)
def test_gradients_and_merging(name, dense, stacks, options):
    model, stock = adapted(*models(name, dense, stacks), **options)
    before = packed_layers(model)
    tiny.check_gradients(model.train(), stock.train(), "packed")
    assert packed_layers(model) == before
    assert all(x.grad is not None for x in model.parameters() if x.requires_grad)
    merged = model.eval().merge_and_unload()
    check_same(merged, stock.eval())
    assert not any(x.requires_grad for x in merged.parameters())


@pytest.mark.parametrize("safe_merge", [False, True])
def test_merging_can_be_undone_and_follows_a_cast(safe_merge):
    model, stock = adapted(*models("gpt_oss", "nvfp4-halves"), **STACKS)
    narrow = copy.deepcopy(model).bfloat16().merge_and_unload(safe_merge=safe_merge)
    assert {x.dtype for x in narrow.parameters()} == {torch.bfloat16}
    model.base_model.merge_adapter(safe_merge=safe_merge)
    check_same(model, stock)
    model.unmerge_adapter()
    check_same(model, stock)
    with model.disable_adapter(), stock.disable_adapter():
        check_same(model, stock)


@pytest.mark.parametrize("init", ["pissa", "olora", "orthogonal"])
def test_an_initialisation_that_reads_or_writes_the_base(init):
    model, stock = models("llama", "block_fp8")
    model = peft.get_peft_model(model, lora(**DENSE, init_lora_weights=init))
    check_same(model, stock)
    assert all(x.requires_grad == ("lora_" in key) for key, x in model.named_parameters())


@pytest.mark.parametrize(
    "options",
    [
        dict(target_modules=["q_proj"], modules_to_save=["experts", "o_proj"]),
        dict(target_modules=[], target_parameters=["q_proj.weight", "experts.down_proj_bias"]),
    ],
)
def test_what_has_to_be_a_parameter_is_expanded(options):
    model, stock = adapted(*models("gpt_oss", "int4"), **options)
    tiny.check_gradients(model.train(), stock.train(), "packed")
    assert any(path.endswith("k_proj") for path in packed_layers(model))


@pytest.mark.parametrize("name", ["gpt_oss", "qwen3_moe"])
def test_an_adapter_moves_both_ways_by_every_route(name, tmp_path):
    model, stock = models(name, "block_fp8")
    trained = peft.get_peft_model(copy.deepcopy(model), lora(**STACKS))
    trained.save_pretrained(tmp_path / "ours")
    stock = peft.PeftModel.from_pretrained(stock, tmp_path / "ours")
    check_same(trained, stock)
    stock.save_pretrained(tmp_path / "stock")
    for options in {}, {"low_cpu_mem_usage": True}:
        base = copy.deepcopy(model)
        check_same(peft.PeftModel.from_pretrained(base, tmp_path / "stock", **options), stock)
    added = copy.deepcopy(model)
    added.add_adapter(lora(**STACKS))
    peft.set_peft_model_state_dict(added, added_state(stock))
    model.load_adapter(str(tmp_path / "stock"))
    for twin in added, model:
        check_same(twin, stock)
        assert len(packed_layers(twin)) == len(packed_layers(trained))


def added_state(stock):
    state = peft.get_peft_model_state_dict(stock)
    return {key.removeprefix("base_model.model."): x for key, x in state.items()}


def test_several_adapters_copies_and_unpatch(tmp_path):
    model, stock = adapted(*models("gpt_oss", patch=dict(lora=False)), **STACKS)
    stock.add_adapter("second", lora(**STACKS, r=3))
    stock.save_pretrained(tmp_path)
    model.load_adapter(tmp_path / "second", "second")
    for names in ["second"], ["default", "second"]:
        for x in model, stock:
            x.base_model.set_adapter(names)
        check_same(model, stock)
    with model.disable_adapter(), stock.disable_adapter():
        check_same(model, stock)
    torch.save(model, file := io.BytesIO())
    file.seek(0)
    model = torch.load(file, weights_only=False)
    assert len(tiny.on_mixkern(mixkern.patch(model, lora=False), "routed tokens")) == 4
    check_same(model, stock)
    mixkern.unpatch(model)
    check_same(model, stock)
    assert all("lora_" in key for key, x in model.named_parameters() if x.requires_grad)


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_under_autocast_with_float32_adapters(reentrant):
    model, stock = models("gpt_oss", "int4", num_experts_per_tok=4)  # so that no choice can flip
    model, stock = adapted(model.bfloat16(), stock, **STACKS)
    ids, _ = tiny.batch("right", (33,))

    def gradients(model, mixed=True):
        model.train().zero_grad()
        with torch.autocast(DEVICE, torch.bfloat16, enabled=mixed):
            loss = model(ids, labels=ids, use_cache=False).loss
        loss.backward()
        return torch.cat([x.grad.flatten() for x in model.parameters() if x.requires_grad])

    expected, plain = gradients(stock, False), gradients(model)
    assert plain.dtype == torch.float32
    bound = 2 * relative_error(gradients(stock.bfloat16()), expected)
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    assert max(relative_error(x, expected) for x in (plain, gradients(model))) < bound < 0.2


@pytest.mark.slow
@pytest.mark.compiles
def test_a_compiled_model():
    model, stock = adapted(*models("gpt_oss", "int4", num_hidden_layers=1), **STACKS)
    ids, _ = tiny.batch("right", (9,))
    out = torch.compile(model.train(), backend="aot_eager", fullgraph=True)(ids, use_cache=False)
    tiny.compare_gradients(model, out.logits, stock, stock.train()(ids, use_cache=False).logits)


@pytest.mark.parametrize("name", ["gpt_oss", "silu", "gelu_tanh"])
def test_the_activation_and_its_gradient_where_a_limit_holds(name):
    x = (4 * randn(9, 48)).requires_grad_()
    exact = x.double()
    gate, up = (exact[:, ::2], exact[:, 1::2]) if name == "gpt_oss" else exact.chunk(2, 1)
    gate, up = gate.clamp(max=3), up.clamp(-3, 3)
    expected = {
        "gpt_oss": gate * torch.sigmoid(1.702 * gate) * (up + 1),
        "silu": gate * torch.sigmoid(gate) * up,
        "gelu_tanh": torch.nn.functional.gelu(gate, approximate="tanh") * up,
    }[name]
    out, dout = routed.activate(name, 3.0, x), randn(9, 24)
    assert relative_error(out, expected) < 1e-6
    grads = (torch.autograd.grad(y, x, dout.to(y.dtype))[0] for y in (out, expected))
    assert relative_error(*grads) < 1e-6


def layer_and_inputs(T, **settings):
    model = peft.get_peft_model(
        models("gpt_oss", num_hidden_layers=1, **settings)[0], lora(**STACKS)
    )
    layer = model.get_base_model().model.layers[0].mlp.experts
    weights, ids = randn(T, layer.num_experts).softmax(1).topk(2)
    return layer, (randn(T, 64).requires_grad_(), ids, weights.requires_grad_())


@on_cpu
def test_only_the_up_projections_result_is_kept_for_the_backward_pass():
    layer, inputs = layer_and_inputs(T := 2048)
    out = []
    held = sum(cpu_allocations(lambda: out.append(layer(*inputs))))
    wide, narrowest = 2 * T * 64 * 4, 2 * T * 32 * 4  # the second is the activation
    assert 0 <= held - wide - inputs[0].nbytes < narrowest


@on_cpu
def test_no_experts_update_is_formed():
    layer, inputs = layer_and_inputs(4, num_local_experts=64, intermediate_size=256)
    stack = 64 * 256 * 64 * 4  # the smaller of the two
    assert peak_bytes(lambda: layer(*inputs).sum().backward(), CPU) < stack / 2
