"""Checkpoints that `from_pretrained` reads, and what it does with their quantized weights."""

import copy
from functools import partial

import pytest
import torch
from transformers import FineGrainedFP8Config, Mxfp4Config

import mixkern
from mixkern._core.accuracy import relative_error
from tests.hf import tiny
from tests.hf.checkpoints import written
from tests.hf.checkpoints.written import check_same, check_same_experts, editing, stock_from, write
from tests.support import DEVICE

BOTH = ["gpt_oss", "qwen3_moe"]


def load(folder, **options):
    return mixkern.from_pretrained(folder, **options).to(DEVICE)


def expert_bytes(model):
    return sum(x.nbytes for key, x in model.state_dict().items() if ".experts." in key)


@pytest.mark.parametrize("name", [name for name in written.CHECKPOINTS if name != "llama"])
def test_experts_stay_small_and_frozen_and_are_saved_byte_for_byte(name, tmp_path):
    stock, model = write(name, tmp_path), load(tmp_path)
    check_same(model, stock)
    assert expert_bytes(model) < 0.26 * expert_bytes(stock)
    assert all("bias" in key for key, _ in model.named_parameters() if ".experts." in key)

    model.save_pretrained(tmp_path / "saved", max_shard_size="200KB")
    check_same_experts(tmp_path, tmp_path / "saved")
    check_same(load(tmp_path / "saved"), stock)


@pytest.mark.parametrize("name", ["gpt_oss", "deepseek_v32"])
def test_generation_and_gradients(name, tmp_path):
    stock, model = write(name, tmp_path), load(tmp_path)
    tiny.check_generation(model, stock)
    ids, mask = tiny.batch()
    tiny.logits(model, ids, mask).square().sum().backward()
    tiny.alone(stock, ids, mask).square().sum().backward()
    for name, weight in model.named_parameters():
        if "o_proj" in name:
            tiny.assert_close(weight.grad, stock.get_parameter(name).grad, name)


@pytest.mark.parametrize("name", ["gpt_oss", "mixtral"])
def test_casts_leave_the_experts_alone(name, tmp_path):
    stock, model = write(name, tmp_path), load(tmp_path)
    copy.deepcopy(model).bfloat16().save_pretrained(tmp_path / "saved")
    check_same_experts(tmp_path, tmp_path / "saved")

    half = mixkern.from_pretrained(tmp_path, dtype=torch.bfloat16)
    assert {x.dtype for x in half.parameters()} == {torch.bfloat16}
    assert expert_bytes(half) <= expert_bytes(model)

    again = load(tmp_path / "saved", dtype=torch.float32)
    again.load_state_dict(model.state_dict())
    check_same(again, stock)
    assert {x.device.type for x in model.to("meta").state_dict().values()} == {"meta"}


@pytest.mark.parametrize("name", BOTH)
def test_unpatch_expands(name, tmp_path):
    stock, model = write(name, tmp_path), load(tmp_path)
    mixkern.unpatch(model)
    assert model.state_dict().keys() == stock.state_dict().keys()
    model.save_pretrained(tmp_path / "saved")
    for key, weight in stock_from(tmp_path / "saved").state_dict().items():
        assert relative_error(weight, stock.state_dict()[key]) < 1e-6, key


@pytest.mark.parametrize(
    "name, config", [("gpt_oss", Mxfp4Config), ("qwen3_moe", FineGrainedFP8Config)]
)
def test_dequantize_expands_the_experts_on_the_way(name, config, tmp_path):
    stock = write(name, tmp_path)
    model = load(tmp_path, quantization_config=config(dequantize=True))
    assert dict(model.named_parameters()).keys() == dict(stock.named_parameters()).keys()
    model.save_pretrained(tmp_path / "saved")
    check_same(stock_from(tmp_path / "saved"), stock)


def test_a_quantization_config_does_not_change_the_reader(tmp_path):
    stock = write("qwen3_moe", tmp_path)
    check_same(load(tmp_path, quantization_config=FineGrainedFP8Config()), stock)
    with pytest.raises(ValueError, match="in fp8, and quantization_config is for mxfp4"):
        load(tmp_path, quantization_config=Mxfp4Config())


