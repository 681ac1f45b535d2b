"""Each published layout loads, stays small, is saved as it came, and names its damage."""

import copy
import json
import re
import shutil
import sys
from functools import cache

import pytest
import torch
import transformers
from packaging.version import Version
from safetensors.torch import load_file, save_file
from transformers import FineGrainedFP8Config

import mixkern
from mixkern.hf import packed_weights
from tests.hf import tiny
from tests.hf.checkpoints import published
from tests.hf.checkpoints.published import CASES
from tests.hf.checkpoints.written import check_same, read, stock_from
from tests.support import DEVICE

KINDS = ["v4-flash", "modelopt-nvfp4", "modelopt-fp8"]
KINDS += ["compressed-nvfp4", "compressed-fp8", "compressed-int4"]


def slow_but(*quick, among=CASES):
    return [x if x in quick else pytest.param(x, marks=pytest.mark.slow) for x in among]


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    @cache
    def write(name):
        folder = tmp_path_factory.mktemp(name)
        return folder, published.write(folder, *CASES[name])

    return write


def load(folder, **options):
    return mixkern.from_pretrained(folder, **options).to(DEVICE)


def packed_layers(model):
    return {path for path, x in model.named_modules() if packed_weights.is_packed(x)}


def check_same_tensors(before, after, only=""):
    before, after = (
        {key: x for key, x in read(folder).items() if only in key and not key.startswith("mtp.")}
        for folder in (before, after)
    )
    assert before and before.keys() == after.keys()
    for key, x in before.items():
        assert (x.dtype, x.shape) == (after[key].dtype, after[key].shape), key
        assert x.flatten().view(torch.uint8).equal(after[key].flatten().view(torch.uint8)), key


def settings_in(folder):
    return json.loads((folder / "config.json").read_text()).get("quantization_config")


@pytest.mark.parametrize("name", CASES)
def test_all_stays_as_stored(name, original, tmp_path, monkeypatch):
    for vendor in "compressed_tensors", "modelopt":
        monkeypatch.setitem(sys.modules, vendor, None)
    folder, stock = original(name)
    check_same(model := load(folder, packed="all"), stock)
    stored = sum(x.nbytes for key, x in read(folder).items() if not key.startswith("mtp."))
    assert sum(x.nbytes for x in (*model.parameters(), *model.buffers())) < 1.1 * stored

    model.save_pretrained(tmp_path, max_shard_size="100KB")
    check_same_tensors(folder, tmp_path)
    assert settings_in(tmp_path).items() >= (settings_in(folder) or {}).items()
    if CASES[name][2]:
        assert (
            json.loads((tmp_path / "hf_quant_config.json").read_text())["quantization"]
            == CASES[name][2]
        )


@pytest.mark.parametrize("name", slow_but("v4-nvidia", "modelopt-mixed", "compressed-int4"))
def test_by_default_only_experts_do(name, original, tmp_path):
    folder, stock = original(name)
    check_same(model := load(folder), stock)
    experts = {path for path, _ in stock.named_modules() if path.endswith(".experts")}
    assert packed_layers(model) == experts
    assert all(x.requires_grad for x in model.parameters())

    model.save_pretrained(tmp_path)
    if experts:
        check_same_tensors(folder, tmp_path, ".experts.")
    check_same(again := load(tmp_path, packed="all"), stock)
    assert packed_layers(again) == experts


@pytest.mark.parametrize("name", slow_but("modelopt-unstacked"))
@pytest.mark.parametrize("late", [False, True])
def test_expanded_it_is_saved_as_a_plain_model(name, late, original, tmp_path):
    folder, stock = original(name)
    shutil.copytree(folder, tmp_path, dirs_exist_ok=True)
    model = load(tmp_path, packed="all", quantization_config={"dequantize": not late})
    if late:
        mixkern.unpatch(model)
    model.save_pretrained(tmp_path, max_shard_size="100KB")  # over its own files
    assert settings_in(tmp_path) is None and not (tmp_path / "hf_quant_config.json").exists()
    check_same(stock_from(tmp_path), stock)


