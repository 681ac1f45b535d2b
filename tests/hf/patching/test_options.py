"""The keywords of `patch`."""

import pytest
import torch

import mixkern
from tests.hf import tiny

KINDS = {"norms": "rms_norm", "rotary": "rotary", "mlps": "glu", "experts": "moe_experts"}
SETTINGS = dict(num_experts=4, num_experts_per_tok=2, moe_intermediate_size=32, mlp_only_layers=[0])


def traces(model):
    """What patching has left on each module."""
    return [
        (type(module), sorted(vars(module)), vars(module).get("_mixkern_state"))
        for module in model.modules()
    ]


@pytest.mark.parametrize(("keyword", "operation"), KINDS.items())
def test_patching_again_gives_the_model_that_the_keywords_describe(keyword, operation):
    model, fresh = tiny.build("qwen3_moe", **SETTINGS), tiny.build("qwen3_moe", **SETTINGS)
    whole, before = mixkern.patch(model), traces(model)
    report = mixkern.patch(model, **{keyword: False})
    assert operation in str(whole) and operation not in str(report)
    assert report == mixkern.patch(fresh, **{keyword: False})
    assert traces(model) == traces(fresh) != before
    batch = tiny.batch()
    assert torch.equal(tiny.logits(model, *batch), tiny.logits(fresh, *batch))
    model.set_attn_implementation("mixkern")
    assert traces(model) == traces(fresh)
    assert mixkern.patch(model) == whole and traces(model) == before


def test_keywords_are_checked_before_any_work(tmp_path):
    model = tiny.build("llama")
    before = traces(model)
    with pytest.raises(TypeError, match="norms is 'no'; it needs to be True or False"):
        mixkern.patch(model, norms="no")
    assert traces(model) == before
    with pytest.raises(TypeError, match="fp8 is 1"):
        mixkern.from_pretrained(tmp_path / "absent", fp8=1)


def test_from_pretrained_passes_them_on(tmp_path):
    model = tiny.build("qwen3_moe", **SETTINGS)
    model.save_pretrained(tmp_path)
    off = dict.fromkeys(KINDS, False)
    loaded = mixkern.from_pretrained(tmp_path, **off)
    mixkern.patch(model, **off)
    assert [(x[0], "_mixkern_config" in x[1]) for x in traces(loaded)] == [
        (x[0], False) for x in traces(model)
    ]
