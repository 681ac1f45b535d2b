"""What a patched model cannot get right is refused, and nothing is lost."""

import pytest
import torch
from transformers import (
    CONFIG_MAPPING,
    AutoConfig,
    AutoModel,
    DynamicCache,
    LlamaModel,
    masking_utils,
)

import mixkern
from mixkern.hf import architectures
from mixkern.hf.checkpoints.source import auto_class
from mixkern.hf.inputs.batch import Batch
from mixkern.hf.patching.classes import is_replaced
from tests.hf import tiny
from tests.hf.survey import small_config
from tests.support import DEVICE


@pytest.mark.parametrize(
    ("name", "settings", "reason"),
    [
        *[
            (name, {}, "not among the supported")
            for name in (
                *("mamba", "jamba"),
                *("bert", "t5", "bloom", "doge"),
            )
        ],
        ("llama", dict(is_causal=False), "not causal"),
        ("llama", dict(output_attentions=True), "output_attentions"),
        ("gemma3_text", dict(use_bidirectional_attention=True), "not causal"),
        ("gpt2", dict(add_cross_attention=True), "cross-attention"),
        ("falcon", dict(alibi=True), "ALiBi"),
    ],
)
def test_other_models_are_refused_by_name(name, settings, reason):
    config = small_config(name, **settings)
    model = AutoModel.from_config(config)
    before = config._attn_implementation
    with pytest.raises(ValueError, match=f"{type(model).__name__}: {name} .*{reason}"):
        mixkern.patch(model)
    assert model.config is config and config._attn_implementation == before
    assert not any(map(is_replaced, model.modules()))


@pytest.mark.parametrize(
    ("name", "settings", "cause"),
    [
        ("mamba", {}, "layers.0.mixer, a MambaMixer, which is a Mamba-1 scan"),
        ("jamba", {}, "layers.0.mamba, a JambaMambaMixer, which is a Mamba-1 scan"),
        ("qwen4", {}, "layers.3.self_attn, a Qwen4TextAttention, which is sparse attention"),
        (
            "minimax_m3_vl_text",
            dict(num_hidden_layers=2, sparse_attention_config=dict(sparse_attention_freq=[0, 1])),
            r"layers.1.self_attn, a \w+, which is sparse attention",
        ),
        ("mllama", {}, r"layers.3.cross_attn, a \w+, which is cross-attention"),
        ("bloom", {}, "h.0.self_attention, a BloomAttention, which computes its own attention"),
        ("doge", {}, "layers.0.self_attn, a DogeAttention, which has not been shown"),
        ("instructblipvideo", {}, "opt text model, language_model.*, can be patched by itself"),
        ("paligemma", {}, "paligemma lets all of a prompt's tokens see each other"),
    ],
)
def test_a_refusal_names_the_layer(name, settings, cause, tmp_path):
    if name not in CONFIG_MAPPING:
        pytest.skip(f"this transformers has no {name}")
    config = AutoConfig.for_model(name, **settings)
    config.save_pretrained(tmp_path)
    with torch.device("meta"):
        model = auto_class(config).from_config(config)
    for attempt in lambda: mixkern.patch(model), lambda: mixkern.from_pretrained(tmp_path):
        with pytest.raises(ValueError, match=cause):
            attempt()


def test_what_is_not_one_transformers_decoder_is_refused():
    class Custom(LlamaModel):
        def forward(self, ids):
            return ids

    model = tiny.build("llama")
    for other, reason in [
        (torch.nn.Linear(1, 1), "Linear: it is not a transformers model"),
        (torch.nn.ModuleList([model, tiny.build("gemma2")]), "several models"),
        (Custom(model.config), "Custom: .* outside transformers"),
    ]:
        with pytest.raises(ValueError, match=reason):
            mixkern.patch(other)
    for function in (mixkern.patch, mixkern.unpatch):
        with pytest.raises(TypeError, match="model is of type str"):
            function("llama")