def test_a_dense_fp8_model_is_expanded_and_saved_as_a_plain_one(tmp_path):
    stock, model = write("llama", tmp_path), load(tmp_path)
    assert all(weight.requires_grad for weight in model.parameters())
    model.save_pretrained(tmp_path)  # over the files that it came from
    check_same(model, stock)
    check_same(stock_from(tmp_path), stock)


def test_experts_saved_under_the_models_own_names(tmp_path):
    stock = write("mixtral", tmp_path)
    load(tmp_path).save_pretrained(tmp_path / "saved", save_original_format=False)
    assert "model.layers.0.mlp.experts.down_proj_scale_inv" in written.read(tmp_path / "saved")
    check_same(load(tmp_path / "saved"), stock)


def test_a_layer_whose_experts_were_left_unquantized(tmp_path):
    def quantize(key, weight):
        return ({key: weight}, weight) if "layers.0.mlp" in key else written.fp8(key, weight)

    stock, model = write("qwen3_moe", tmp_path, quantize), load(tmp_path)
    check_same(model, stock)
    model.save_pretrained(tmp_path / "saved")
    check_same_experts(tmp_path, tmp_path / "saved")


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float8_e8m0fnu])
def test_fp8_scales_in_other_dtypes(dtype, tmp_path):
    stock = write("qwen3_moe", tmp_path, partial(written.fp8, scale_dtype=dtype))
    check_same(load(tmp_path), stock)


def test_mxfp4_scales_stored_as_e8m0(tmp_path):
    stock = write("gpt_oss", tmp_path)
    with editing(tmp_path) as tensors:
        tensors |= {k: x.view(torch.float8_e8m0fnu) for k, x in tensors.items() if "_scales" in k}
    check_same(load(tmp_path), stock)


def test_fp8_scales_under_deepseek_v4s_name(tmp_path):
    stock = write("mixtral", tmp_path)
    with editing(tmp_path) as tensors:
        for key in list(tensors):
            tensors[key.replace("weight_scale_inv", "scale")] = tensors.pop(key)
    check_same(model := load(tmp_path), stock)
    model.save_pretrained(tmp_path / "saved")
    check_same_experts(tmp_path, tmp_path / "saved")


@pytest.mark.parametrize("name", BOTH)
def test_quantized_weights_in_a_bin_file(name, tmp_path):
    stock = write(name, tmp_path)
    torch.save(written.read(tmp_path), tmp_path / "pytorch_model.bin")
    (tmp_path / "model.safetensors").unlink()
    check_same(load(tmp_path), stock)


def test_a_draft_layer_and_scales_of_activations_are_left_out(tmp_path):
    stock = write("qwen3_moe", tmp_path)
    with editing(tmp_path) as tensors:
        last = {key: x.clone() for key, x in tensors.items() if "layers.1." in key}
        tensors |= {key.replace("layers.1.", "layers.2."): x for key, x in last.items()}
        tensors["model.layers.0.mlp.experts.0.up_proj.input_scale"] = torch.ones(())
        tensors["model.layers.0.self_attn.k_proj.k_scale"] = torch.ones(())
    model, info = mixkern.from_pretrained(tmp_path, output_loading_info=True)
    assert "model.layers.2.self_attn.q_proj.weight" in info["unexpected_keys"]
    check_same(model.to(DEVICE), stock)


def test_a_plain_checkpoint_is_loaded_and_patched(tmp_path):
    stock = tiny.build("bamba")
    stock.save_pretrained(tmp_path)
    model = load(tmp_path)
    assert model.config._attn_implementation == "mixkern"
    check_same(model, stock)


def test_tied_weights_and_names_without_the_prefix(tmp_path):
    stock = tiny.build("gpt2")
    stock.transformer.save_pretrained(tmp_path)
    assert "wte.weight" in written.read(tmp_path)
    check_same(load(tmp_path), stock)
