"""What the config and the keywords decide, before any weights are read."""

import json
import shutil
import socket
from pathlib import Path

import pytest
import torch
from transformers import AutoConfig, GenerationConfig

import mixkern
from mixkern.hf.packed_weights import is_packed
from tests.hf import tiny
from tests.hf.checkpoints import written
from tests.hf.checkpoints.written import FP8, MXFP4, check_same, edit_config, editing, write
from tests.support import DEVICE
from tests.test_docs import ROOT, samples

MXFP8 = dict(num_bits=8, type="float", strategy="group", group_size=32)
MIXED = dict(quant_algo="MIXED_PRECISION", quantized_layers={"x": dict(quant_algo="MXFP8")})
BLOCKS = dict(num_bits=8, type="float", strategy="block", block_structure=[64, 64])
REMOTE = {"AutoConfig": "remote.Config", "AutoModelForCausalLM": "remote.Model"}


def compressed(format, weights):
    groups = {"group_0": dict(targets=["Linear"], weights=weights)}
    return dict(quant_method="compressed-tensors", format=format, config_groups=groups)


def write_config(folder, **settings):
    """With no weights beside it, reaching for them would be an OSError."""
    sizes = tiny.COMMON | written.CHECKPOINTS["qwen3_moe"][0]
    AutoConfig.for_model("qwen3_moe", **sizes).save_pretrained(folder)
    edit_config(folder, **settings)


@pytest.mark.parametrize(
    "quantization, settings, words",
    [
        (dict(quant_method="modelopt", quant_algo="INT4_AWQ"), {}, "ModelOpt's INT4_AWQ"),
        (dict(quant_algo="NVFP4", group_size=32), {}, "group_size is 32"),
        (MIXED, {}, "ModelOpt's MXFP8"),
        (dict(quant_method="mxfp8"), {}, "the mxfp8 layout"),
        (dict(quant_method="next_years"), {}, "the next_years layout"),
        (compressed("mxfp8-quantized", MXFP8), {}, "compressed-tensors' MXFP8"),
        (compressed("float-quantized", BLOCKS), {}, "compressed-tensors experts need"),
        (FP8 | dict(weight_block_size=[1, 32]), {}, "weight_block_size is"),
        (dict(quant_method="fp8", activation_scheme="static"), {}, "weight_block_size is None"),
        (FP8 | dict(fmt="e5m2"), {}, "e5m2"),
        (FP8 | dict(moe_quant_algo="INT4"), dict(expert_dtype="fp4"), "ModelOpt's INT4"),
        (FP8, dict(moe_intermediate_size=96), "width is 96"),
        (MXFP4, {}, "mxfp4 layout only for"),
        (None, dict(model_type="bloom"), "bloom is not among"),
        (None, dict(hidden_size="wide"), "hidden_size"),
    ],
)
def test_refused_by_the_config_alone(quantization, settings, words, tmp_path):
    write_config(tmp_path, quantization_config=quantization, **settings)
    with pytest.raises(ValueError, match=words):
        mixkern.from_pretrained(tmp_path)


def test_an_older_modelopt_export_is_known_by_its_own_file(tmp_path):
    write_config(tmp_path)
    (tmp_path / "hf_quant_config.json").write_text('{"quantization": {"quant_algo": "INT8"}}')
    with pytest.raises(ValueError, match="ModelOpt's INT8"):
        mixkern.from_pretrained(tmp_path)


def test_packed_experts_are_not_split_over_ranks(tmp_path):
    write_config(tmp_path, quantization_config=FP8)
    with pytest.raises(ValueError, match="tp_plan cannot split"):
        mixkern.from_pretrained(tmp_path, tp_plan="auto")


@pytest.mark.parametrize("trust", [None, False, True])
def test_remote_code_is_neither_offered_nor_run(trust, tmp_path, monkeypatch):
    asked = []
    monkeypatch.setattr("builtins.input", asked.append)
    stock = written.write_plain("llama", tmp_path)
    (tmp_path / "remote.py").write_text("raise SystemExit('the remote code ran')")
    edit_config(tmp_path, auto_map=REMOTE)
    if trust:
        with pytest.raises(ValueError, match="leave it out to use transformers' llama"):
            mixkern.from_pretrained(tmp_path, trust_remote_code=trust)
    else:
        check_same(mixkern.from_pretrained(tmp_path, trust_remote_code=trust).to(DEVICE), stock)
    edit_config(tmp_path, model_type="their_own")
    with pytest.raises(ValueError, match="their_own needs code from outside transformers"):
        mixkern.from_pretrained(tmp_path, trust_remote_code=trust)
    assert not asked