def test_saving_over_a_folder_leaves_no_earlier_weights(original, tmp_path):
    model = load(original("modelopt-dense")[0], packed="all")
    for size, gone in ("9GB", ".index.json"), ("20KB", ""), ("9GB", ".index.json"):
        model.model.norm.weight.data += 1
        model.save_pretrained(tmp_path, max_shard_size=size)
        assert not (tmp_path / f"model.safetensors{gone}").exists()
        assert load(tmp_path).model.norm.weight.equal(model.model.norm.weight)
    model.save_pretrained(tmp_path, variant="other", max_shard_size="20KB")
    assert (tmp_path / "model.safetensors").exists()
    load(original("compressed-int4")[0]).save_pretrained(tmp_path)
    assert not (tmp_path / "hf_quant_config.json").exists()


def test_the_caches_scales_are_not_reported_as_left_out(original):
    _, info = mixkern.from_pretrained(original("modelopt-nvfp4")[0], output_loading_info=True)
    assert not info["unexpected_keys"]


def test_minimaxs_name_for_e4m3(tmp_path):
    config = published.LLAMA | {"quantization_config": dict(published.FP8, fmt="float8_e4m3fn")}
    stock = published.write(tmp_path, config, CASES["kimi-k2"][1])
    check_same(load(tmp_path), stock)


@pytest.mark.parametrize("name", slow_but("modelopt-nvfp4", among=[*KINDS, "kimi-k2"]))
def test_an_adapter_merged_into_some_layers(name, original, tmp_path):
    peft = pytest.importorskip("peft")
    folder, stock = original(name)
    models = []
    for base in load(folder, packed="all"), copy.deepcopy(stock):
        torch.manual_seed(0)
        targets = dict(target_modules=["o_proj", "o_b_proj"], layers_to_transform=[1])
        config = peft.LoraConfig(**targets, init_lora_weights=False)
        models.append(peft.get_peft_model(base, config).merge_and_unload())
    models[0].save_pretrained(tmp_path)
    check_same(load(tmp_path, packed="all"), models[1])
    check_same_tensors(folder, tmp_path, "layers.0.")
    settings = settings_in(tmp_path)
    exempt = settings.get("modules_to_not_convert") or settings["ignore"]
    layers = {re.search(r"\.(\d)\.self_attn\.o_(b_)?proj", x) for x in exempt} - {None}
    assert {match[1] for match in layers} == {"1"}


@pytest.mark.parametrize("name", slow_but(among=["compressed-fp8", "compressed-int4"]))
@pytest.mark.parametrize("sizes", [published.LLAMA, published.QWEN], ids=["dense", "experts"])
def test_the_vendors_library_reads_the_same_before_and_after_saving(name, sizes, tmp_path):
    pytest.importorskip("compressed_tensors")
    if "num_experts" in sizes and Version(transformers.__version__) < Version("5.18"):
        pytest.skip("this transformers gives the experts another dtype")
    config, rules, _ = CASES[name]
    config = sizes | {"quantization_config": config["quantization_config"]}
    stock = published.write(tmp_path, config, rules)
    model = load(tmp_path, packed="all")
    model.model.layers[1].self_attn.o_proj.weight.data.mul_(1)  # a write expands it
    model.save_pretrained(tmp_path / "saved")
    for folder in tmp_path, tmp_path / "saved":
        check_same(stock_from(folder, dtype=torch.float32), stock)


@pytest.mark.parametrize("name", slow_but(among=["v4-flash", "v4-base"]))
def test_transformers_reads_the_same(name, original):
    folder, _ = original(name)
    expand = FineGrainedFP8Config(dequantize=True)
    check_same(load(folder), stock_from(folder, dtype=torch.float32, quantization_config=expand))


