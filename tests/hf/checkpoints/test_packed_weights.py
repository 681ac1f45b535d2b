"""Packed experts under offloading, copying, pickling and deletion."""

import copy
import gc
import subprocess
import sys
import weakref
from functools import partial
from pathlib import Path

import pytest
import torch

import mixkern
from mixkern.hf import packed_weights
from mixkern.hf.checkpoints.loading import load
from tests.hf import tiny
from tests.hf.checkpoints.written import check_same, check_same_experts, fp8, read, write
from tests.support import DEVICE

BOTH = ["gpt_oss", "qwen3_moe"]
REOPEN = """
import sys, torch
models, ids = torch.load(sys.argv[1], weights_only=False)
with torch.no_grad():
    torch.save([model(ids, use_cache=False).logits for model in models], sys.argv[1])
models[1].save_pretrained(sys.argv[2])
"""


@pytest.mark.filterwarnings("ignore:Attempting to save a model with offloaded")
@pytest.mark.parametrize("place", ["disk", pytest.param("cpu", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("name", [*BOTH, "llama"])
def test_a_device_map_that_offloads_a_layer(name, place, tmp_path):
    pytest.importorskip("accelerate")
    stock, here = write(name, tmp_path), 0 if DEVICE == "cuda" else DEVICE
    parts = ["lm_head", "model.embed_tokens", "model.norm", "model.rotary_emb"]
    parts += [f"model.layers.{i}" for i in range(stock.config.num_hidden_layers)]
    places = dict.fromkeys(parts, here) | {"model.layers.1": place}
    model = mixkern.from_pretrained(tmp_path, device_map=places, offload_folder=tmp_path / "off")
    for _ in range(2):
        check_same(model, stock)
        assert all(x.is_meta for x in model.model.layers[1].state_dict().values())

    model.save_pretrained(tmp_path / "saved")
    check_same(mixkern.from_pretrained(tmp_path / "saved").to(DEVICE), stock)
    if name != "llama":
        check_same_experts(tmp_path, tmp_path / "saved")
        with pytest.raises(ValueError, match="while they are offloaded"):
            packed_weights.expand(model.model.layers[1].mlp.experts, torch.float32)


@pytest.mark.parametrize("buffers", [False, True])
@pytest.mark.parametrize("name", BOTH)
def test_offloading_a_loaded_model(name, buffers, tmp_path):
    accelerate = pytest.importorskip("accelerate")
    stock, model = write(name, tmp_path), mixkern.from_pretrained(tmp_path)
    accelerate.cpu_offload(model, torch.device(DEVICE), offload_buffers=buffers)
    check_same(model, stock)
    accelerate.hooks.remove_hook_from_submodules(model)
    check_same(model.to(DEVICE).float(), stock)


@pytest.mark.parametrize("name", BOTH)
def test_a_deep_copy_is_its_own(name, tmp_path):
    stock, model = write(name, tmp_path), mixkern.from_pretrained(tmp_path).to(DEVICE)
    twin = copy.deepcopy(model)
    for buffer in model.model.layers[0].mlp.experts.buffers():
        buffer.zero_()
    check_same(twin, stock)
    mixkern.unpatch(twin)
    twin.load_state_dict(stock.state_dict())  # its hooks went with its packed weights
    assert packed_weights.is_packed(model.model.layers[0].mlp.experts)


def test_a_pickled_model_runs_in_a_new_process(tmp_path):
    stocks = [write(name, tmp_path / name) for name in BOTH]
    models = [mixkern.from_pretrained(tmp_path / name, packed="all").to(DEVICE) for name in BOTH]
    ids, file = torch.randint(3, tiny.VOCAB, (1, 9), device=DEVICE), tmp_path / "models.pt"
    torch.save((models, ids), file)
    source = Path(mixkern.__file__).parents[1]
    program = f"import sys; sys.path.insert(0, {str(source)!r})\n{REOPEN}"
    done = subprocess.run(
        [sys.executable, "-c", program, file, tmp_path / "saved"], capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    check_same_experts(tmp_path / BOTH[1], tmp_path / "saved")
    assert read(tmp_path / "saved").keys() == read(tmp_path / BOTH[1]).keys()
    for logits, stock in zip(torch.load(file), stocks, strict=True):
        tiny.assert_close(logits, stock(ids, use_cache=False).logits)


@pytest.mark.parametrize("name", BOTH)
def test_loading_makes_no_reference_cycle(name, tmp_path):
    write(name, tmp_path)
    load(str(tmp_path), {})  # first imports keep the frames that made them
    gc.disable()
    try:
        model = load(str(tmp_path), {}, dense=True)[0]
        tensors = [weakref.ref(x) for x in (*model.parameters(), *model.buffers())]
        del model
        assert not any(tensor() is not None for tensor in tensors)
    finally:
        gc.enable()


@pytest.mark.compiles
def test_packed_experts_compile_whole(tmp_path):
    stock = write("qwen3_moe", tmp_path).model.layers[0].mlp
    block = mixkern.from_pretrained(tmp_path).to(DEVICE).model.layers[0].mlp
    x = torch.randn(1, 9, 160, device=DEVICE)
    with torch.no_grad():
        tiny.assert_close(torch.compile(block, fullgraph=True, backend="eager")(x), stock(x))


def test_a_state_dict_whose_scales_were_widened(tmp_path):
    stock = write("qwen3_moe", tmp_path, partial(fp8, scale_dtype=torch.bfloat16))
    model = mixkern.from_pretrained(tmp_path).to(DEVICE)
    state = {k: x.float() if "scale" in k else x.clone() for k, x in model.state_dict().items()}
    model.model.layers[0].mlp.experts.down_proj_scale_inv.zero_()
    model.load_state_dict(state)
    check_same(model, stock)