@pytest.mark.parametrize("writer", [write, written.write_plain])
def test_no_kernels_are_fetched_even_if_the_config_names_them(writer, tmp_path, monkeypatch):
    reached = []

    def connect(*args, **kwargs):
        reached.append(args)
        raise OSError("this test has no network")

    monkeypatch.setattr(socket.socket, "connect", connect)
    monkeypatch.setattr(socket, "getaddrinfo", connect)
    stock = writer("qwen3_moe", tmp_path)
    edit_config(tmp_path, attn_implementation="someone/attention")
    model = mixkern.from_pretrained(tmp_path, device_map=DEVICE)
    check_same(model, stock)
    assert not reached and not model.use_kernels


@pytest.mark.parametrize("writer", [write, written.write_plain])
def test_a_name_in_the_hubs_cache(writer, tmp_path):
    stock = writer("qwen3_moe", tmp_path / "files")
    GenerationConfig(eos_token_id=[7, 8]).save_pretrained(tmp_path / "files")
    repository, commit = tmp_path / "models--someone--tiny", "a" * 40
    shutil.copytree(tmp_path / "files", repository / "snapshots" / commit / "small")
    (repository / "refs").mkdir()
    (repository / "refs" / "v1").write_text(commit)
    hub = dict(cache_dir=tmp_path, local_files_only=True, revision="v1", subfolder="small")
    model = mixkern.from_pretrained("someone/tiny", **hub).to(DEVICE)
    check_same(model, stock)
    assert model.name_or_path == model.config.name_or_path == "someone/tiny"
    assert model.generation_config.eos_token_id == [7, 8]


@pytest.mark.parametrize("writer", [write, written.write_plain])
def test_keywords_reach_the_config_and_the_loading_info_comes_back(writer, tmp_path):
    stock = writer("qwen3_moe", tmp_path)
    with editing(tmp_path) as tensors:
        del tensors["model.norm.weight"]
    model, info = mixkern.from_pretrained(tmp_path, num_hidden_layers=1, output_loading_info=True)
    assert info["missing_keys"] == {"model.norm.weight"}
    assert "model.layers.1.input_layernorm.weight" in info["unexpected_keys"]
    del stock.model.layers[1]
    torch.nn.init.ones_(stock.model.norm.weight)
    check_same(model.to(DEVICE), stock)


@pytest.mark.parametrize("writer", [write, written.write_plain])
def test_ignore_mismatched_sizes(writer, tmp_path):
    stock = writer("llama", tmp_path)
    model = mixkern.from_pretrained(tmp_path, vocab_size=100, ignore_mismatched_sizes=True)
    assert len(model.lm_head.weight) == 100
    name = "model.layers.1.mlp.up_proj.weight"
    tiny.assert_close(model.get_parameter(name).to(DEVICE), stock.get_parameter(name))


def test_the_dtype_comes_from_the_unquantized_tensors_if_the_config_has_none(tmp_path):
    write("llama", tmp_path)
    with editing(tmp_path) as tensors:
        tensors |= {k: x.half() for k, x in tensors.items() if "proj" not in k}
    config = json.loads((tmp_path / "config.json").read_text())
    del config["dtype"]
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert {x.dtype for x in mixkern.from_pretrained(tmp_path).parameters()} == {torch.float16}


@pytest.mark.parametrize("activation", ["gelu", "relu"])
def test_experts_with_any_activation_stay_quantized(activation, monkeypatch, tmp_path):
    monkeypatch.setitem(written.CHECKPOINTS["qwen3_moe"][0], "hidden_act", activation)
    stock, model = write("qwen3_moe", tmp_path), mixkern.from_pretrained(tmp_path).to(DEVICE)
    assert is_packed(model.model.layers[0].mlp.experts)
    check_same(model, stock)


def test_the_docs_samples_run_on_a_small_checkpoint_of_that_name(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    stock, names = write("gpt_oss", Path("openai/gpt-oss-20b")), {}
    exec(samples(ROOT / "docs/checkpoints.md"), names)
    check_same(names["model"], stock)
    check_same(names["expanded"].to(DEVICE), stock)