def tensor(*rows):
    return torch.tensor(rows, device=DEVICE)


@pytest.mark.parametrize(
    ("inputs", "reason"),
    [
        (dict(output_attentions=True), "output_attentions"),
        (dict(is_causal=False), "is_causal"),
        (dict(attention_mask=torch.zeros(1, 1, 16, 16)), "4-D attention_mask"),
        (dict(attention_mask=torch.ones(1, 15)), r"attention_mask has shape \(1, 15\)"),
        (dict(attention_mask=torch.ones(2, 16)), r"attention_mask has shape \(2, 16\)"),
    ],
)
@pytest.mark.parametrize("cached", [False, True])
def test_inputs_are_refused_before_the_cache_changes(inputs, reason, cached):
    model = tiny.patched(tiny.build("gemma2"))
    cache = DynamicCache(config=model.config)
    options = {tiny.CACHE: cache} if cached else dict(use_cache=False)
    with pytest.raises(ValueError, match=reason):
        model(tiny.batch(lengths=(16,))[0], **inputs, **options)
    assert cache.get_seq_length() == 0


def test_positional_inputs_are_checked():
    model = tiny.patched(tiny.build("llama"))
    with pytest.raises(ValueError, match="4-D"):
        model.model(tiny.batch(lengths=(16,))[0], torch.zeros(1, 1, 16, 16))


def test_prepared_masks_are_refused():
    masks = dict.fromkeys(["full_attention", "sliding_attention"], torch.zeros(1, 1, 16, 16))
    with pytest.raises(ValueError, match="prepared elsewhere"):
        tiny.patched(tiny.build("gemma2"))(tiny.batch(lengths=(16,))[0], attention_mask=masks)


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("causal", dict(or_mask_function=lambda b, h, q, k: k < 4)),
        ("causal", dict(block_sequence_ids=tensor([-1] * 5 + [0] * 4 + [-1] * 7))),
        ("causal", dict(and_mask_function=lambda b, h, q, k: q // 6 == k // 6)),
        ("bidirectional", {}),
    ],
)
def test_overlays_are_refused(kind, options):
    config = tiny.patched(tiny.build("gemma2")).config
    create = getattr(masking_utils, f"create_{kind}_mask")
    with pytest.raises(ValueError, match="other than causal, sliding or padding"):
        create(
            config, torch.zeros(1, 16, 1, device=DEVICE), Batch(16), **{tiny.CACHE: None}, **options
        )


def test_a_mask_that_leaves_out_the_cached_tokens_is_refused():
    model, (ids, mask) = tiny.patched(tiny.build("llama")), tiny.batch()
    cache = model(ids, attention_mask=mask)[tiny.CACHE]
    with pytest.raises(ValueError, match="33 cached tokens and 2 new ones"):
        model(ids[:, :2], attention_mask=mask[:, :2], **{tiny.CACHE: cache})
    assert cache.get_seq_length() == 33


@pytest.mark.parametrize(
    ("name", "version", "needed"),
    [
        ("mamba2", "5.17.0", "5.25"),
        ("nemotron_h", "5.24.1", "5.25"),
        ("bamba", "5.22.0", "5.23"),
        ("deepseek_v4", "5.17.0", "5.26"),
    ],
)
def test_a_transformers_that_gets_the_model_wrong_is_refused(name, version, needed, monkeypatch):
    model = AutoModel.from_config(tiny.config(name))
    monkeypatch.setattr(architectures.transformers, "__version__", version)
    with pytest.raises(ValueError, match=f"{version}; install 'transformers>={needed}'"):
        mixkern.patch(model)


def test_one_group_needs_no_newer_transformers(monkeypatch):
    model = tiny.build("bamba", mamba_n_groups=1)
    monkeypatch.setattr(architectures.transformers, "__version__", "5.17.0")
    assert len(tiny.on_mixkern(mixkern.patch(model), "attention", "ssd")) == 3