@pytest.mark.filterwarnings("ignore:Attempting to save a model with offloaded")
@pytest.mark.parametrize("place", ["disk", pytest.param("cpu", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("name", slow_but("modelopt-nvfp4", among=[*KINDS, "kimi-k2"]))
def test_offloading(name, place, original, tmp_path):
    pytest.importorskip("accelerate")
    folder, stock = original(name)
    parts = [f"model.{x}" for x, _ in stock.model.named_children() if x != "layers"]
    places = dict.fromkeys([*parts, "lm_head", "model.layers.0"], 0 if DEVICE == "cuda" else DEVICE)
    places["model.layers.1"] = place
    model = mixkern.from_pretrained(
        folder, packed="all", device_map=places, offload_folder=tmp_path / "disk"
    )
    for _ in range(2):
        check_same(model, stock)
        assert all(x.is_meta for x in model.model.layers[1].state_dict().values())
    model.save_pretrained(tmp_path, max_shard_size="100KB")
    check_same_tensors(folder, tmp_path)


@pytest.mark.parametrize("target", ["q_proj", "down_proj"])
def test_a_new_adapter_on_an_offloaded_layer_is_refused(target, original, tmp_path):
    peft = pytest.importorskip("peft")
    folder, stock = original("modelopt-nvfp4")
    parts = [f"model.{x}" for x, _ in stock.model.named_children() if x != "layers"]
    places = dict.fromkeys([*parts, "lm_head", "model.layers.0"], "cpu")
    options = dict(device_map=places | {"model.layers.1": "disk"}, offload_folder=tmp_path)
    model = mixkern.from_pretrained(folder, packed="all", **options)
    with pytest.raises(ValueError, match=r"for model\.layers\.1\..*device_map offloads"):
        peft.get_peft_model(model, peft.LoraConfig(target_modules=[target]))


@pytest.mark.parametrize("name", slow_but("compressed-int4", among=KINDS))
def test_generation_on_a_device_map_with_progress(name, original, capfd):
    pytest.importorskip("accelerate")
    folder, stock = original(name)
    capfd.readouterr()
    model = mixkern.from_pretrained(folder, packed="all", device_map="auto")
    assert "Loading weights" in capfd.readouterr().err
    tiny.check_generation(model, stock)


def _damages(folder):
    """Each tensor of an expert's matrix and of a dense one, with each kind of damage."""
    matrix = re.compile(r"layers\.1\..*(experts\.2\.(up_proj|w3)|o_proj|wo_b)\.(?!input)")
    for file in sorted(folder.glob("*.safetensors")):
        tensors = {key: x.clone() for key, x in load_file(file).items()}
        for key in filter(matrix.search, tensors):
            x, rest = tensors[key], {k: y for k, y in tensors.items() if k != key}
            wider = x.new_zeros(2) if x.ndim == 0 else x.new_zeros(len(x) + 1, *x.shape[1:])
            for damage in {}, {key: wider}, {key: torch.zeros(x.shape, dtype=torch.int16)}:
                save_file(rest | damage, file)
                yield key
        save_file(tensors, file)


@pytest.mark.parametrize(
    "name", slow_but(*KINDS, among=[x for x in CASES if x != "modelopt-unstacked"])
)
def test_damage_is_named(name, original, tmp_path):
    shutil.copytree(original(name)[0], tmp_path, dirs_exist_ok=True)
    count = 0
    for count, key in enumerate(_damages(tmp_path), 1):  # noqa: B007
        with pytest.raises(ValueError, match=re.escape(key) + r"\b"):
            mixkern.from_pretrained(tmp_path)
    assert count >= 6
    shard = tmp_path / "model-00002-of-00002.safetensors"
    shard.write_bytes(shard.read_bytes()[:-1])
    with pytest.raises(ValueError, match=f"{shard.name}, which may be cut short"):
        mixkern.from_pretrained(tmp_path)


@pytest.mark.parametrize(
    "name", slow_but("compressed-nvfp4", among=[*KINDS, "v4-nvidia", "kimi-k2"])
)
def test_one_layers_experts_expanded_and_changed(name, original, tmp_path):
    """As merging an adapter into them leaves them."""
    model = load(original(name)[0], packed="all")
    packed_weights.expand(experts := model.model.layers[1].mlp.experts, torch.float32)
    experts.down_proj.data.normal_(std=0.1)
    model.save_pretrained(tmp_path)
    check_same(again := load(tmp_path, packed="all"), model)
    assert packed_layers(again) == packed_layers(model)
    settings = settings_in(tmp_path)
    assert "model.layers.1.mlp.experts" in settings.get(
        "ignore", settings.get("modules_to_not_convert")
    )
    assert "layers.1.ffn.experts" not in settings.get("quantized_layers", ())


def test_experts_in_unlike_formats_are_expanded(tmp_path, caplog):
    config, _, _ = CASES["modelopt-fp8"]
    rules = {"1.mlp.experts.2": published.modelopt_nvfp4, "": published.modelopt_fp8}
    stock = published.write(tmp_path, config, rules)
    check_same(model := load(tmp_path), stock)
    assert packed_layers(model) == {"model.layers.0.mlp.experts"}
    assert "model.layers.1.mlp.experts is expanded" in caplog.text


def test_the_librarys_own_way_to_ask_for_expanded_weights(original):
    pytest.importorskip("compressed_tensors")
    folder, stock = original("compressed-int4")
    model = load(
        folder, quantization_config=transformers.CompressedTensorsConfig(run_compressed=False)
    )
    assert not packed_layers(model)
    check_same(model, stock)


def test_arguments_that_cannot_work(original, tmp_path):
    folder, _ = original("modelopt-dense")
    with pytest.raises(ValueError, match="packed is 'dense'"):
        load(folder, packed="dense")
    with pytest.raises(ValueError, match="tp_plan cannot split"):
        load(folder, packed="all", tp_plan="auto")
    with pytest.raises(ValueError, match="save_original_format is False"):
        load(folder, packed="all").save_pretrained(tmp_path, save_original_format=False)
    assert not any(tmp_path.iterdir())


MAMBA = dict(d_model=64, d_intermediate=0, n_layer=2, vocab_size=90, pad_vocab_size_multiple=16)
MAMBA |= dict(ssm_cfg=dict(layer="Mamba2"), attn_layer_idx=[], attn_cfg={}, tie_embeddings=True)
MAMBA |= dict(rms_norm=True, residual_in_fp32=True, fused_add_norm=True)


def test_mamba_ssms_own_format(tmp_path):
    sizes = dict(num_heads=2, head_dim=64, n_groups=1, state_size=128, tie_word_embeddings=True)
    stock = tiny.build("mamba2", **sizes)
    state = {k.replace("embeddings", "embedding"): x.cpu() for k, x in stock.state_dict().items()}
    torch.save(state, tmp_path / "pytorch_model.bin")
    (tmp_path / "config.json").write_text(json.dumps(MAMBA))
    check_same(model := load(tmp_path), stock)
    assert model.generation_config.eos_token_id == 0
    assert model.lm_head.weight is model.backbone.embeddings.weight
    model.save_pretrained(tmp_path / "saved")
    check_same(stock_from(tmp_path / "saved"), stock)

    key = "backbone.layers.1.mixer.A_log"
    for damage in {}, {key: torch.ones(3)}, {key: torch.ones(2).int()}:
        torch.save(
            {k: x for k, x in state.items() if k != key} | damage, tmp_path / "pytorch_model.bin"
        )
        with pytest.raises(ValueError, match=key):
            load(tmp_path)


@pytest.mark.parametrize(
    "settings, words",
    [
        (dict(ssm_cfg={}), "Mamba1"),
        (dict(attn_layer_idx=[1]), "attn_layer_idx"),
        (dict(ssm_cfg=dict(layer="Mamba2", norm_before_gate=True)), "norm_before_gate"),
    ],
)
def test_mamba_ssms_other_models_are_refused(settings, words, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(MAMBA | settings))
    with pytest.raises(ValueError, match=words):
        load(tmp_path)
