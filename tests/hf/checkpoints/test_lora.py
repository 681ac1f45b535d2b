"""An adapter on a quantized base is applied whole, or refused."""

import copy
import json

import pytest
import torch
from safetensors.torch import load_file, save_file

import mixkern
from tests.hf.checkpoints import written
from tests.hf.checkpoints.written import check_same, write
from tests.support import DEVICE

peft = pytest.importorskip("peft")

STACKS = dict(target_modules=["q_proj"], target_parameters=["mlp.experts.down_proj"])
# PEFT takes the names that experts had as linear layers to mean their stacks.
OLD_NAMES = dict(target_modules=["q_proj", "gate_proj", "up_proj", "down_proj"])
FOR_EXPERTS = [
    ("gpt_oss", STACKS),
    ("qwen3_moe", STACKS),
    ("qwen3_moe", OLD_NAMES),
    ("qwen3_moe", dict(target_modules="all-linear")),
    ("qwen3_moe", dict(target_modules=r".*\.(q_proj|down_proj)")),
    ("gpt_oss", dict(target_modules=["q_proj"], modules_to_save=["experts"])),
]
# PEFT's remarks on the targets and patterns for experts that it did not find.
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning:peft")
REFUSED = r"the adapter is for .*layers\.\d\.mlp\.experts"


def lora(**targets):
    return peft.LoraConfig(r=2, init_lora_weights=False, **copy.deepcopy(targets))


def load(folder):
    return mixkern.from_pretrained(folder).to(DEVICE)


def save_adapter(stock, base, **targets):
    """Train nothing, but save a random adapter; return its folder and the adapted stock model."""
    adapted = peft.get_peft_model(copy.deepcopy(stock), lora(**targets))
    adapted.save_pretrained(base / "adapter")
    return base / "adapter", adapted


@pytest.mark.parametrize("name, targets", FOR_EXPERTS)
def test_a_new_adapter_for_experts_is_refused_and_the_model_stays_whole(name, targets, tmp_path):
    stock, model = write(name, tmp_path), load(tmp_path)
    for add in (peft.get_peft_model, type(model).add_adapter):
        with pytest.raises(ValueError, match=REFUSED):
            add(model, lora(**targets))
    assert all(weight.requires_grad for weight in model.parameters())
    model.save_pretrained(tmp_path / "saved")
    check_same(load(tmp_path / "saved"), stock)


@pytest.mark.parametrize("name, targets", FOR_EXPERTS[:3])
def test_a_saved_adapter_for_experts_is_refused_by_every_route(name, targets, tmp_path):
    stock = write(name, tmp_path)
    folder, _ = save_adapter(stock, tmp_path, **targets)
    with pytest.raises(ValueError, match=REFUSED):
        mixkern.from_pretrained(folder)
    for route in (peft.PeftModel.from_pretrained, lambda model, x: model.load_adapter(x)):
        model = load(tmp_path)
        with pytest.raises(ValueError, match=REFUSED):
            route(model, str(folder))
        check_same(model, stock)


def test_an_adapters_tensors_set_by_hand_are_refused(tmp_path):
    folder, _ = save_adapter(write("qwen3_moe", tmp_path), tmp_path, **OLD_NAMES)
    model = peft.get_peft_model(load(tmp_path), peft.PeftConfig.from_pretrained(folder))
    with pytest.raises(ValueError, match=REFUSED):
        peft.set_peft_model_state_dict(model, peft.load_peft_weights(str(folder)))


def test_a_second_adapter_is_refused_and_the_first_stays(tmp_path):
    stock = write("gpt_oss", tmp_path)
    first, adapted = save_adapter(stock, tmp_path / "first", target_modules=["q_proj"])
    second, _ = save_adapter(stock, tmp_path / "second", **STACKS)
    model = peft.PeftModel.from_pretrained(load(tmp_path), first)
    with pytest.raises(ValueError, match=REFUSED):
        model.load_adapter(second, "second")
    with pytest.raises(ValueError, match=REFUSED):
        model.add_adapter("second", lora(**STACKS))
    assert list(model.peft_config) == ["default"]
    check_same(model, adapted)


def test_the_refusal_comes_before_the_bases_weights_are_read(tmp_path):
    folder, _ = save_adapter(write("gpt_oss", tmp_path), tmp_path, **STACKS)
    (tmp_path / "model.safetensors").unlink()
    with pytest.raises(ValueError, match=REFUSED):
        mixkern.from_pretrained(folder)


@pytest.mark.filterwarnings("ignore:Found missing adapter keys")
def test_an_adapter_whose_config_names_experts_but_that_has_no_tensors_for_them(tmp_path):
    stock = write("qwen3_moe", tmp_path)
    folder, adapted = save_adapter(stock, tmp_path, **OLD_NAMES)
    file = folder / "adapter_model.safetensors"
    save_file({k: x.clone() for k, x in load_file(file).items() if "experts" not in k}, file)
    for name, weight in adapted.named_parameters():
        if "experts" in name and "lora_B" in name:
            torch.nn.init.zeros_(weight)
    check_same(load(folder), adapted)
    check_same(peft.PeftModel.from_pretrained(load(tmp_path), folder), adapted)


@pytest.mark.parametrize("name", ["gpt_oss", "qwen3_moe"])
def test_an_adapters_folder_on_a_quantized_base(name, tmp_path):
    targets = dict(target_modules=["q_proj"], bias="all")  # gpt-oss's experts have biases
    folder, adapted = save_adapter(write(name, tmp_path), tmp_path, **targets)
    check_same(load(folder), adapted)


def test_an_adapters_folder_on_a_plain_base_may_be_for_experts(tmp_path):
    written.write_plain("qwen3_moe", tmp_path)
    folder, adapted = save_adapter(written.stock_from(tmp_path), tmp_path, **STACKS)
    check_same(load(folder), adapted)


@pytest.mark.parametrize("writer", [write, written.write_plain])
def test_an_adapter_for_an_offloaded_layer_is_refused(writer, tmp_path):
    folder, _ = save_adapter(writer("llama", tmp_path), tmp_path / "a", target_modules=["q_proj"])
    file = folder / "adapter_config.json"
    base = {"base_model_name_or_path": str(tmp_path)}
    file.write_text(json.dumps(json.loads(file.read_text()) | base))
    places = {"model": "disk", "lm_head": "cpu"}
    with pytest.raises(ValueError, match="q_proj, which device_map offloads"):
        mixkern.from_pretrained(folder, device_map=places, offload_folder=tmp_path / "off")


def test_expanded_experts_take_the_adapter(tmp_path):
    folder, adapted = save_adapter(write("gpt_oss", tmp_path), tmp_path, **STACKS)
    model = mixkern.from_pretrained(folder, quantization_config={"dequantize": True})
    check_same(model.to(DEVICE), adapted)


def test_shared_experts_can_be_named_alone(tmp_path):
    stock = write("deepseek_v32", tmp_path)
    targets = dict(target_modules=["shared_experts.down_proj", "mlp.down_proj"])
    folder, adapted = save_adapter(stock, tmp_path, **targets)
    model = peft.PeftModel.from_pretrained(load(tmp_path), folder, is_trainable=True)
    check_same(model, adapted)
