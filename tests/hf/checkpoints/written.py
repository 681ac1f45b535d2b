"""Tiny checkpoints in the published layouts, and the stock models on the values they stand for."""

import copy
import json
from contextlib import contextmanager

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM

from mixkern.hf.architectures import config_refusal
from tests.hf import tiny
from tests.support import DEVICE

E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6], dtype=torch.float64)
FP8 = dict(quant_method="fp8", activation_scheme="dynamic", weight_block_size=[128, 128])
MXFP4 = dict(quant_method="mxfp4")
# 160 leaves a part of a block at each matrix's edge.
WIDE = dict(moe_intermediate_size=128, hidden_size=160)
SHORT = dict(num_hidden_layers=2, num_experts_per_tok=2)
CHECKPOINTS = {
    "gpt_oss": ({}, MXFP4),
    "deepseek_v32": (WIDE, FP8),
    "deepseek_v4": (dict(moe_intermediate_size=128, intermediate_size=128), FP8),
    "llama": (dict(hidden_size=160, num_hidden_layers=2), FP8),
    "mixtral": (dict(SHORT, intermediate_size=128, num_local_experts=4), FP8),
    "nemotron_h": ({}, FP8),
    "qwen3_moe": (dict(WIDE, **SHORT, num_experts=4), FP8),
}
MATRICES = ("proj.weight", "w1.weight", "w2.weight", "w3.weight", "wq_a.weight", "wo_a.weight")


def mxfp4(key, weight):
    """Random stored tensors for a weight, and the values that they stand for."""
    if not key.endswith(("experts.gate_up_proj", "experts.down_proj")):
        return {key: weight}, weight
    E, K, N = weight.shape
    codes, scales = torch.randint(16, (E, N, K // 32, 32)), torch.randint(121, 124, (E, N, K // 32))
    values = E2M1[codes % 8] * (1 - codes // 8 * 2) * 2.0 ** (scales[..., None] - 127)
    blocks = codes[..., ::2] + 16 * codes[..., 1::2]
    return {f"{key}_blocks": blocks.byte(), f"{key}_scales": scales.byte()}, values.flatten(2).mT


def fp8(key, weight, scale_dtype=torch.float32):
    if not key.endswith(MATRICES) or "weights_proj" in key:
        return {key: weight}, weight
    N, K = weight.shape
    scales = ((1 + 3 * torch.rand(-(-N // 128), -(-K // 128))) / 400).to(scale_dtype)
    spread = scales.double().repeat_interleave(128, 0).repeat_interleave(128, 1)[:N, :K]
    data = (weight / spread).clamp(-448, 448).to(torch.float8_e4m3fn)
    return {key: data, f"{key}_scale_inv": scales}, data.double() * spread


def stock_from(folder, **options):
    options |= dict(attn_implementation="eager", experts_implementation="eager")
    return AutoModelForCausalLM.from_pretrained(folder, **options).to(DEVICE)


def write_plain(name, folder):
    if "transformers" in (reason := config_refusal(AutoConfig.for_model(name)) or ""):
        pytest.skip(reason)
    stock = tiny.build(name, **CHECKPOINTS[name][0])
    stock.save_pretrained(folder)
    return stock


def write(name, folder, quantize=None, quantization=None):
    """Write a quantized checkpoint, and return the stock model with the same values."""
    quantization = quantization or CHECKPOINTS[name][1]
    quantize = quantize or (mxfp4 if quantization is MXFP4 else fp8)
    write_plain(name, folder)
    stored = {}
    with editing(folder) as values:
        for key, weight in values.items():
            tensors, value = quantize(key, weight)
            stored |= tensors
            values[key] = value.to(weight.dtype).contiguous()
    stock = copy.deepcopy(stock_from(folder))  # its tensors are views of the file
    save_file(stored, folder / "model.safetensors", {"format": "pt"})
    edit_config(folder, quantization_config=quantization)
    return stock


def read(folder):
    files = folder.glob("*.safetensors")
    return {key: x.clone() for file in files for key, x in load_file(file).items()}


@contextmanager
def editing(folder):
    yield (tensors := read(folder))
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})


def edit_config(folder, **settings):
    file = folder / "config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | settings))


@torch.no_grad()
def check_same(model, stock):
    """One short pass: these tests are about the weights, not the kernels."""
    ids = torch.randint(3, tiny.VOCAB, (1, 9), device=DEVICE)
    tiny.assert_close(model(ids, use_cache=False).logits, stock(ids, use_cache=False).logits)


def check_same_experts(before, after):
    """Two folders hold the experts under the same names, in the same dtypes and bytes."""
    before, after = (
        {key: x for key, x in read(folder).items() if ".experts." in key and "bias" not in key}
        for folder in (before, after)
    )
    assert before and before.keys() == after.keys()
    for key, tensor in before.items():
        assert (tensor.dtype, tensor.shape) == (after[key].dtype, after[key].shape), key
        assert torch.equal(tensor.view(torch.uint8), after[key].view(torch.uint8)), key
