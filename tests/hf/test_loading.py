"""`from_pretrained` on small checkpoints in gpt-oss's MXFP4 layout and DeepSeek's block-FP8 one."""

import copy
import json

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

import mixkern
from mixkern._core.accuracy import relative_error
from tests.hf import tiny
from tests.support import DEVICE

E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
WIDE = dict(moe_intermediate_size=128, hidden_size=160)
FP8 = dict(quant_method="fp8", activation_scheme="dynamic", weight_block_size=[128, 128])
CHECKPOINTS = {
    "gpt_oss": ({}, dict(quant_method="mxfp4")),
    "deepseek_v32": (WIDE, FP8),
}


def mxfp4(key, weight):
    """Random stored tensors for a weight, and the values that they stand for."""
    if not key.endswith(("experts.gate_up_proj", "experts.down_proj")):
        return {key: weight}, weight
    E, K, N = weight.shape
    codes, scales = torch.randint(16, (E, N, K // 32, 32)), torch.randint(121, 124, (E, N, K // 32))
    values = E2M1[codes % 8] * (1 - codes // 8 * 2) * 2.0 ** (scales[..., None] - 127)
    blocks = codes[..., ::2] + 16 * codes[..., 1::2]
    return {f"{key}_blocks": blocks.byte(), f"{key}_scales": scales.byte()}, values.flatten(2).mT


def fp8(key, weight):
    if not key.endswith("proj.weight") or "weights_proj" in key:
        return {key: weight}, weight
    N, K = weight.shape
    scales = (1 + torch.rand(-(-N // 128), -(-K // 128))) / 400
    spread = scales.repeat_interleave(128, 0).repeat_interleave(128, 1)[:N, :K]
    data = (weight / spread).clamp(-448, 448).to(torch.float8_e4m3fn)
    return {key: data, f"{key}_scale_inv": scales}, data.float() * spread


def stock_from(folder):
    options = dict(attn_implementation="eager", experts_implementation="eager")
    return AutoModelForCausalLM.from_pretrained(folder, **options).to(DEVICE)


def write(name, folder):
    """Write a quantized checkpoint, and return the stock model with the same values."""
    settings, quantization = CHECKPOINTS[name]
    tiny.build(name, **settings).save_pretrained(folder)
    file, quantize = folder / "model.safetensors", mxfp4 if name == "gpt_oss" else fp8
    stored, values = {}, {}
    for key, weight in load_file(file).items():
        tensors, value = quantize(key, weight.clone())
        stored |= tensors
        values[key] = value.contiguous()
    save_file(values, file, {"format": "pt"})
    stock = copy.deepcopy(stock_from(folder))
    save_file(stored, file, {"format": "pt"})
    edit_config(folder, quantization_config=quantization)
    return stock


def edit_config(folder, **settings):
    file = folder / "config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | settings))


@pytest.fixture(params=CHECKPOINTS)
def stock(request, tmp_path):
    return write(request.param, tmp_path)


@pytest.fixture
def model(stock, tmp_path):
    return mixkern.from_pretrained(tmp_path).to(DEVICE)


def expert_bytes(model):
    return sum(x.nbytes for key, x in model.state_dict().items() if ".experts." in key)


def test_experts_stay_small_and_frozen(model, stock):
    assert expert_bytes(model) < 0.26 * expert_bytes(stock)
    assert all("bias" in key for key, _ in model.named_parameters() if ".experts." in key)
    assert {x.device.type for x in model.to("meta").state_dict().values()} == {"meta"}


def test_generation_and_gradients(model, stock):
    tiny.check_generation(model, stock)
    ids, mask = tiny.batch()
    tiny.logits(model, ids, mask).square().sum().backward()
    tiny.alone(stock, ids, mask).square().sum().backward()
    for name, weight in model.named_parameters():
        if "o_proj" in name:
            tiny.assert_close(weight.grad, stock.get_parameter(name).grad, name)


def test_experts_are_saved_byte_for_byte_even_after_a_cast(model, stock, tmp_path):
    copy.deepcopy(model).bfloat16().save_pretrained(tmp_path / "saved")
    before, after = (load_file(f / "model.safetensors") for f in (tmp_path, tmp_path / "saved"))
    keys = {key for key in before if ".experts." in key and "bias" not in key}
    assert keys and keys == {key for key in after if ".experts." in key and "bias" not in key}
    for key in keys:
        assert before[key].dtype == after[key].dtype
        assert torch.equal(before[key].view(torch.uint8), after[key].view(torch.uint8))

    half = mixkern.from_pretrained(tmp_path, dtype=torch.bfloat16)
    assert half.lm_head.weight.dtype == half.model.layers[0].self_attn.o_proj.weight.dtype
    assert half.dtype == torch.bfloat16 and expert_bytes(half) <= expert_bytes(model)

    again = mixkern.from_pretrained(tmp_path / "saved", dtype=torch.float32).to(DEVICE)
    again.load_state_dict(model.state_dict())
    tiny.check_logits(again, stock, "left")


@torch.no_grad()
def test_unpatch_expands(model, stock, tmp_path):
    mixkern.unpatch(model)
    assert model.state_dict().keys() == stock.state_dict().keys()
    model.save_pretrained(tmp_path / "saved")
    for key, weight in stock_from(tmp_path / "saved").state_dict().items():
        assert relative_error(weight, stock.state_dict()[key]) < 1e-6, key


def test_missing_scales_are_refused(stock, tmp_path):
    tensors = load_file(tmp_path / "model.safetensors")
    kept = {k: x.clone() for k, x in tensors.items() if not ("1.mlp" in k and "scale" in k)}
    save_file(kept, tmp_path / "model.safetensors", {"format": "pt"})
    with pytest.raises(ValueError, match=r"lacks the quantized model\.layers\.1\.mlp\.experts"):
        mixkern.from_pretrained(tmp_path)


def test_other_block_sizes_are_refused(tmp_path):
    write("deepseek_v32", tmp_path)
    edit_config(tmp_path, quantization_config=dict(quant_method="fp8", weight_block_size=[1, 32]))
    with pytest.raises(ValueError, match="weight_block_size"):
        mixkern.from_pretrained(tmp_path)


def test_a_plain_checkpoint_is_loaded_and_patched(tmp_path):
    stock = tiny.build("bamba")
    stock.save_pretrained(tmp_path)
    model = mixkern.from_pretrained(tmp_path).to(DEVICE)
    assert model.config._attn_implementation == "mixkern"
    tiny.check_logits(model, stock, "left")


def test_other_architectures_are_refused_before_their_weights_are_read(tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "bloom"}')
    with pytest.raises(ValueError, match="bloom is not among"):
        mixkern.from_pretrained(tmp_path)
