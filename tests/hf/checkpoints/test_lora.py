"""An adapter on a quantized checkpoint is applied whole."""

import copy
import json

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import Trainer, TrainingArguments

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
    ("qwen3_moe", OLD_NAMES),
    ("qwen3_moe", dict(target_modules="all-linear")),
    ("gpt_oss", dict(target_modules=["q_proj"], modules_to_save=["experts"])),
]


def lora(**targets):
    return peft.LoraConfig(**dict(r=2, init_lora_weights=False) | copy.deepcopy(targets))


def load(folder, **options):
    return mixkern.from_pretrained(folder, **options).to(DEVICE)


def save_adapter(stock, base, **targets):
    """Train nothing, but save a random adapter; return its folder and the adapted stock model."""
    adapted = peft.get_peft_model(copy.deepcopy(stock), lora(**targets))
    adapted.save_pretrained(base / "adapter")
    return base / "adapter", adapted


@pytest.mark.parametrize("name, targets", FOR_EXPERTS)
def test_a_saved_adapter_for_experts_loads_by_every_route(name, targets, tmp_path):
    folder, adapted = save_adapter(write(name, tmp_path), tmp_path, **targets)
    check_same(load(folder, packed="all"), adapted)
    check_same(peft.PeftModel.from_pretrained(load(tmp_path), folder), adapted)


def test_an_adapter_for_single_experts_as_older_transformers_had_them(tmp_path):
    stock = write("qwen3_moe", tmp_path)
    config = lora(target_modules=["gate_proj", "up_proj", "down_proj"])
    config.save_pretrained(folder := tmp_path / "adapter")
    tensors = {}
    for key, x in written.read(tmp_path).items():
        if ".experts." in key and key.endswith("proj.weight"):
            path, (N, K) = f"base_model.model.{key.removesuffix('.weight')}", x.shape
            tensors[f"{path}.lora_A.weight"] = torch.randn(2, K) * K**-0.5
            tensors[f"{path}.lora_B.weight"] = torch.randn(N, 2) * 0.1
    save_file(tensors, folder / "adapter_model.safetensors")
    adapted = peft.PeftModel.from_pretrained(stock, folder)
    check_same(peft.PeftModel.from_pretrained(load(tmp_path), folder), adapted)
    (model := load(tmp_path)).load_adapter(str(folder))
    check_same(model, adapted)


@pytest.mark.filterwarnings("ignore:Found missing adapter keys")
@pytest.mark.filterwarnings("ignore::RuntimeWarning:peft")
@pytest.mark.parametrize("options", [{}, {"lora_dropout": 0.1}, {"use_dora": True}], ids=str)
def test_an_adapter_whose_config_names_experts_but_that_has_no_tensors_for_them(options, tmp_path):
    stock = write("qwen3_moe", tmp_path)
    folder, adapted = save_adapter(stock, tmp_path, target_modules=["q_proj"], **options)
    file, adapted = folder / "adapter_config.json", adapted.eval()
    named = {"init_lora_weights": True, "target_parameters": ["gate_up_proj", "down_proj"]}
    file.write_text(json.dumps(json.loads(file.read_text()) | named))
    if "use_dora" in options:
        with pytest.raises(ValueError, match="DoRA, whose magnitudes"):
            load(folder)
    else:
        check_same(load(folder), adapted)
    check_same(peft.PeftModel.from_pretrained(load(tmp_path), folder), adapted)


@pytest.mark.parametrize(
    "name, targets",
    [
        ("llama", dict(target_modules=["q_proj"])),
        ("gpt_oss", STACKS),
        ("qwen3_moe", STACKS),
        ("gpt_oss", dict(target_modules=[], target_parameters=["0.mlp.experts.down_proj"])),
        ("qwen3_moe", dict(target_modules=[], target_parameters=["0.mlp.experts.down_proj"])),
    ],
)
def test_a_merged_model_is_saved_and_loaded(name, targets, tmp_path):
    folder, adapted = save_adapter(write(name, tmp_path), tmp_path, **targets)
    model = peft.PeftModel.from_pretrained(load(tmp_path, packed="all"), folder)
    model.merge_and_unload().save_pretrained(tmp_path / "merged")
    check_same(load(tmp_path / "merged"), adapted)


def test_trainer_trains_experts_adapters_and_saves_them(tmp_path):
    stock = write("gpt_oss", tmp_path)
    model = peft.get_peft_model(load(tmp_path), lora(**STACKS, init_lora_weights=True))
    rows = [{"input_ids": ids, "labels": ids} for ids in torch.randint(3, 90, (2, 9))]
    options = dict(max_steps=2, learning_rate=0.05, report_to="none", use_cpu=DEVICE == "cpu")
    trainer = Trainer(model, TrainingArguments(tmp_path / "out", **options), train_dataset=rows)
    trainer.train()
    trainer.save_model()
    saved = load_file(tmp_path / "out" / "adapter_model.safetensors")
    assert [x.any() for key, x in saved.items() if "experts.lora_B" in key] == [True] * 3
    check_same(model.eval(), peft.PeftModel.from_pretrained(stock, tmp_path / "out"))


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
