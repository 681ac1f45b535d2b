"""A damaged checkpoint is a ValueError that names the tensor or the file."""

import re
import shutil

import pytest
import torch

import mixkern
from tests.hf.checkpoints import written
from tests.hf.checkpoints.written import edit_config, editing

EXPERT = "model.layers.1.mlp.experts.2.up_proj.weight"
DENSE = "model.layers.1.self_attn.o_proj.weight"
STACK = "model.layers.1.mlp.experts.down_proj"
SCALE = "_scale_inv"


@pytest.fixture(scope="module")
def originals(tmp_path_factory):
    root = tmp_path_factory.mktemp("originals")
    written.write("qwen3_moe", root / "fp8")
    written.write("gpt_oss", root / "mxfp4")
    written.write_plain("qwen3_moe", root / "plain")
    written.write_plain("mixtral", root / "renamed")
    return root


@pytest.fixture
def folder(kind, originals, tmp_path):
    return shutil.copytree(originals / kind, tmp_path / kind)


def check_refused(folder, words, **options):
    with pytest.raises(ValueError, match=re.escape(words)):
        mixkern.from_pretrained(folder, **options)


@pytest.mark.parametrize(
    "kind, start, named",
    [
        ("fp8", EXPERT, EXPERT),
        ("fp8", EXPERT + SCALE, EXPERT + SCALE),
        ("fp8", "model.layers.1.mlp.experts.3.", "model.layers.1.mlp.experts.3."),
        ("fp8", "model.layers.1.mlp.experts.", "model.layers.1.mlp.experts.0.gate_proj.weight"),
        ("fp8", DENSE, DENSE),
        ("fp8", DENSE + SCALE, DENSE + SCALE),
        ("mxfp4", STACK + "_scales", STACK + "_scales"),
        ("mxfp4", STACK + "_blocks", STACK + "_blocks"),
        ("mxfp4", STACK + "_bias", STACK + "_bias"),
        ("plain", EXPERT, EXPERT),
        ("plain", "model.layers.1.mlp.experts.0.", "model.layers.1.mlp.experts.0."),
        ("plain", "model.norm.weight", "model.norm.weight"),
        ("renamed", "model.layers.0.block_sparse_moe.gate", "0.block_sparse_moe.gate.weight"),
    ],
)
def test_missing(folder, start, named):
    with editing(folder) as tensors:
        for key in [key for key in tensors if key.startswith(start)]:
            del tensors[key]
    check_refused(folder, f"lacks {named}" if named.startswith("model") else named)


@pytest.mark.parametrize("kind", ["fp8", "plain"])
@pytest.mark.parametrize("option", ["ignore_mismatched_sizes", "output_loading_info"])
def test_no_option_lets_an_expert_be_missing(folder, option):
    with editing(folder) as tensors:
        del tensors[EXPERT]
    check_refused(folder, f"lacks {EXPERT}", **{option: True})


def shorter(tensor):
    return tensor[:-1].clone()


@pytest.mark.parametrize(
    "kind, key, change",
    [
        ("fp8", EXPERT, shorter),
        ("fp8", EXPERT, lambda x: x.view(torch.int8)),
        ("fp8", EXPERT, lambda x: x.float().to(torch.float8_e5m2)),
        ("fp8", EXPERT + SCALE, lambda x: x.T.contiguous()),
        ("fp8", EXPERT + SCALE, lambda x: x[0, 0].clone()),
        ("fp8", EXPERT + SCALE, lambda x: x.byte()),
        ("fp8", DENSE, shorter),
        ("fp8", DENSE, lambda x: x.bfloat16()),
        ("fp8", DENSE + SCALE, lambda x: x.new_ones(160, 1)),
        ("fp8", "model.norm.weight", shorter),
        ("mxfp4", STACK + "_blocks", shorter),
        ("mxfp4", STACK + "_blocks", lambda x: x.flatten(2)),
        ("mxfp4", STACK + "_scales", shorter),
        ("mxfp4", STACK + "_scales", lambda x: x.float()),
        ("plain", EXPERT, shorter),
        ("plain", DENSE, shorter),
        ("plain", DENSE, lambda x: x.to(torch.float8_e4m3fn)),
    ],
)
def test_another_shape_or_dtype(folder, key, change):
    with editing(folder) as tensors:
        tensors[key] = change(tensors[key])
    check_refused(folder, f"{key} has ")


@pytest.mark.parametrize("kind", ["fp8"])
@pytest.mark.parametrize("key", [EXPERT, DENSE])
@pytest.mark.parametrize("also", [False, True])
def test_a_scale_of_another_name(folder, key, also):
    with editing(folder) as tensors:
        tensors[key + "_scale"] = tensors[key + SCALE].clone() if also else tensors.pop(key + SCALE)
    check_refused(folder, f"{key}_scale is a scale that would not be used")


@pytest.mark.parametrize("kind", ["fp8", "mxfp4"])
def test_quantized_tensors_under_a_config_that_does_not_say_so(folder):
    edit_config(folder, quantization_config=None)
    check_refused(folder, "is a scale that would not be used")


@pytest.mark.parametrize("kind", ["fp8"])
def test_one_expert_that_lost_its_scale_and_its_dtype(folder):
    with editing(folder) as tensors:
        tensors[EXPERT] = tensors[EXPERT].bfloat16()
        del tensors[EXPERT + SCALE]
    check_refused(folder, f"{EXPERT} has no scales")


@pytest.mark.parametrize("kind", ["plain"])
def test_an_expert_too_many(folder):
    extra = EXPERT.replace("experts.2", "experts.4")
    with editing(folder) as tensors:
        tensors[extra] = tensors[EXPERT].clone()
    check_refused(folder, extra)


@pytest.mark.parametrize("kind", ["fp8", "plain"])
@pytest.mark.parametrize("name", ["model.safetensors", "pytorch_model.bin"])
def test_a_cut_file_and_a_git_lfs_pointer(folder, name):
    file = folder / name
    if not file.exists():
        torch.save(written.read(folder), file)
        (folder / "model.safetensors").unlink()
    for size in (file.stat().st_size - 100, 20, 0):
        file.write_bytes(file.read_bytes()[:size])
        check_refused(folder, f"{file}, which may be cut short")
    file.write_text("version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 1\n")
    check_refused(folder, f"{file} is a Git LFS pointer")


@pytest.mark.parametrize("kind", ["plain"])
def test_a_cut_index_and_a_cut_config(folder):
    (folder / "model.safetensors").unlink()
    (folder / "model.safetensors.index.json").write_text('{"weight_map": {"lm_')
    check_refused(folder, "index.json")
    (folder / "config.json").write_text('{"model_type": "qw')
    check_refused(folder, "config.json is not valid JSON")
